//! Roles that a kubelet can give itself, going by Kubernetes' NodeRestriction admission plugin.

use rolewall_policy::diagnostic::Diagnostic;
use rolewall_policy::resolve::View;

/// Kubernetes keeps these domains from kubelets, but for the domains and labels below.
const RESERVED_DOMAINS: [&str; 2] = ["kubernetes.io", "k8s.io"];
const KUBELET_DOMAINS: [&str; 2] = ["kubelet.kubernetes.io", "node.kubernetes.io"];
const KUBELET_LABELS: [&str; 10] = [
    "kubernetes.io/arch",
    "kubernetes.io/hostname",
    "kubernetes.io/os",
    "beta.kubernetes.io/arch",
    "beta.kubernetes.io/instance-type",
    "beta.kubernetes.io/os",
    "failure-domain.beta.kubernetes.io/region",
    "failure-domain.beta.kubernetes.io/zone",
    "topology.kubernetes.io/region",
    "topology.kubernetes.io/zone",
];

pub fn self_assignable(view: &View) -> impl Iterator<Item = Diagnostic> {
    view.own_roles().filter_map(|role| {
        let (needed, barred): (Vec<_>, Vec<_>) =
            role.selector.as_ref()?.conditions().partition(|c| c.is_needed);
        // A role for all Nodes but some grants nothing special, as long as the excluded ones cannot join it.
        let deciding = if needed.is_empty() { barred } else { needed };
        let label = deciding.first().filter(|_| !deciding.iter().any(|c| is_protected(c.key)))?.key;
        Some(role.place.warning(format!(
            "role {:?} selects by the label {label:?}, which a kubelet can set on itself; \
             select by one under node-restriction.kubernetes.io/, or use cidrs alone",
            role.name
        )))
    })
}

fn is_protected(label: &str) -> bool {
    let domain = label.split_once('/').map_or("", |(domain, _)| domain);
    let is_under =
        |parent: &&str| domain.strip_suffix(parent).is_some_and(|sub| sub.is_empty() || sub.ends_with('.'));
    RESERVED_DOMAINS.iter().any(is_under)
        && !KUBELET_DOMAINS.iter().any(is_under)
        && !KUBELET_LABELS.contains(&label)
}
