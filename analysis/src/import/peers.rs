//! One end of a packet, as a rule's `from`, `to` and `except` can say it.

use std::net::IpAddr;
use std::rc::Rc;

use rolewall_policy::net::{Range, RangeSet};

use super::labels::Term;

/// The label that holds a namespace's own name.
pub const NAMESPACE_NAME: &str = "kubernetes.io/metadata.name";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Group {
    /// Some addresses, under the name that the source has for them, if it has one.
    Addresses(Rc<RangeSet<IpAddr>>, Option<Rc<str>>),
    Nodes(Term),
    Pods {
        namespace: Term,
        pod: Term,
    },
    /// The node that enforces the rule.
    Local,
}

impl Group {
    pub fn any() -> Self {
        RangeSet::all().into()
    }

    pub fn nodes() -> Self {
        Self::Nodes(Term::default())
    }

    pub fn pods() -> Self {
        Self::Pods { namespace: Term::default(), pod: Term::default() }
    }

    pub fn named(name: &str, addresses: RangeSet<IpAddr>) -> Self {
        Self::Addresses(addresses.into(), Some(name.into()))
    }

    pub fn addresses(&self) -> Option<&RangeSet<IpAddr>> {
        if let Self::Addresses(addresses, _) = self { Some(addresses) } else { None }
    }

    pub fn is_any(&self) -> bool {
        self.addresses().is_some_and(|addresses| addresses.covers(Range::ALL))
    }

    /// Whether the group is only some pods, which a destination cannot be.
    pub fn is_workload(&self) -> bool {
        matches!(self, Self::Pods { .. }) && *self != Self::pods()
    }

    /// What is in both groups, and what must be left out of that for it to be exact.
    fn and(&self, other: &Self) -> Option<(Self, Option<Self>)> {
        let exactly = |group| Some((group, None));
        match (self, other) {
            (any, only) | (only, any) if any.is_any() => exactly(only.clone()),
            (Self::Addresses(ones, _), Self::Addresses(others, _)) => match ones.intersection(others) {
                both if both.is_empty() => None,
                both if both == **ones => exactly(self.clone()),
                both if both == **others => exactly(other.clone()),
                both => exactly(both.into()),
            },
            (Self::Local, Self::Pods { .. }) | (Self::Pods { .. }, Self::Local) => None,
            // No rule can say "these addresses, if they are the node's own".
            (Self::Local, only) | (only, Self::Local) => exactly(only.clone()),
            (Self::Addresses(addresses, _), members) | (members, Self::Addresses(addresses, _)) => {
                Some((members.clone(), Some(RangeSet::all().without(addresses).into())))
            }
            (Self::Nodes(one), Self::Nodes(other)) => exactly(Self::Nodes(one.and(other)?)),
            (Self::Pods { namespace, pod }, Self::Pods { namespace: other_namespace, pod: other_pod }) => {
                exactly(Self::Pods { namespace: namespace.and(other_namespace)?, pod: pod.and(other_pod)? })
            }
            (Self::Nodes(_), Self::Pods { .. }) | (Self::Pods { .. }, Self::Nodes(_)) => None,
        }
    }

    pub fn size(&self) -> usize {
        match self {
            Self::Addresses(addresses, _) => addresses.len() / 4 + 1,
            Self::Nodes(term) => term.size(),
            Self::Pods { namespace, pod } => namespace.size() + pod.size(),
            Self::Local => 1,
        }
    }
}

impl From<RangeSet<IpAddr>> for Group {
    fn from(addresses: RangeSet<IpAddr>) -> Self {
        Self::Addresses(addresses.into(), None)
    }
}

impl From<Range<IpAddr>> for Group {
    fn from(range: Range<IpAddr>) -> Self {
        RangeSet::from_iter([range]).into()
    }
}

/// All that is in a group of `include`, and in none of `except`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Peers {
    pub include: Vec<Group>,
    pub except: Vec<Group>,
}

impl Peers {
    pub fn of(groups: impl IntoIterator<Item = Group>) -> Self {
        let has_some = |group: &Group| !group.addresses().is_some_and(RangeSet::is_empty);
        Self { include: groups.into_iter().filter(has_some).collect(), except: Vec::new() }
    }

    pub fn any() -> Self {
        Self::of([Group::any()])
    }

    pub fn without(mut self, groups: impl IntoIterator<Item = Group>) -> Self {
        self.except.extend(Self::of(groups).include);
        self
    }

    pub fn is_any(&self) -> bool {
        self.except.is_empty() && self.include.iter().any(Group::is_any)
    }

    /// What is in both, in as many parts as it takes. None of them is empty.
    pub fn and(&self, other: &Self) -> Vec<Self> {
        let pairs =
            self.include.iter().flat_map(|one| other.include.iter().filter_map(|other| one.and(other)));
        let mut parts = Vec::<Self>::new();
        for (group, outside) in pairs {
            let others = other.except.iter().filter(|group| !self.except.contains(group));
            let except: Vec<_> = self.except.iter().chain(others).cloned().chain(outside).collect();
            match parts.iter_mut().find(|part| part.except == except) {
                Some(part) if part.include.contains(&group) => {}
                Some(part) => part.include.push(group),
                None => parts.push(Self { include: vec![group], except }),
            }
        }
        parts
    }

    /// The same with no `except`, which only a rule's peer can have. That takes a list of plain addresses.
    pub fn without_exceptions(self) -> Option<Self> {
        if self.except.is_empty() {
            return Some(self);
        }
        let join = |groups: &[Group]| {
            let lists = groups.iter().map(Group::addresses).collect::<Option<Vec<_>>>()?;
            Some(lists.into_iter().flat_map(RangeSet::iter).collect::<RangeSet<_>>())
        };
        Some(Self::of([join(&self.include)?.without(&join(&self.except)?).into()]))
    }

    pub fn groups(&self) -> impl Iterator<Item = &Group> {
        self.include.iter().chain(&self.except)
    }

    /// How much there is to copy or compare.
    pub fn size(&self) -> usize {
        self.groups().map(Group::size).sum()
    }
}
