//! Cilium's label selectors, whose keys may say where a label comes from, as `k8s:app` does.

use rolewall_policy::limits::MAX_NODES;

use crate::import::findings::Findings;
use crate::import::labels::{Selection, Term, Test};
use crate::import::tree::{Result, Tree};

pub const NAMESPACE: &str = "io.kubernetes.pod.namespace";

/// The starts of the keys that Cilium's default label filter hides.
const HIDDEN: [&str; 14] = [
    "annotation",
    "apps.kubernetes.io/pod-index",
    "batch.kubernetes.io/controller-uid",
    "batch.kubernetes.io/job-completion-index",
    "controller-revision-hash",
    "controller-uid",
    "etcd_node",
    "io.kubernetes",
    "k8s.io",
    "kubernetes.io",
    "pod-template-generation",
    "pod-template-hash",
    "statefulset.kubernetes.io/pod-name",
    "topology.kubernetes.io",
];

/// Whose labels a selector is about.
#[derive(Clone, Copy, PartialEq)]
pub enum Subject {
    /// A pod, or the node that enforces the policy. Its labels have the source `k8s`, and are filtered.
    Endpoint,
    /// A node in `fromNodes` or `toNodes`. Its labels have the source `node`, and none is hidden.
    PeerNode,
}

pub struct Requirement<'a> {
    pub at: &'a Tree,
    /// The key, without a source that stands for Kubernetes.
    pub key: &'a str,
    pub test: Test,
}

pub fn requirements<'a>(
    selector: &'a Tree,
    subject: Subject,
    findings: &mut Findings,
) -> Result<Vec<Requirement<'a>>> {
    let mut requirement = |at, written: &'a str, test| {
        let known = written.split_once(':').filter(|(source, _)| ["k8s", "any", "node"].contains(source));
        let (source, key) = known.unwrap_or(("any", written));
        if let Some((cause, fix)) = why_unseen(subject, source, key) {
            let effect = "so the import may select other nodes or pods than Cilium does";
            findings.warn(at, format!("{cause} {written:?}, {effect}; {fix}"));
        }
        Requirement { at, key, test }
    };
    let mut all = Vec::new();
    let labels = selector.only("matchLabels matchExpressions")?.get("matchLabels");
    for (key, value) in labels.map_or(Ok(&[][..]), Tree::fields)? {
        all.push(requirement(value, key, Test::one_of([value.text()?])));
    }
    for expression in selector.list("matchExpressions")? {
        let operators = [
            ("In", (true, true)),
            ("NotIn", (true, false)),
            ("Exists", (false, true)),
            ("DoesNotExist", (false, false)),
        ];
        let (has_values, is_needed) =
            expression.only("key operator values")?.need("operator")?.word(&operators)?;
        let values = expression.list("values")?.iter().map(Tree::text).collect::<Result<Vec<_>>>()?;
        if has_values == values.is_empty() {
            return Err(expression.error("In and NotIn need values, and Exists and DoesNotExist take none"));
        }
        let test = if has_values { Test::one_of(values) } else { Test::exists() };
        all.push(requirement(
            expression,
            expression.need("key")?.text()?,
            if is_needed { test } else { test.negated() },
        ));
    }
    if all.iter().map(|requirement| requirement.test.listed().len() + 1).sum::<usize>() > MAX_NODES {
        return Err(selector
            .error(format!("the selector is past the limit of {MAX_NODES} labels and values; shorten it")));
    }
    Ok(all)
}

/// Why Cilium finds no such label on an object that has it, and what to do about that.
fn why_unseen(subject: Subject, source: &str, key: &str) -> Option<(&'static str, &'static str)> {
    let is_hidden = HIDDEN.iter().any(|start| key.starts_with(start)) || key.contains("beta.kubernetes.io");
    match (subject, source) {
        (Subject::Endpoint, "node") | (Subject::PeerNode, "k8s") if !key.starts_with("io.cilium.") => {
            Some(("Cilium has another source for the label", "check that the rule is meant to match"))
        }
        (Subject::Endpoint, _) if is_hidden && key != NAMESPACE => {
            Some(("Cilium's default label filter hides", "check that your filter keeps it"))
        }
        _ => None,
    }
}

/// The nodes that a policy is for.
pub fn own_nodes(selector: &Tree, findings: &mut Findings) -> Result<Selection> {
    let mut term = Some(Term::default());
    for Requirement { at, key, test } in requirements(selector, Subject::Endpoint, findings)? {
        if key == "reserved:host" && test.accepts(Some("")) {
            continue;
        }
        if key.contains(':') {
            return Err(
                at.error(format!("{key:?} is no label of a Node; select the nodes by their own labels"))
            );
        }
        term = term.and_then(|term| term.with(key, &test));
    }
    Ok(term.into_iter().collect())
}
