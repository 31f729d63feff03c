//! Telling other firewalls' policies by their kinds.

use crate::diagnostic::{Diagnostic, Place, Source};

/// A firewall whose policies `rolewall import` reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Product {
    Cilium,
    Calico,
    Talos,
}

/// The kinds that make up a host policy.
const KINDS: [(&str, Product); 6] = [
    ("CiliumClusterwideNetworkPolicy", Product::Cilium),
    ("GlobalNetworkPolicy", Product::Calico),
    ("GlobalNetworkSet", Product::Calico),
    ("HostEndpoint", Product::Calico),
    ("NetworkRuleConfig", Product::Talos),
    ("NetworkDefaultActionConfig", Product::Talos),
];

/// The first line of `text` that gives one of those kinds, by its number. It goes by the text alone, so that it also
/// finds a policy in a list, a ConfigMap or a template.
pub fn find_foreign_kind(text: &str) -> Option<(u64, &'static str, Product)> {
    let mut lines = text.lines().zip(1..).filter(|(line, _)| !line.trim_start().starts_with('#'));
    lines.find_map(|(line, number)| {
        let mut values =
            line.split("kind").skip(1).map(|rest| rest.trim_start_matches(['"', '\'', '\\', ':', ' ']));
        let (kind, product) =
            values.find_map(|value| KINDS.into_iter().find(|(kind, _)| value.starts_with(kind)))?;
        Some((number, kind, product))
    })
}

/// Says what a file is that could not be read as a policy, if it is another firewall's.
pub fn point_to_import(source: &Source) -> Option<Diagnostic> {
    let (line, kind, product) = find_foreign_kind(&source.text)?;
    let message =
        format!("this is a {product:?} {kind}, not a RolePolicy; convert it with `rolewall import`");
    Some(Diagnostic { line, ..Place::start_of(&source.name).error(message) })
}
