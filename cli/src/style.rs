//! The colours of the output. `print` takes them out again, unless it writes to a terminal that wants them.

use std::fmt::Display;

use anstyle::{AnsiColor, Style};
use rolewall_policy::diagnostic::{Diagnostic, Severity};

/// The style of what is allowed, or valid.
pub const GOOD: Style = AnsiColor::Green.on_default().bold();
/// The style of what is audited, and of warnings.
pub const CAUTION: Style = AnsiColor::Yellow.on_default().bold();
/// The style of what is dropped, and of errors.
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
