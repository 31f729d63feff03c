//! All that an import has to tell. None is held back, however many there are.

use rolewall_policy::api::Action;
use rolewall_policy::diagnostic::Diagnostic;

use super::tree::{Result, Tree};

#[derive(Default)]
pub struct Findings(pub Vec<Diagnostic>);

impl Findings {
    pub fn warn(&mut self, at: &Tree, message: impl Into<String>) {
        self.0.push(at.warning(message));
    }

    /// Reports a part of a rule that rolewall cannot say. An allow can do without it, but a deny cannot.
    pub fn leave_out(&mut self, at: &Tree, action: Action, what: &str) {
        self.0.push(match action {
            Action::Allow => at.warning(format!("cannot carry over {what}; what it allows is left out")),
            Action::Deny => at.error(format!(
                "cannot carry over {what}, and leaving it out could open what it denies; rewrite the rule, or remove it"
            )),
        });
    }

    /// Reports each field of `part` that is not among `known`, and returns whether there was none.
    pub fn can_carry(&mut self, part: &Tree, known: &str, action: Action) -> Result<bool> {
        let before = self.0.len();
        for (key, field) in part.other_fields(known)?.filter(|(_, field)| !field.is_blank()) {
            self.leave_out(field, action, &format!("the field {key:?}"));
        }
        Ok(self.0.len() == before)
    }
}
