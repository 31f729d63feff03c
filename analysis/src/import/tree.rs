//! A YAML document of any shape, in which each value knows its place.
//!
//! A document's shape is only known once its kind is, and a field that we cannot carry over is not always an error.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;
use std::sync::Arc;

use rolewall_policy::api::{Text, yaml};
use rolewall_policy::diagnostic::{Diagnostic, Place, Severity, Source, suggestion};
use rolewall_policy::net::{RangeSet, parse_prefix};
use serde::de::{MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_saphyr::{Location, Spanned};

pub type Result<T> = std::result::Result<T, Diagnostic>;

/// A value. That of a field has the place of its key.
pub struct Tree {
    pub file: Arc<str>,
    pub line: u64,
    pub column: u64,
    pub value: Value,
}

pub enum Value {
    Null,
    /// Any scalar, as it was written.
    Text(String),
    List(Vec<Tree>),
    Map(Vec<(String, Tree)>),
}

impl Tree {
    /// Reads the documents of `source`. `locate` turns a line and a column of its text into those of its file.
    pub fn documents(source: &Source, locate: &impl Fn(u64, u64) -> (u64, u64)) -> Result<Vec<Self>> {
        let documents = yaml::documents::<Parsed>(source).map_err(|error| {
            let (line, column) = locate(error.line, error.column);
            Diagnostic { line, column, ..error }
        })?;
        let place = |at: Location| locate(at.line().max(1), at.column().max(1));
        let (file, text) = (source.name.as_str().into(), source.text.trim_start_matches('\u{feff}'));
        Ok(documents
            .into_iter()
            .map(|parsed| Self::new(parsed.referenced, parsed, (&file, text), &place))
            .collect())
    }

    fn new(
        at: Location,
        parsed: Spanned<Parsed>,
        source @ (file, text): (&Arc<str>, &str),
        place: &impl Fn(Location) -> (u64, u64),
    ) -> Self {
        let value = match parsed.value {
            Parsed::Null => Value::Null,
            Parsed::Text(text) => Value::Text(text),
            // The label `1.10` is not `1.1`, and the name `no` is not `false`.
            Parsed::Typed(meaning) => {
                let span = parsed.defined.span();
                let written = || text.get(span.byte_offset()? as usize..)?.get(..span.byte_len()? as usize);
                Value::Text(written().map_or(meaning, String::from))
            }
            Parsed::List(items) => Value::List(
                items.into_iter().map(|item| Self::new(item.referenced, item, source, place)).collect(),
            ),
            Parsed::Map(fields) => {
                let field =
                    |(key, value): (Text, _)| (key.value, Self::new(key.referenced, value, source, place));
                Value::Map(fields.into_iter().map(field).collect())
            }
        };
        let (line, column) = place(at);
        Self { file: file.clone(), line, column, value }
    }

    pub fn error(&self, message: impl Into<String>) -> Diagnostic {
        Diagnostic { line: self.line, column: self.column, ..Place::start_of(&self.file).error(message) }
    }

    pub fn warning(&self, message: impl Into<String>) -> Diagnostic {
        Diagnostic { severity: Severity::Warning, ..self.error(message) }
    }

    /// The value of a field. One with no value counts as left out, as it does for all three products.
    pub fn get(&self, key: &str) -> Option<&Self> {
        let (_, field) = self.fields().ok()?.iter().find(|(name, _)| name == key)?;
        (!matches!(field.value, Value::Null)).then_some(field)
    }

    /// Removes a field, and returns its value.
    pub fn take(&mut self, key: &str) -> Option<Self> {
        let Value::Map(fields) = &mut self.value else { return None };
        let position = fields.iter().position(|(name, _)| name == key)?;
        Some(fields.remove(position).1)
    }

    pub fn at(&self, path: &[&str]) -> Option<&Self> {
        path.iter().try_fold(self, |tree, key| tree.get(key))
    }

    pub fn need(&self, key: &str) -> Result<&Self> {
        self.fields()?;
        self.get(key).ok_or_else(|| self.error(format!("the field {key:?} is missing; add it")))
    }

    pub fn fields(&self) -> Result<&[(String, Self)]> {
        match &self.value {
            Value::Map(fields) => Ok(fields),
            _ => Err(self.error("expected fields, such as `name: value`")),
        }
    }

    pub fn items(&self) -> Result<&[Self]> {
        match &self.value {
            Value::List(items) => Ok(items),
            _ => Err(self.error("expected a list, such as [a, b]")),
        }
    }

    pub fn text(&self) -> Result<&str> {
        match &self.value {
            Value::Text(text) => Ok(text),
            Value::Null => Err(self.error("the value is missing; write one, or remove the entry")),
            _ => Err(self.error("expected a single value")),
        }
    }

    pub fn is_blank(&self) -> bool {
        match &self.value {
            Value::Null => true,
            Value::Text(text) => text.is_empty(),
            Value::List(items) => items.is_empty(),
            Value::Map(fields) => fields.iter().all(|(_, field)| matches!(field.value, Value::Null)),
        }
    }

    /// The value of a field, unless it is empty.
    pub fn filled(&self, key: &str) -> Option<&Self> {
        self.get(key).filter(|field| !field.is_blank())
    }

    pub fn list(&self, key: &str) -> Result<&[Self]> {
        self.get(key).map_or(Ok(&[]), Self::items)
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        let read = |field: &Self| match field.text()?.to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" => Ok(true),
            "false" | "no" | "off" => Ok(false),
            _ => Err(field.expected("true or false")),
        };
        self.get(key).map(read).transpose()
    }

    /// The meaning of a value that must be one of `words`, in any case.
    pub fn word<T: Copy>(&self, words: &[(&str, T)]) -> Result<T> {
        let text = self.text()?;
        let known = words.iter().find(|(word, _)| word.eq_ignore_ascii_case(text));
        let all = || words.iter().map(|(word, _)| *word).collect::<Vec<_>>().join(", ");
        known.map(|&(_, meaning)| meaning).ok_or_else(|| self.expected(&format!("one of {}", all())))
    }

    pub fn number<T: FromStr>(&self, what: &str) -> Result<T> {
        decimal(self.text()?).ok_or_else(|| self.expected(what))
    }

    pub fn expected(&self, what: &str) -> Diagnostic {
        let text = self.text().unwrap_or_default();
        let fix = if text.contains(['$', '<', '{']) { "fill in the template" } else { "correct it" };
        self.error(format!("{text:?} is not {what}; {fix}"))
    }

    /// The fields that are not among `known`, which is a list of words.
    pub fn other_fields<'a>(&'a self, known: &str) -> Result<impl Iterator<Item = &'a (String, Self)>> {
        Ok(self.fields()?.iter().filter(move |(key, _)| known.split_whitespace().all(|word| word != key)))
    }

    /// Refuses any field that is not among `known`, because it might narrow what the others say.
    pub fn only(&self, known: &str) -> Result<&Self> {
        let Some((key, field)) = self.other_fields(known)?.next() else { return Ok(self) };
        let fix =
            suggestion(key, known.split_whitespace()).unwrap_or("remove it if it narrows nothing".into());
        Err(field.error(format!("unknown field {key:?}; {fix}")))
    }
}

