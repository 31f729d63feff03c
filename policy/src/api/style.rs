//! Laying YAML out and quoting it so that it reads the same to us and to kubectl, which speaks YAML 1.1.

use serde::{Serialize, Serializer};
use serde_saphyr::{DoubleQuoted, FlowMap, FlowSeq, Spanned};

use super::yaml::{Entries, Labels, Optional, Text};

/// Writes each item as a flow mapping, on a line of its own.
pub fn flow_maps<T: Serialize, S: Serializer>(items: &[T], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(items.iter().map(FlowMap))
}

/// Writes the list on one line.
/// Do not use it within [`flow_maps`], where the library applies it to the next list too.
pub fn flow_list<T: Style, S: Serializer>(list: &T, serializer: S) -> Result<S::Ok, S::Error> {
    FlowSeq(Styled(list)).serialize(serializer)
}

pub fn styled<T: Style, S: Serializer>(value: &T, serializer: S) -> Result<S::Ok, S::Error> {
    value.write(serializer)
}

pub fn if_present<T: Style + Default, S: Serializer>(
    field: &Optional<T>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    field.as_ref().map(Styled).serialize(serializer)
}

/// How the author's text is written, wherever it stands.
pub trait Style {
    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error>;
}

pub struct Styled<'a, T>(pub &'a T);

impl<T: Style> Serialize for Styled<'_, T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.write(serializer)
    }
}

/// A string with unusual characters is quoted, because parsers disagree on `:` and `?` in a list. The library
/// itself quotes what reads as a number or a boolean.
impl Style for String {
    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-./_".contains(&byte)) {
            true => self.serialize(serializer),
            false => DoubleQuoted(self).serialize(serializer),
        }
    }
}

impl<T: Style> Style for Spanned<T> {
    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.value.write(serializer)
    }
}

/// `None` is written as the empty value, never as null, since `kubectl apply` drops a key that has no value.
impl<T: Style + Default> Style for Option<T> {
    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.as_ref().unwrap_or(&T::default()).write(serializer)
    }
}

impl<T: Style> Style for Vec<T> {
    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter().map(Styled))
    }
}

impl Style for Labels {
    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter().map(|(key, value)| (key, Styled(value))))
    }
}

impl Style for Entries<Option<Vec<Text>>> {
    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(name, list)| (name, FlowSeq(Styled(list)))))
    }
}
