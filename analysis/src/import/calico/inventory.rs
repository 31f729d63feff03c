//! What selectors choose from: the HostEndpoints, or else the Nodes, and the network sets and the pods.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;

use rolewall_policy::net::RangeSet;

use super::effort::{COPY, Effort};
use super::selector::{Constants, Labels, Selector};
use crate::import::draft::HOSTNAME;
use crate::import::findings::Findings;
use crate::import::labels::{Selection, Term, Test};
use crate::import::objects::{Object, of_kind};
use crate::import::peers::{Group, NAMESPACE_NAME};
use crate::import::tree::{Result, Tree, addresses};

/// Each link gets its own copy of the rules.
const MAX_LINKS: usize = 32;
const NAMESPACE: &str = "projectcalico.org/namespace";
const ORCHESTRATOR: &str = "projectcalico.org/orchestrator";
const SERVICE_ACCOUNT: &str = "projectcalico.org/serviceaccount";

/// A named link, or `None` for all that have no endpoint of their own.
pub type Link<'a> = Option<&'a str>;

pub struct Endpoint<'a> {
    pub node: &'a str,
    pub link: Link<'a>,
    pub profiles: &'a [Tree],
    pub addresses: RangeSet<IpAddr>,
    labels: Labels<'a>,
}

pub struct Inventory<'a> {
    pub endpoints: Vec<Endpoint<'a>>,
    pub profiles: HashMap<&'a str, &'a Object>,
    sets: Vec<(Labels<'a>, Group)>,
    pub effort: Effort,
}

impl<'a> Inventory<'a> {
    pub fn new(objects: &[&'a Object], findings: &mut Findings) -> Result<Self> {
        let mut of_kind = |kind| of_kind(objects.iter().copied(), kind, findings);
        let profiles = of_kind("Profile").into_iter().map(|profile| (&*profile.name, profile)).collect();
        let (global_sets, endpoints) = (of_kind("GlobalNetworkSet"), of_kind("HostEndpoint"));
        let mut inventory =
            Self { endpoints: Vec::new(), profiles, sets: Vec::new(), effort: Effort::default() };
        for Object { tree, name, kind, .. } in
            global_sets.into_iter().chain(objects.iter().copied().filter(|set| set.kind == "NetworkSet"))
        {
            let nets = tree.get("spec").map_or(Ok(&[][..]), |spec| spec.only("nets")?.list("nets"))?;
            let mut labels = labels(tree.at(&["metadata", "labels"]))?;
            if kind == "NetworkSet" {
                labels.insert(
                    NAMESPACE,
                    tree.at(&["metadata", "namespace"]).map_or(Ok("default"), Tree::text)?,
                );
            }
            inventory.sets.push((labels, Group::named(name, addresses(nets)?)));
        }
        let (mut seen, mut links) = (BTreeSet::new(), BTreeSet::new());
        for Object { tree, .. } in endpoints {
            let endpoint @ Endpoint { node, link, .. } = inventory.endpoint(tree, findings)?;
            if !seen.insert((node, link)) {
                let fix = "give each its own interfaceName";
                return Err(
                    tree.error(format!("node {node:?} has another HostEndpoint for this link; {fix}"))
                );
            }
            links.extend(link);
            if links.len() > MAX_LINKS {
                return Err(
                    tree.error(format!("the endpoints are past the limit of {MAX_LINKS} interface names"))
                );
            }
            inventory.endpoints.push(endpoint);
        }
        Ok(inventory)
    }

    fn endpoint(&self, object: &'a Tree, findings: &mut Findings) -> Result<Endpoint<'a>> {
        let spec = object.need("spec")?.only("node interfaceName expectedIPs profiles ports")?;
        let name = |field: &'a Tree, what| {
            let is_plain = |text: &&str| text.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c));
            Some(field.text()?).filter(is_plain).ok_or_else(|| field.expected(what))
        };
        let node = name(spec.need("node")?, "a node's name")?;
        let link = match spec.filled("interfaceName") {
            Some(all) if all.text()? == "*" => None,
            Some(one) => Some(name(one, "an interface's name")?),
            None => {
                findings.warn(
                    spec,
                    "with no interfaceName, the endpoint's rules are for all the node's links; add one",
                );
                None
            }
        };
        let (profiles, mut all_labels) = (spec.list("profiles")?, Labels::new());
        for name in profiles.iter().rev() {
            let inherited = self
                .profiles
                .get(name.text()?)
                .and_then(|profile| profile.tree.at(&["spec", "labelsToApply"]));
            let inherited = labels(inherited)?;
            self.effort.spend(name, inherited.len())?;
            all_labels.extend(inherited);
        }
        all_labels.extend(labels(object.at(&["metadata", "labels"]))?);
        Ok(Endpoint {
            node,
            link,
            profiles,
            addresses: addresses(spec.list("expectedIPs")?)?,
            labels: all_labels,
        })
    }

    /// The nodes on each link that have an endpoint that `selector` matches. The field `at` holds the selector.
    pub fn hosts(&self, selector: &Selector, at: &Tree) -> Result<BTreeMap<Link<'a>, Selection>> {
        self.effort.spend(at, self.endpoints.len() * cost(at) + cost_of_terms(at))?;
        if self.endpoints.is_empty() {
            let Some(nodes) = selector.selection(on_hosts) else {
                let fix = "simplify it, or pass the HostEndpoints too";
                return Err(
                    at.error(format!("no Node selector can say this, and the nodes would stay open; {fix}"))
                );
            };
            self.effort.spend(at, COPY * nodes.size())?;
            return Ok(BTreeMap::from_iter((!nodes.is_empty()).then_some((None, nodes))));
        }
        let matched: Vec<_> =
            self.endpoints.iter().filter(|endpoint| selector.matches(&endpoint.labels)).collect();
        self.effort.spend(at, COPY * matched.len())?;
        Ok(by_link(matched.into_iter()))
    }

    /// The hosts and the network sets that a rule's selector matches, or `None` if no role can say that.
    pub fn hosts_and_sets(&self, selector: &Selector, at: &Tree) -> Result<Option<Vec<Group>>> {
        self.effort.spend(at, (self.endpoints.len() + self.sets.len()) * cost(at))?;
        let sets =
            self.sets.iter().filter(|(labels, _)| selector.matches(labels)).map(|(_, set)| set.clone());
        let nodes = selector.selection(on_hosts);
        self.effort.spend(at, COPY * nodes.as_ref().map_or(0, Selection::size))?;
        if self.endpoints.is_empty() {
            return Ok(nodes.map(|nodes| sets.chain(nodes.0.iter().cloned().map(Group::Nodes)).collect()));
        }
        let endpoints = self.endpoints.iter().filter(|endpoint| selector.matches(&endpoint.labels));
        let addresses: RangeSet<_> = endpoints.flat_map(|endpoint| endpoint.addresses.iter()).collect();
        let name = format!("{}-addresses", name_for(selector));
        Ok(Some(sets.chain((!addresses.is_empty()).then(|| Group::named(&name, addresses))).collect()))
    }

    /// Whether a namespaced NetworkSet matches. Its namespace's labels are not in the files.
    pub fn has_namespaced_set(&self, selector: &Selector) -> bool {
        self.sets.iter().any(|(labels, _)| labels.contains_key(NAMESPACE) && selector.matches(labels))
    }
}

