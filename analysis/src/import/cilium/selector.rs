//! Cilium's label selectors, whose keys may say where a label comes from, as `k8s:app` does.

use rolewall_policy::limits::MAX_NODES;

use crate::import::findings::Findings;
use crate::import::labels::{Selection, Term, Test};
use crate::import::tree::{Result, Tree};

pub struct Requirement<'a> {
    pub at: &'a Tree,
    /// The key, without a source that stands for Kubernetes.
    pub key: &'a str,
    pub test: Test,
}

pub fn requirements<'a>(selector: &'a Tree) -> Result<Vec<Requirement<'a>>> {
    let requirement = |at, key: &'a str, test| {
        let key = ["k8s:", "any:", "node:"].iter().find_map(|source| key.strip_prefix(source)).unwrap_or(key);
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

/// The nodes that a policy is for.
pub fn own_nodes(selector: &Tree, findings: &mut Findings) -> Result<Selection> {
    let mut term = Some(Term::default());
    for Requirement { at, key, test } in requirements(selector)? {
        if key == "reserved:host" && test.accepts(Some("")) {
            continue;
        }
        if key.contains(':') {
            return Err(
                at.error(format!("{key:?} is no label of a Node; select the nodes by their own labels"))
            );
        }
        if ["kubernetes.io/", "k8s.io/"].iter().any(|start| key.starts_with(start))
            || key.contains("beta.kubernetes.io/")
        {
            let effect = "so the import may select other nodes than Cilium does";
            findings.warn(at, format!("Cilium's default label filter hides {key:?} from policies, {effect}"));
        }
        term = term.and_then(|term| term.with(key, &test));
    }
    Ok(term.into_iter().collect())
}
