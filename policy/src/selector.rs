//! Kubernetes label selectors.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_saphyr::{Location, Spanned};

use crate::schema::check;
use crate::yaml::empty_if_null;

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct Selector {
    /// Labels that a Node must have. Write an empty value as "".
    // `kubectl apply` drops a label that has no value, and what is left would select every Node.
    #[schemars(extend("x-kubernetes-validations" =
        [check("size(self) > 0", "write a label's empty value as \"\", or nodeSelector: {} for every Node")]))]
    #[serde(default, deserialize_with = "empty_if_null")]
    match_labels: BTreeMap<String, Option<String>>,
    /// Requirements that a Node must all meet.
    #[serde(default, deserialize_with = "empty_if_null")]
    #[schemars(with = "Option<Vec<Requirement>>")]
    match_expressions: Vec<Spanned<Requirement>>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(extend("x-kubernetes-validations" = [check(
    "(self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)",
    "In and NotIn need values, and Exists and DoesNotExist take none",
)]))]
struct Requirement {
    /// The label's name.
    key: String,
    /// In, NotIn, Exists or DoesNotExist.
    operator: Operator,
    /// For In and NotIn.
    #[serde(default, deserialize_with = "empty_if_null")]
    values: Vec<String>,
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}

impl Selector {
    pub fn matches(&self, labels: &BTreeMap<String, String>) -> bool {
        let has_label = |(key, value): (&String, &Option<String>)| {
            labels.get(key).map(String::as_str) == Some(value.as_deref().unwrap_or_default())
        };
        self.match_labels.iter().all(has_label)
            && self.match_expressions.iter().all(|requirement| requirement.value.is_met_by(labels))
    }

    /// The requirements that Kubernetes would refuse, and why.
    pub fn faults(&self) -> impl Iterator<Item = (Location, String)> {
        self.match_expressions.iter().filter_map(|requirement| {
            let Requirement { operator, values, .. } = &requirement.value;
            let fault = match (operator, values.is_empty()) {
                (Operator::In | Operator::NotIn, true) => "needs values; list them, or use Exists",
                (Operator::Exists | Operator::DoesNotExist, false) => {
                    "takes no values; remove them, or use In"
                }
                _ => return None,
            };
            Some((requirement.referenced, format!("operator {operator:?} {fault}")))
        })
    }
}

impl Requirement {
    fn is_met_by(&self, labels: &BTreeMap<String, String>) -> bool {
        let label = labels.get(&self.key);
        match self.operator {
            Operator::In => label.is_some_and(|value| self.values.contains(value)),
            Operator::NotIn => label.is_none_or(|value| !self.values.contains(value)),
            Operator::Exists => label.is_some(),
            Operator::DoesNotExist => label.is_none(),
        }
    }
}
