//! Calico's selector expressions, such as `role == 'db' && !has(legacy)`.

use std::collections::BTreeMap;

use rolewall_policy::limits::{MAX_DEPTH, MAX_NODES};

use crate::import::labels::{Selection, Term, Test};
use crate::import::tree::{Result, Tree};

/// Each term becomes a role, and a short selector can multiply out to millions.
const MAX_TERMS: usize = 64;
const MAX_BYTES: usize = 64 << 10;

pub type Labels<'a> = BTreeMap<&'a str, &'a str>;

/// For a label that is the same on all objects of some kind, its value or its absence.
pub type Fixed = fn(&str) -> Option<Option<&'static str>>;

pub enum Selector {
    Always(bool),
    Label(String, Test),
    /// `contains`, `starts with` or `ends with`, which Kubernetes has no word for.
    Part(String, fn(&str, &str) -> bool, String),
    Not(Box<Self>),
    All(Vec<Self>),
    Any(Vec<Self>),
}

/// What `all()` and `global()` mean, which depends on where a selector stands.
#[derive(Clone, Copy)]
pub struct Constants {
    pub all: bool,
    pub global: bool,
}

impl Constants {
    pub const USUAL: Self = Self { all: true, global: false };
    /// In a selector of namespaces or service accounts, for an object that has neither.
    pub const FOR_HOSTS: Self = Self { all: false, global: true };
}

impl Selector {
    /// One that is left out or empty selects everything.
    pub fn parse(field: Option<&Tree>, constants: Constants) -> Result<Self> {
        let Some(field) = field else { return Ok(Self::Always(true)) };
        let mut parser = Parser { rest: field.text()?.trim(), constants };
        if parser.rest.len() > MAX_BYTES {
            return Err(
                field.error(format!("the selector is past the limit of {} KiB; shorten it", MAX_BYTES >> 10))
            );
        }
        let parsed = if parser.rest.is_empty() { Some(Self::Always(true)) } else { parser.any(0) };
        parsed.filter(|_| parser.rest.trim().is_empty()).ok_or_else(|| {
            let rest: String = parser.rest.trim().chars().take(30).collect();
            let place = if rest.is_empty() { "its end".into() } else { format!("{rest:?}") };
            field.error(format!(
                "cannot read the selector at {place}; write it like role == 'db' && has(zone)"
            ))
        })
    }

    pub fn matches(&self, labels: &Labels<'_>) -> bool {
        match self {
            Self::Always(answer) => *answer,
            Self::Label(key, test) => test.accepts(labels.get(&**key).copied()),
            Self::Part(key, has, part) => labels.get(&**key).is_some_and(|value| has(value, part)),
            Self::Not(inner) => !inner.matches(labels),
            Self::All(parts) => parts.iter().all(|part| part.matches(labels)),
            Self::Any(parts) => parts.iter().any(|part| part.matches(labels)),
        }
    }

    /// The same in Kubernetes's selectors, if they can say it.
    pub fn selection(&self, fixed: Fixed) -> Option<Selection> {
        self.where_it_is(true, fixed)
    }

    fn where_it_is(&self, wanted: bool, fixed: Fixed) -> Option<Selection> {
        let always =
            |answer| Some(if answer == wanted { Selection::everything() } else { Selection::default() });
        match self {
            Self::Always(answer) => always(*answer),
            Self::Label(key, _) | Self::Part(key, ..) if fixed(key).is_some() => {
                always(self.matches(&fixed(key)?.map(|value| (&**key, value)).into_iter().collect()))
            }
            Self::Label(key, test) => {
                let test = if wanted { test.clone() } else { test.clone().negated() };
                Some(Term::default().with(key, &test).into_iter().collect())
            }
            Self::Part(..) => None,
            Self::Not(inner) => inner.where_it_is(!wanted, fixed),
            Self::All(parts) | Self::Any(parts) => {
                let mut parts: Vec<_> = parts.iter().map(|part| part.where_it_is(wanted, fixed)).collect();
                let is_small =
                    |selection: &Selection| selection.0.len() <= MAX_TERMS && selection.size() <= MAX_NODES;
                if matches!(self, Self::All(_)) != wanted {
                    return Some(Selection::any_of(&parts.into_iter().collect::<Option<Vec<_>>>()?))
                        .filter(is_small);
                }
                if parts.iter().flatten().any(Selection::is_empty) {
                    return Some(Selection::default());
                }
                // Joining neighbours copies each test a few times, and not once for each of the others.
                while parts.len() > 1 {
                    let both = |pair: &[Option<Selection>]| {
                        Some(pair.first()?.as_ref()?.and(pair.last()?.as_ref()?)).filter(is_small)
                    };
                    parts = parts
                        .chunks(2)
                        .map(|pair| if let [one] = pair { one.clone() } else { both(pair) })
                        .collect();
                }
                parts.pop().flatten()
            }
        }
    }
}

