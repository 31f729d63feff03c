//! The policies of a matrix, or of one side of a diff.

use std::net::IpAddr;
use std::sync::Arc;

use indexmap::IndexMap;
use jiff::Timestamp;
use rolewall_policy::cluster::{Identity, Node, PeerGroup};
use rolewall_policy::net::RangeSet;
use rolewall_policy::plan::{CompileError, Compiler, Plan};
use rolewall_policy::resolve::{Peer, PolicySet, Role, Rule};

use super::atoms::Set;
use super::vocabulary::NamedSet;

pub struct Side<'a> {
    pub policies: &'a PolicySet,
    compiler: Compiler<'a>,
    /// For each view, the tag that tells its meaning of a name from other views' meanings.
    tags: [String; 2],
    pub groups: Vec<Peers>,
}

/// Addresses that a plan may refer to.
pub struct Peers {
    pub group: PeerGroup,
    pub name: Option<String>,
    pub tag: String,
    pub addresses: Arc<RangeSet<IpAddr>>,
}

impl<'a> Side<'a> {
    pub fn new(tag: &str, policies: &'a PolicySet, nodes: &'a [Node], now: Timestamp) -> Self {
        let (mut compiler, mut groups) = (Compiler::new(policies, nodes, now), Vec::new());
        let tags = [tag.into(), format!("{tag} Audit")];
        for ((view, membership), tag) in policies.views.iter().zip(&mut compiler.memberships).zip(&tags) {
            let mut add = |group, name: Option<&str>| {
                let (name, addresses) = (name.map(Into::into), membership.addresses(group));
                groups.push(Peers { group, name, tag: String::clone(tag), addresses });
            };
            for (index, role) in view.definitions.roles.iter().enumerate() {
                add(PeerGroup::Peer(Peer::Role(index)), Some(&role.name));
                add(PeerGroup::Undisputed(Peer::Role(index)), None);
            }
            for (index, network) in view.definitions.networks.iter().enumerate() {
                add(PeerGroup::Peer(Peer::Network(index)), network.name.as_deref());
            }
            for (peer, name) in [(Peer::Nodes, "nodes"), (Peer::Pods, "pods")] {
                add(PeerGroup::Peer(peer), Some(name));
                add(PeerGroup::Undisputed(peer), None);
            }
        }
        Self { policies, compiler, tags, groups }
    }

    /// Compiles a plan that leaves the node's own addresses undecided, as any address may come to be one.
    pub fn plan(&mut self, identity: &Identity) -> Result<Plan, CompileError> {
        self.compiler.compile_at(identity, &RangeSet::default())
    }

    pub fn rules(&self) -> impl Iterator<Item = &Rule> {
        self.policies.views.iter().flat_map(|view| &view.rules)
    }

    /// The roles of every view, each with its view's tag.
    pub fn roles(&self) -> impl Iterator<Item = (&Role, &str)> {
        let views = self.policies.views.iter().zip(&self.tags);
        views.flat_map(|(view, tag)| view.definitions.roles.iter().map(|role| (role, tag.as_str())))
    }
}

/// Takes names, each with a tag and a meaning. A name that has several meanings is shown with its tags.
pub fn tagged<'a>(meanings: impl IntoIterator<Item = (&'a str, &'a str, Set)>) -> Vec<NamedSet> {
    let mut by_name = IndexMap::<_, IndexMap<_, _>>::new();
    for (name, tag, set) in meanings {
        by_name.entry(name).or_default().entry(set).or_insert(tag);
    }
    let names = by_name.into_iter().flat_map(|(name, meanings)| {
        let is_plain = meanings.len() == 1;
        let word = move |tag| if is_plain { name.into() } else { format!("{name} ({tag})") };
        meanings.into_iter().map(move |(set, tag)| NamedSet::new(word(tag), set))
    });
    names.collect()
}
