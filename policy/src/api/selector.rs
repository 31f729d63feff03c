//! Kubernetes label selectors.

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_saphyr::{Location, Spanned};

use super::labels::NodeLabels;
use super::patterns::cel_rule;
use super::style::{flow_maps, styled};
use super::yaml::empty_if_null;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Selector {
    /// Labels that an object must have. Write an empty value as "".
    // `kubectl apply` drops a label that has no value, and what is left would select every Node.
    #[schemars(extend("x-kubernetes-validations" =
        [cel_rule("size(self) > 0", "write a label's empty value as \"\", or an empty selector, {}, to select all")]))]
    #[serde(default, deserialize_with = "empty_if_null")]
    #[serde(skip_serializing_if = "BTreeMap::is_empty", serialize_with = "styled")]
    match_labels: BTreeMap<String, Option<String>>,
    /// Requirements that an object must all meet.
    #[serde(default, deserialize_with = "empty_if_null")]
    #[schemars(with = "Option<Vec<Expression>>")]
    #[serde(skip_serializing_if = "Vec::is_empty", serialize_with = "flow_maps")]
    match_expressions: Vec<Spanned<Expression>>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(extend("x-kubernetes-validations" = [cel_rule(
    "(self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)",
    "In and NotIn need values, and Exists and DoesNotExist take none",
)]))]
struct Expression {
    /// The label's name.
    #[serde(serialize_with = "styled")]
    key: String,
    /// In, NotIn, Exists or DoesNotExist.
    operator: Operator,
    /// For In and NotIn.
    #[serde(default, deserialize_with = "empty_if_null")]
    #[serde(skip_serializing_if = "Vec::is_empty", serialize_with = "styled")]
    values: Vec<String>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}

/// One test of a selector: whether an object has the label `key`, with one of `values` if they are given. The
/// object must pass the test if `is_needed`, and must fail it otherwise.
pub struct Condition<'a> {
    pub key: &'a str,
    pub values: Option<Vec<&'a str>>,
    pub is_needed: bool,
}

impl Selector {
    pub fn conditions(&self) -> impl Iterator<Item = Condition<'_>> {
        let labels = self.match_labels.iter().map(|(key, value)| Condition {
            key,
            values: Some(vec![value.as_deref().unwrap_or_default()]),
            is_needed: true,
        });
        labels.chain(self.match_expressions.iter().map(|written| {
            let Expression { key, operator, values } = &written.value;
            let has_values = matches!(operator, Operator::In | Operator::NotIn);
            let values = has_values.then(|| values.iter().map(String::as_str).collect());
            Condition { key, values, is_needed: matches!(operator, Operator::In | Operator::Exists) }
        }))
    }

    pub fn matches(&self, labels: &NodeLabels) -> bool {
        let has_label = |(key, value): (&String, &Option<String>)| {
            labels.get(key) == Some(value.as_deref().unwrap_or_default())
        };
        self.match_labels.iter().all(has_label)
            && self
                .match_expressions
                .iter()
                .all(|Spanned { value, .. }| value.is_met_by(labels.get(&value.key)))
    }

    pub fn is_empty(&self) -> bool {
        self.match_labels.is_empty() && self.match_expressions.is_empty()
    }

    /// The requirements that Kubernetes would refuse, and why.
    pub fn faults(&self) -> impl Iterator<Item = (Location, String)> {
        self.match_expressions.iter().filter_map(|expression| {
            let Expression { operator, values, .. } = &expression.value;
            let fault = match (operator, values.is_empty()) {
                (Operator::In | Operator::NotIn, true) => "needs values; list them, or use Exists",
                (Operator::Exists | Operator::DoesNotExist, false) => {
                    "takes no values; remove them, or use In"
                }
                _ => return None,
            };
            Some((expression.referenced, format!("operator {operator:?} {fault}")))
        })
    }

    /// Sets of labels at the selector's edge. They start from a set that it matches, if any does, and change
    /// one key: to each value that it mentions, to one that it does not, and to none. Two selectors that
    /// differ disagree on a set that one of them gives.
    pub fn borderline_labels(&self) -> Vec<NodeLabels> {
        let expressions = || self.match_expressions.iter().map(|expression| &expression.value);
        let mut choices = BTreeMap::<_, Vec<_>>::new();
        for (key, value) in &self.match_labels {
            choices.entry(key).or_default().push(Some(value.as_deref().unwrap_or_default()));
        }
        for Expression { key, values, .. } in expressions() {
            choices.entry(key).or_default().extend(values.iter().map(|value| Some(value.as_str())));
        }
        // No real label has this value.
        choices.values_mut().for_each(|values| values.extend([None, Some("(other)")]));

        let with = |labels: &BTreeMap<String, String>, key: &String, value: Option<&str>| {
            let mut labels = labels.clone();
            match value {
                Some(value) => labels.insert(key.clone(), value.into()),
                None => labels.remove(key),
            };
            labels
        };
        let matching = choices.iter().fold(BTreeMap::new(), |labels, (&key, values)| {
            let is_met = |value: &&_| expressions().filter(|r| r.key == *key).all(|r| r.is_met_by(**value));
            with(&labels, key, values.iter().find(is_met).copied().flatten())
        });
        let changes = choices.iter().flat_map(|(&key, values)| values.iter().map(move |&value| (key, value)));
        changes.map(|(key, value)| with(&matching, key, value).into()).collect()
    }
}

/// The text is as `kubectl --selector` takes it.
impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let in_words = |Condition { key, values, is_needed }| match (values.as_deref(), is_needed) {
            (None, true) => key.into(),
            (None, false) => format!("!{key}"),
            (Some([value]), true) => format!("{key}={value}"),
            (Some(values), true) => format!("{key} in ({})", values.join(",")),
            (Some(values), false) => format!("{key} notin ({})", values.join(",")),
        };
        f.write_str(&self.conditions().map(in_words).collect::<Vec<_>>().join(","))
    }
}

impl Expression {
    /// `label` is the value that an object has for the expression's key.
    fn is_met_by(&self, label: Option<&str>) -> bool {
        let is_listed = label.is_some_and(|label| self.values.iter().any(|value| value == label));
        match self.operator {
            Operator::In => is_listed,
            Operator::NotIn => !is_listed,
            Operator::Exists => label.is_some(),
            Operator::DoesNotExist => label.is_none(),
        }
    }
}