pub fn by_link<'a, 'e>(endpoints: impl Iterator<Item = &'e Endpoint<'a>>) -> BTreeMap<Link<'a>, Selection>
where
    'a: 'e,
{
    let mut nodes = BTreeMap::<_, Vec<_>>::new();
    endpoints.for_each(|endpoint| nodes.entry(endpoint.link).or_default().push(endpoint.node));
    nodes.into_iter().map(|(link, nodes)| (link, Term::of(HOSTNAME, Test::one_of(nodes)).into())).collect()
}

/// A name for the endpoints that a selector matches.
pub fn name_for(selector: &Selector) -> String {
    let words = selector.selection(on_hosts).and_then(|nodes| Some(nodes.0.first()?.words().join("-")));
    words.filter(|words| !words.is_empty()).unwrap_or("endpoints".into())
}

/// Whether a selector of namespaces or service accounts matches what has neither, as one like `!has(team)` does.
pub fn spares_hosts(field: Option<&Tree>) -> Result<bool> {
    Ok(Selector::parse(field, Constants::FOR_HOSTS)?.matches(&Labels::new()))
}

/// The pods that a rule's selectors match, or `None` if no workload can say that.
pub fn pods(namespaces: &Selector, selector: &Selector) -> Option<Vec<Group>> {
    let namespaces = namespaces.selection(|_| None)?;
    if namespaces.is_empty() {
        return Some(Vec::new());
    }
    let pods = selector.selection(|key| (key == ORCHESTRATOR).then_some(Some("k8s")))?;
    if pods
        .0
        .iter()
        .flat_map(|term| term.0.keys())
        .any(|key| key == SERVICE_ACCOUNT || key.starts_with("pcsa."))
    {
        return None;
    }
    let group = |of_namespace: &Term, of_pod: &Term| {
        let (mut namespace, mut pod) = (Term::default(), Term::default());
        let of_namespace = of_namespace.0.iter().map(|(key, test)| (Some(&**key), key, test));
        let of_pod = of_pod.0.iter().map(|(key, test)| match &**key {
            NAMESPACE => (Some(NAMESPACE_NAME), key, test),
            other => (other.strip_prefix("pcns."), key, test),
        });
        for (on_namespace, key, test) in of_namespace.chain(of_pod) {
            match on_namespace {
                Some(NAMESPACE_NAME | "projectcalico.org/name") if *test == Test::exists() => {}
                Some("projectcalico.org/name") => namespace = namespace.with(NAMESPACE_NAME, test)?,
                Some(key) => namespace = namespace.with(key, test)?,
                None => pod = pod.with(key, test)?,
            }
        }
        let has_no_name = namespace.0.get(NAMESPACE_NAME) == Some(&Test::exists().negated());
        (!has_no_name).then_some(Group::Pods { namespace, pod })
    };
    Some(namespaces.0.iter().flat_map(|one| pods.0.iter().filter_map(|other| group(one, other))).collect())
}

/// The labels that Calico gives only to pods, and the one that it gives to the endpoints that it makes for Nodes.
fn on_hosts(key: &str) -> Option<Option<&'static str>> {
    match key {
        "projectcalico.org/created-by" => Some(Some("calico-kube-controllers")),
        NAMESPACE | ORCHESTRATOR | SERVICE_ACCOUNT => Some(None),
        _ => (key.starts_with("pcns.") || key.starts_with("pcsa.")).then_some(None),
    }
}

/// About how many steps it takes to try the selector in a field on one object.
fn cost(field: &Tree) -> usize {
    field.text().map_or(0, str::len) / 16 + 1
}

/// About how many steps it takes to multiply the selector in a field out.
pub fn cost_of_terms(field: &Tree) -> usize {
    4 * COPY * field.text().map_or(0, str::len)
}

fn labels(field: Option<&Tree>) -> Result<Labels<'_>> {
    let fields = field.map_or(Ok(&[][..]), Tree::fields)?;
    fields
        .iter()
        .map(|(key, value)| Ok((&**key, if value.is_blank() { "" } else { value.text()? })))
        .collect()
}
