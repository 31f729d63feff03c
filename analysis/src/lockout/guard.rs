//! Deciding whether a change of policy is refused.

use rolewall_policy::api::{Lifeline, Mode};
use rolewall_policy::cluster::Node;
use rolewall_policy::plan::Plan;
use rolewall_policy::resolve::PolicySet;

use super::breach::Breach;
use super::connections;
use super::facts::Facts;
use super::machines::{API_PORT, Cluster};
use super::needs::{self, Need};
use super::trial::Trial;

/// Among this many that get through, one Node that does not is likelier to be at fault than the policy.
const ENOUGH_OTHERS: usize = 3;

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
