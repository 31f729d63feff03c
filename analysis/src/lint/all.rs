//! Running every check.

use std::net::SocketAddr;

use jiff::Timestamp;
use rolewall_policy::cluster::Node;
use rolewall_policy::diagnostic::{Diagnostic, Diagnostics};
use rolewall_policy::resolve::PolicySet;

use super::{joining, labels, members, rules};
use crate::lockout::lifeline_warnings;

/// Every warning, in the order of the files. Some need the `nodes`, and are left out while those are unknown.
pub fn warnings(
    policies: &PolicySet,
    nodes: Option<&[Node]>,
    api_servers: &[SocketAddr],
    now: Timestamp,
) -> Vec<Diagnostic> {
    let mut found = warnings_of_no_members(policies, nodes);
    found.extend(mixed_modes(policies));
    found.extend(lifeline_warnings(policies, nodes, api_servers, now));
    for view in &policies.views {
        found.extend(first_few(rules::exposing(view, now)));
        found.extend(first_few(rules::expired(view, now)));
        found.extend(first_few(rules::never_winning(view, now)));
        found.extend(first_few(labels::self_assignable(view)));
        found.extend(first_few(joining::without_cidrs(view, nodes, now)));
        found.extend(first_few(members::against_the_selector(view, nodes.unwrap_or_default())));
        found.extend(members::pods_among_nodes(view, nodes.unwrap_or_default()));
    }
    found.sort_by(|a, b| {
        (&a.file, a.line, a.column, &a.message).cmp(&(&b.file, b.line, b.column, &b.message))
    });
    found.dedup();
    found
}

/// The part of the warnings that is cheap enough to work out whenever a Node changes.
pub fn warnings_of_no_members(policies: &PolicySet, nodes: Option<&[Node]>) -> Vec<Diagnostic> {
    let (mut found, known) = (Vec::new(), nodes.unwrap_or_default());
    for view in &policies.views {
        found.extend(first_few(members::empty_roles(view, nodes)));
        found.extend(members::empty_pods(view, nodes));
        found.extend(first_few(members::disputed_claims(view, known)));
    }
    let by_pod_cidrs = policies.views.iter().find(|view| view.definitions.pods.is_none());
    found.extend(by_pod_cidrs.into_iter().flat_map(|view| members::ignored_pod_cidrs(view, known)));
    found
}

fn mixed_modes(policies: &PolicySet) -> Option<Diagnostic> {
    let [_, audit] = &policies.views[..] else { return None };
    Some(audit.place.warning(
        "this Audit policy stands beside an Enforce policy, so what that one drops is still dropped, \
         whatever this one allows; give all policies one mode when the trial is over",
    ))
}

fn first_few(found: impl Iterator<Item = Diagnostic>) -> impl Iterator<Item = Diagnostic> {
    found.take(Diagnostics::MAX_OF_A_KIND)
}
