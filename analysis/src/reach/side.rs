//! The policies of a matrix, or of one side of a diff.

use std::net::IpAddr;
use std::sync::Arc;

use indexmap::IndexMap;
use jiff::Timestamp;
use rolewall_policy::api::{Action, Mode};
use rolewall_policy::cluster::{Identity, Membership, PeerGroup, Pod, Snapshot};
use rolewall_policy::net::RangeSet;
use rolewall_policy::plan::{CompileError, Compiler, Opening, Plan, Publisher};
use rolewall_policy::resolve::{Peer, PolicySet, Role, Rule, View};

use super::atoms::Set;
use super::vocabulary::NamedSet;

pub struct Side<'a> {
    pub policies: &'a PolicySet,
    compiler: Compiler<'a>,
    /// For each view, the tag that tells its meaning of a name from other views' meanings.
    tags: [String; 2],
    pub groups: Vec<PeerAddresses>,
    /// What the Services publish for the rules that follow them.
    pub published: Vec<Opening<'a>>,
}

/// Addresses that a plan may refer to.
pub struct PeerAddresses {
    pub group: PeerGroup,
    pub name: Option<String>,
    pub tag: String,
    pub addresses: Arc<RangeSet<IpAddr>>,
}

impl<'a> Side<'a> {
    /// The made-up pods.
    pub fn pods(&self) -> &[Arc<Pod>] {
        &self.compiler.cluster.objects.pods
    }

    pub fn tag(&self) -> &str {
        &self.tags[0]
    }

    /// The view that decides what is dropped in `mode`.
    pub fn view(&self, mode: Mode) -> Option<&View> {
        self.membership(mode).map(|membership| membership.view)
    }

    /// The addresses that `name` stands for in `mode`.
    pub fn meaning(&self, mode: Mode, name: &str) -> Option<Arc<RangeSet<IpAddr>>> {
        let membership = self.membership(mode)?;
        let (peer, _) = membership.view.definitions.peers().find(|(_, own)| *own == Some(name))?;
        Some(membership.addresses(PeerGroup::Peer(peer)))
    }

    fn membership(&self, mode: Mode) -> Option<&Membership<'a>> {
        self.compiler
            .memberships
            .iter()
            .rfind(|membership| mode == Mode::Audit || membership.view.mode == mode)
    }

    pub fn new(tag: &str, policies: &'a PolicySet, cluster: &'a Snapshot, now: Timestamp) -> Self {
        let (compiler, mut groups) = (Compiler::new(policies, cluster, now), Vec::new());
        let mut published = Vec::new();
        let tags = [tag.into(), format!("{tag} Audit")];
        for (membership, tag) in compiler.memberships.iter().zip(&tags) {
            let mut add = |group, name: Option<&str>| {
                let (name, addresses) = (name.map(Into::into), membership.addresses(group));
                groups.push(PeerAddresses { group, name, tag: String::clone(tag), addresses });
            };
            for (peer, name) in membership.view.definitions.peers() {
                add(PeerGroup::Peer(peer), name);
                if let undisputed @ PeerGroup::Undisputed(_) = PeerGroup::of(peer, Action::Deny) {
                    add(undisputed, None);
                }
            }
            let no_node = Identity::default();
            let publisher = Publisher::new(membership, &no_node);
            let rules = membership.view.rules.iter().filter(|rule| rule.published.is_some());
            for opening in rules.flat_map(|rule| publisher.openings(rule)) {
                let to = opening.to.iter().map(|group| &group.addresses);
                // Any group but `PeerGroup::Peer` will do, which keeps these addresses from being offered as a name.
                let unnamed = |addresses: &Arc<RangeSet<IpAddr>>| PeerAddresses {
                    group: PeerGroup::Undisputed(Peer::Any),
                    name: None,
                    tag: tag.clone(),
                    addresses: addresses.clone(),
                };
                groups.extend(to.chain(&opening.source_ranges).map(unnamed));
                published.push(opening);
            }
        }
        Self { policies, compiler, tags, groups, published }
    }

    /// Compiles a plan that leaves the node's own addresses undecided, as any address may come to be one.
    /// It has no hostPorts, which differ from node to node.
    pub fn plan(&self, identity: &Identity) -> Result<Plan, CompileError> {
        self.compiler.compile_rules(identity, &RangeSet::default(), |rule| !rule.follows_host_ports())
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