/// Each method returns `None` at a mistake, and leaves `rest` there.
struct Parser<'a> {
    rest: &'a str,
    constants: Constants,
}

impl<'a> Parser<'a> {
    fn any(&mut self, depth: usize) -> Option<Selector> {
        let mut parts = vec![self.all(depth)?];
        while self.take("||") {
            parts.push(self.all(depth)?);
        }
        Some(Selector::Any(parts))
    }

    fn all(&mut self, depth: usize) -> Option<Selector> {
        let mut parts = vec![self.operand(depth)?];
        while self.take("&&") {
            parts.push(self.operand(depth)?);
        }
        Some(Selector::All(parts))
    }

    fn operand(&mut self, depth: usize) -> Option<Selector> {
        if depth > MAX_DEPTH {
            return None;
        }
        let enclosed = if self.take("!") {
            return Some(Selector::Not(self.operand(depth + 1)?.into()));
        } else if self.take("(") {
            self.any(depth + 1)?
        } else if self.take("has(") {
            Selector::Label(self.label()?, Test::exists())
        } else if self.take("all(") {
            Selector::Always(self.constants.all)
        } else if self.take("global(") {
            Selector::Always(self.constants.global)
        } else {
            return self.comparison();
        };
        self.take(")").then_some(enclosed)
    }

    fn comparison(&mut self) -> Option<Selector> {
        let key = self.label()?;
        let test = if self.take("==") {
            Test::one_of([self.string()?])
        } else if self.take("!=") {
            Test::one_of([self.string()?]).negated()
        } else if self.take("in") {
            self.set()?
        } else if self.take("not in") {
            self.set()?.negated()
        } else {
            let has: fn(&str, &str) -> bool = match () {
                () if self.take("contains") => |value, part| value.contains(part),
                () if self.take("starts with") => |value, part| value.starts_with(part),
                () if self.take("ends with") => |value, part| value.ends_with(part),
                () => return None,
            };
            return Some(Selector::Part(key, has, self.string()?.into()));
        };
        Some(Selector::Label(key, test))
    }

    fn set(&mut self) -> Option<Test> {
        self.take("{").then_some(())?;
        let mut values = Vec::new();
        while let Some(value) = self.string() {
            values.push(value);
            if !self.take(",") {
                break;
            }
        }
        self.take("}").then(|| Test::one_of(values))
    }

    fn label(&mut self) -> Option<String> {
        let text = self.rest.trim_start();
        self.rest = text.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || "_./-".contains(c));
        Some(text[..text.len() - self.rest.len()].to_owned()).filter(|label| !label.is_empty())
    }

    fn string(&mut self) -> Option<&'a str> {
        let text = self.rest.trim_start();
        let quote = text.chars().next().filter(|first| ['"', '\''].contains(first))?;
        let (value, rest) = text[1..].split_once(quote)?;
        self.rest = rest;
        Some(value)
    }

    /// Passes over `words` if they come next, with any space between them or none.
    fn take(&mut self, words: &str) -> bool {
        let rest = words.split(' ').try_fold(self.rest, |rest, word| rest.trim_start().strip_prefix(word));
        rest.inspect(|rest| self.rest = rest).is_some()
    }
}
