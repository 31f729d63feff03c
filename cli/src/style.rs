//! Colour. `print` takes it out again, unless it writes to a terminal that wants it.

use std::fmt::Display;

use anstyle::{AnsiColor, Style};
use rolewall_policy::diagnostic::{Diagnostic, Severity};

/// What is allowed, or valid.
pub const GOOD: Style = AnsiColor::Green.on_default().bold();
/// What is audited, and warnings.
pub const CAUTION: Style = AnsiColor::Yellow.on_default().bold();
/// What is dropped, and errors.
pub const BAD: Style = AnsiColor::Red.on_default().bold();

pub fn paint(style: Style, text: impl Display) -> String {
    format!("{style}{text}{style:#}")
}

pub fn diagnostic(found: &Diagnostic) -> String {
    let (style, word) = match found.severity {
        Severity::Error => (BAD, "error"),
        Severity::Warning => (CAUTION, "warning"),
    };
    found.to_string().replacen(&format!(": {word}: "), &format!(": {}: ", paint(style, word)), 1)
}
