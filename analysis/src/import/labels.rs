//! Conditions on labels, in the form that roles and workloads can say.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use serde_json::{Map, Value, json};

/// The values that one label may have. `None` stands for an object without the label.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Test {
    /// The list holds either `None` alone, or only values.
    In(BTreeSet<Option<String>>),
    NotIn(BTreeSet<Option<String>>),
}

impl Test {
    pub fn one_of(values: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self::In(values.into_iter().map(|value| Some(value.into())).collect())
    }

    pub fn exists() -> Self {
        Self::NotIn([None].into())
    }

    /// The opposite of a test that `one_of` or `exists` made.
    pub fn negated(self) -> Self {
        match self {
            Self::In(values) => Self::NotIn(values),
            Self::NotIn(values) => Self::In(values),
        }
    }

    pub fn accepts(&self, value: Option<&str>) -> bool {
        match self {
            Self::In(values) => values.contains(&value.map(String::from)),
            Self::NotIn(values) => !values.contains(&value.map(String::from)),
        }
    }

    fn and(mut self, other: &Self) -> Self {
        match (&mut self, other) {
            (Self::In(ones), Self::In(others)) => ones.retain(|value| others.contains(value)),
            (Self::NotIn(ones), Self::NotIn(others)) => ones.extend(others.iter().cloned()),
            (Self::In(kept), Self::NotIn(lost)) => lost.iter().for_each(|value| _ = kept.remove(value)),
            (Self::NotIn(lost), Self::In(kept)) => return Self::In(kept - lost),
        }
        self
    }

    pub fn listed(&self) -> Vec<&str> {
        let (Self::In(values) | Self::NotIn(values)) = self;
        values.iter().flatten().map(String::as_str).collect()
    }
}

/// Tests that an object must all pass, by label: one Kubernetes selector. With no test, it is every object.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Term(pub BTreeMap<String, Test>);

impl Term {
    pub fn of(key: &str, test: Test) -> Self {
        Self([(key.into(), test)].into())
    }

    /// Adds a test. The result is `None` if no object can pass them all.
    pub fn with(mut self, key: &str, test: &Test) -> Option<Self> {
        match self.0.remove(key).map_or_else(|| test.clone(), |known| known.and(test)) {
            Test::In(values) if values.is_empty() => return None,
            Test::NotIn(values) if values.is_empty() => {}
            test => drop(self.0.insert(key.into(), test)),
        }
        Some(self)
    }

    pub fn and(&self, other: &Self) -> Option<Self> {
        other.0.iter().try_fold(self.clone(), |term, (key, test)| term.with(key, test))
    }

    pub fn is_everything(&self) -> bool {
        self.0.is_empty()
    }

    /// The label and its values, if the term is no more than one list of values.
    pub fn as_list(&self) -> Option<(&str, Vec<&str>)> {
        let (key, test) = self.0.first_key_value().filter(|_| self.0.len() == 1)?;
        (matches!(test, Test::In(_)) && !test.accepts(None)).then(|| (key.as_str(), test.listed()))
    }

    /// How much there is to copy or compare.
    pub fn size(&self) -> usize {
        self.0.values().map(|(Test::In(values) | Test::NotIn(values))| values.len()).sum::<usize>() + 1
    }

    pub fn to_selector(&self) -> Value {
        let (mut labels, mut expressions) = (Map::new(), Vec::new());
        for (key, test) in &self.0 {
            let mut require = |operator, values: &[&str]| {
                expressions.push(json!({"key": key, "operator": operator, "values": values}));
            };
            match (test, &test.listed()[..]) {
                (Test::In(_), []) => require("DoesNotExist", &[]),
                (Test::In(_), [value]) => drop(labels.insert(key.clone(), json!(value))),
                (Test::In(_), values) => require("In", values),
                (Test::NotIn(_), values) => {
                    if !test.accepts(None) {
                        require("Exists", &[]);
                    }
                    if !values.is_empty() {
                        require("NotIn", values);
                    }
                }
            }
        }
        json!({"matchLabels": labels, "matchExpressions": expressions})
    }

    /// A few words for each test, to make a name of.
    pub fn words(&self) -> Vec<&str> {
        let mut words = Vec::new();
        for (key, test) in &self.0 {
            let (key, values) = (key.rsplit('/').next().unwrap_or(key), test.listed());
            match (test, &values[..]) {
                (Test::In(_), []) => words.extend(["not", key]),
                (Test::In(_), [""] | ["true"]) | (Test::NotIn(_), []) => words.push(key),
                (Test::In(_), _) => words.extend([key].iter().chain(values.iter().take(2))),
                (Test::NotIn(_), _) => words.extend([key, "not"].iter().chain(values.iter().take(2))),
            }
        }
        words
    }
}

/// The objects that meet any one of some terms. All the rules of a policy share one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Selection(pub Rc<BTreeSet<Term>>);

impl Selection {
    pub fn everything() -> Self {
        Term::default().into()
    }

    pub fn is_everything(&self) -> bool {
        self.0.first().is_some_and(Term::is_everything)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn and(&self, other: &Self) -> Self {
        if self.is_everything() || other.is_everything() {
            return if self.is_everything() { other } else { self }.clone();
        }
        self.0.iter().flat_map(|one| other.0.iter().filter_map(|other| one.and(other))).collect()
    }

    pub fn any_of<'a>(selections: impl IntoIterator<Item = &'a Self>) -> Self {
        selections.into_iter().flat_map(|selection| selection.0.iter()).cloned().collect()
    }

    pub fn size(&self) -> usize {
        self.0.iter().map(Term::size).sum()
    }
}

impl From<Term> for Selection {
    fn from(term: Term) -> Self {
        Self(Rc::new([term].into()))
    }
}

/// Lists of values for the same label are joined, since each term will be a role.
impl FromIterator<Term> for Selection {
    fn from_iter<I: IntoIterator<Item = Term>>(terms: I) -> Self {
        let (mut kept, mut lists) = (BTreeSet::new(), BTreeMap::<String, Vec<String>>::new());
        for term in terms {
            match term.as_list() {
                _ if term.is_everything() => return Self::everything(),
                Some((key, values)) => {
                    lists.entry(key.into()).or_default().extend(values.into_iter().map(String::from))
                }
                None => drop(kept.insert(term)),
            }
        }
        kept.extend(lists.into_iter().map(|(key, values)| Term::of(&key, Test::one_of(values))));
        Self(kept.into())
    }
}
