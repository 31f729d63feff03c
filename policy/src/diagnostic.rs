//! Errors and warnings that point into a file.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_saphyr::Location;

/// A file's text, under the name that messages call it by.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Source {
    pub name: String,
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Error,
    Warning,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Diagnostic {
    pub severity: Severity,
    pub file: String,
    pub line: u64,
    pub column: u64,
    pub message: String,
}

impl Diagnostic {
    /// Sorts `all` by their places, and removes those that repeat.
    pub fn put_in_order(all: &mut Vec<Self>) {
        all.sort_by(|a, b| {
            (&a.file, a.line, a.column, &a.message).cmp(&(&b.file, b.line, b.column, &b.message))
        });
        all.dedup();
    }
}

/// A position in a named file.
#[derive(Clone, Debug)]
pub struct Place {
    pub file: Arc<str>,
    pub location: Location,
}

impl Place {
    pub fn start_of(file: &str) -> Self {
        Self { file: file.into(), location: Location::UNKNOWN }
    }

    fn line_and_column(&self) -> (u64, u64) {
        (self.location.line().max(1), self.location.column().max(1))
    }

    pub fn error(&self, message: impl Into<String>) -> Diagnostic {
        let (line, column) = self.line_and_column();
        Diagnostic {
            severity: Severity::Error,
            file: self.file.to_string(),
            line,
            column,
            message: abridged(message.into()),
        }
    }

    pub fn warning(&self, message: impl Into<String>) -> Diagnostic {
        Diagnostic { severity: Severity::Warning, ..self.error(message) }
    }
}

/// Cuts the middle out of a long message, which may quote megabytes.
/// Its start names the cause, and its end the fix.
fn abridged(message: String) -> String {
    const KEPT: usize = 1000;
    if message.len() <= 2 * KEPT {
        return message;
    }
    let (head, tail) = (message.floor_char_boundary(KEPT), message.ceil_char_boundary(message.len() - KEPT));
    format!("{}…{}", &message[..head], &message[tail..])
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (line, column) = self.line_and_column();
        write!(f, "{}:{line}:{column}", self.file)
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { severity, file, line, column, message } = self;
        let severity = match severity {
            Severity::Error => "error",
            Severity::Warning => "warning",
        };
        // File names and the YAML parser's messages can hold anything, and the text goes to a terminal.
        f.write_str(&printable(&format!("{file}:{line}:{column}: {severity}: {message}")))
    }
}

/// Everything found in one reading of the input.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Diagnostics(Vec<Diagnostic>);

impl Diagnostics {
    /// More diagnostics of one severity help nobody, and each suggestion costs a search of all names.
    pub const MAX_OF_A_KIND: usize = 50;

    pub fn of(&self, severity: Severity) -> impl Iterator<Item = &Diagnostic> {
        self.0.iter().filter(move |found| found.severity == severity)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Diagnostic> {
        self.0.iter()
    }

    pub fn has_errors(&self) -> bool {
        self.of(Severity::Error).next().is_some()
    }

    pub fn is_full_of(&self, severity: Severity) -> bool {
        self.of(severity).count() >= Self::MAX_OF_A_KIND
    }

    pub fn push(&mut self, found: Diagnostic) {
        if !self.is_full_of(found.severity) && !self.0.contains(&found) {
            self.0.push(found);
        }
    }
}

impl From<Diagnostic> for Diagnostics {
    fn from(found: Diagnostic) -> Self {
        Self(vec![found])
    }
}

impl fmt::Display for Diagnostics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.iter().map(Diagnostic::to_string).collect::<Vec<_>>().join("\n"))
    }
}

impl std::error::Error for Diagnostics {}

/// "did you mean …?", if one of `known` is near enough to `typed`.
pub fn suggestion<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> Option<String> {
    // Comparing takes the square of the length, and nobody types a longer word.
    const LONGEST: usize = 64;
    let typed = (typed.len() <= LONGEST).then(|| typed.to_lowercase())?;
    let furthest = (typed.len() / 3).max(1);
    let similar = known.into_iter().filter(|name| name.len().abs_diff(typed.len()) <= furthest);
    let distances = similar.map(|name| (strsim::osa_distance(&typed, &name.to_lowercase()), name));
    let (distance, nearest) = distances.min()?;
    (distance <= furthest).then(|| format!("did you mean {nearest:?}?"))
}

/// `text`, with an escape in place of each character that could steer a terminal or hide what stands
/// beside it, such as a control character, a line separator or a change of writing direction.
pub fn printable(text: &str) -> String {
    const HARMLESS: [char; 3] = ['"', '\'', '\\'];
    let escape = |piece: &str| {
        let (rest, harmless) = piece.split_at(piece.strip_suffix(HARMLESS).unwrap_or(piece).len());
        format!("{}{harmless}", rest.escape_debug())
    };
    text.split_inclusive(HARMLESS).map(escape).collect()
}

/// Names the first few, and says how many more there are.
pub fn some_of(names: &[impl AsRef<str>]) -> String {
    const MAX_NAMED: usize = 3;
    let first = printable(&names.iter().take(MAX_NAMED).map(AsRef::as_ref).collect::<Vec<_>>().join(", "));
    if names.len() > MAX_NAMED { format!("{first} and {} more", names.len() - MAX_NAMED) } else { first }
}
