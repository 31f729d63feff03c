//! Running every check.

use rolewall_policy::cluster::{Membership, claims};
use rolewall_policy::diagnostic::{Diagnostic, Diagnostics};
use rolewall_policy::plan::Compiler;
use rolewall_policy::resolve::PolicySet;

use super::{exceptions, joining, labels, limits, members, objects, pods, rules};
use crate::lockout::lifeline_warnings;

/// Every warning, in the order of the files. Some need the Nodes, and are left out unless `are_nodes_known`.
pub fn warnings(compiler: &Compiler<'_>, are_nodes_known: bool) -> Vec<Diagnostic> {
    let now = compiler.now;
    let mut found = membership_warnings(&compiler.memberships, are_nodes_known);
    found.extend(mixed_modes(compiler.policies));
    found.extend(lifeline_warnings(compiler));
    for membership in &compiler.memberships {
        let view = membership.view;
        found.extend(first_few(rules::exposing(membership, now)));
        found.extend(first_few(rules::expired(view, now)));
        found.extend(first_few(rules::never_winning(view, now)));
        found.extend(first_few(exceptions::without_effect(view)));
        found.extend(first_few(limits::on_the_clusters_ports(view, now).into_iter()));
        found.extend(first_few(labels::self_assignable(view)));
        found.extend(first_few(joining::without_cidrs(membership, are_nodes_known, now)));
        found.extend(first_few(members::against_the_selector(membership)));
        found.extend(first_few(pods::denied_with_their_nodes(membership)));
        found.extend(first_few(objects::unknown_namespaces(membership).into_iter()));
        found.extend(first_few(objects::empty_workloads(membership)));
        found.extend(objects::without_room(membership));
        found.extend(members::pods_among_nodes(membership));
    }
    Diagnostic::put_in_order(&mut found);
    found
}

/// The part of the warnings that is cheap enough to work out whenever a Node changes.
pub fn membership_warnings(memberships: &[Membership<'_>], are_nodes_known: bool) -> Vec<Diagnostic> {
    let mut found = Vec::new();
    for membership in memberships {
        found.extend(first_few(members::empty_roles(membership, are_nodes_known)));
        found.extend(members::empty_pods(membership).filter(|_| are_nodes_known));
        found.extend(first_few(members::disputed_claims(membership)));
    }
    if let Some(Membership { view, cluster, .. }) =
        memberships.iter().find(|of| of.view.definitions.pods.is_none())
    {
        found
            .extend(first_few(claims::ignored_pod_cidrs(cluster).map(|message| view.place.warning(message))));
    }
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
