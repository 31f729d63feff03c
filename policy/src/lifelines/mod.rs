//! The lock-out guard: whether a plan cuts what the cluster or its operator cannot do without.
//!
//! What is known of a machine gives its [`needs`]. A [`trial`] finds those that a plan fails, and each
//! [`breach`] is put into words. The guard only ever judges a plan, and never changes one.

mod breach;
mod connections;
mod kinds;
mod machines;
mod needs;
mod offline;
mod rulebook;
mod trial;

use std::net::{IpAddr, SocketAddr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use self::breach::Breach;
use self::machines::{API_PORT, Cluster};
use self::needs::Need;
use self::trial::Trial;
use crate::document::Mode;
use crate::nodes::Node;
use crate::plan::Plan;
use crate::policy_set::PolicySet;

/// Among this many that get through, one Node that does not is likelier to be at fault than the policy.
const ENOUGH_OTHERS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Lifeline {
    Api,
    Kubelet,
    Etcd,
    Ssh,
}

impl Lifeline {
    pub const ALL: [Self; 4] = [Self::Api, Self::Kubelet, Self::Etcd, Self::Ssh];

    pub fn name(self) -> &'static str {
        match self {
            Self::Api => "api",
            Self::Kubelet => "kubelet",
            Self::Etcd => "etcd",
            Self::Ssh => "ssh",
        }
    }
}

/// What decides which lifelines a machine has.
#[derive(Clone, Debug, Default)]
pub struct Facts {
    pub node: Option<Node>,
    /// All its own routable addresses.
    pub addresses: Vec<IpAddr>,
    /// TCP, with wildcards and loopback.
    pub listeners: Vec<SocketAddr>,
    /// Established TCP: the local end, and the remote one.
    pub connections: Vec<(SocketAddr, SocketAddr)>,
    /// The endpoints of the `kubernetes` Service, if they are known.
    pub api_servers: Vec<SocketAddr>,
    pub reads_cluster: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cut {
    pub lifeline: Lifeline,
    /// Names the lifeline, a packet, the rule that drops it, and the fix.
    pub message: String,
}

/// Each list of cuts has at most one for a lifeline.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Findings {
    pub refused: Vec<Cut>,
    /// If the Audit policies were enforced.
    pub would_refuse: Vec<Cut>,
    pub warnings: Vec<String>,
}

impl PolicySet {
    /// Whether an Enforce policy lists it in `allowLockout`.
    pub fn may_cut(&self, lifeline: Lifeline) -> bool {
        self.views.iter().any(|view| view.mode == Mode::Enforce && view.may_cut.contains(&lifeline))
    }
}

/// `before` is the last good policy, compiled against the same Nodes. What it cuts too is no reason to
/// refuse, or one odd Node could hold up every change.
pub fn guard(
    (policies, plan): (&PolicySet, &Plan),
    before: Option<(&PolicySet, &Plan)>,
    nodes: &[Node],
    facts: &Facts,
) -> Findings {
    let needs = needs::of(facts, &Cluster::new(nodes, &facts.api_servers, API_PORT));
    let mut findings = Findings::default();
    for view in &policies.views {
        let cuts =
            if view.mode == Mode::Enforce { &mut findings.refused } else { &mut findings.would_refuse };
        for need in needs.iter().filter(|need| !view.may_cut.contains(&need.lifeline)) {
            let (refused, excused) = judge(need, plan, view.mode, before);
            if cuts.iter().all(|cut| cut.lifeline != need.lifeline) {
                cuts.extend(
                    refused.map(|breach| Cut { lifeline: need.lifeline, message: breach.to_string() }),
                );
            }
            findings.warnings.extend(excused.map(|breach| breach.to_string()));
        }
    }
    findings.warnings.extend(connections::warnings(&needs, plan, before.map(|(_, plan)| plan), facts));
    findings
}

/// The breach that is a reason to refuse the plan, and the one that is only worth a warning.
fn judge<'a>(
    need: &'a Need<'a>,
    plan: &Plan,
    mode: Mode,
    before: Option<(&PolicySet, &Plan)>,
) -> (Option<Breach<'a>>, Option<Breach<'a>>) {
    let losses = Trial::new(need, plan).losses(mode);
    let (mut excused, mut refused): (Vec<_>, Vec<_>) = match before {
        _ if losses.is_empty() => return (None, None),
        Some((policies, plan)) if !policies.may_cut(need.lifeline) => {
            let earlier = Trial::new(need, plan);
            losses.into_iter().partition(|loss| earlier.loss(loss.machine, Mode::Enforce).is_some())
        }
        _ => (Vec::new(), losses),
    };
    if need.is_for_all_nodes() && refused.len() == 1 && need.machines().len() - excused.len() > ENOUGH_OTHERS
    {
        excused.append(&mut refused);
    }
    (Breach::new(need, refused), Breach::new(need, excused))
}
