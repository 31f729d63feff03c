//! An object's labels, in a fifth of the memory that a map of strings takes.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize, Serializer};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(from = "BTreeMap<String, String>")]
pub struct NodeLabels {
    /// Each key and then its value, in the order of the keys.
    text: Box<str>,
    /// For each label, the offsets in `text` of its key, of its value, and of the value's end.
    bounds: Box<[[u32; 3]]>,
}

impl NodeLabels {
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        let part = |start: u32, end: u32| &self.text[start as usize..end as usize];
        self.bounds.iter().map(move |&[key, value, end]| (part(key, value), part(value, end)))
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        let key_of = |&[start, end, _]: &[u32; 3]| &self.text[start as usize..end as usize];
        let [_, start, end] = self.bounds[self.bounds.binary_search_by_key(&key, key_of).ok()?];
        Some(&self.text[start as usize..end as usize])
    }

    pub fn contains_key(&self, key: &str) -> bool {
        self.get(key).is_some()
    }
}

impl From<BTreeMap<String, String>> for NodeLabels {
    fn from(labels: BTreeMap<String, String>) -> Self {
        let mut text = String::with_capacity(labels.iter().map(|(key, value)| key.len() + value.len()).sum());
        let mut append = |part: &str| {
            text += part;
            text.len() as u32
        };
        let bounds = labels.iter().map(|(key, value)| [append(""), append(key), append(value)]).collect();
        Self { text: text.into(), bounds }
    }
}

impl Serialize for NodeLabels {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}