/// The products disagree on whether a leading zero makes a number octal, so it is refused.
pub fn decimal<T: FromStr>(text: &str) -> Option<T> {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_digit()) && (text == "0" || !text.starts_with('0'));
    text.parse().ok().filter(|_| is_plain)
}

pub fn addresses<'a>(cidrs: impl IntoIterator<Item = &'a Tree>) -> Result<RangeSet<IpAddr>> {
    let read =
        |cidr: &Tree| parse_prefix(cidr.text()?.trim()).ok_or_else(|| cidr.expected("an address or a CIDR"));
    cidrs.into_iter().map(|cidr| Ok(read(cidr)?.into())).collect()
}

enum Parsed {
    Null,
    Text(String),
    /// A number or a boolean.
    Typed(String),
    List(Vec<Spanned<Parsed>>),
    Map(Vec<(Text, Spanned<Parsed>)>),
}

impl<'de> Deserialize<'de> for Parsed {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        deserializer.deserialize_any(AnyValue)
    }
}

struct AnyValue;

type Visited<E> = std::result::Result<Parsed, E>;

impl<'de> Visitor<'de> for AnyValue {
    type Value = Parsed;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a YAML value")
    }

    fn visit_unit<E>(self) -> Visited<E> {
        Ok(Parsed::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Visited<E> {
        Ok(Parsed::Typed(value.to_string()))
    }

    fn visit_i64<E>(self, value: i64) -> Visited<E> {
        Ok(Parsed::Typed(value.to_string()))
    }

    fn visit_u64<E>(self, value: u64) -> Visited<E> {
        Ok(Parsed::Typed(value.to_string()))
    }

    fn visit_f64<E>(self, value: f64) -> Visited<E> {
        Ok(Parsed::Typed(value.to_string()))
    }

    fn visit_str<E>(self, value: &str) -> Visited<E> {
        Ok(Parsed::Text(value.into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Visited<A::Error> {
        let items = std::iter::from_fn(|| items.next_element().transpose());
        items.collect::<std::result::Result<_, _>>().map(Parsed::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Visited<A::Error> {
        let fields = std::iter::from_fn(|| fields.next_entry().transpose());
        fields.collect::<std::result::Result<_, _>>().map(Parsed::Map)
    }
}
