//! Leading an edit through its waves, as a function of the policy's status and of what the nodes say.

use std::collections::HashSet;

use jiff::Timestamp;
use rolewall_policy::api::RolloutSpec;
use rolewall_policy::cluster::{CONTROL_PLANE, Identity, Node, group_by_roles};
use rolewall_policy::plan::Compiler;
use rolewall_sources::kubernetes::policy_status::{Phase, Rollout};
use rolewall_sources::kubernetes::{PolicyObject, annotation};

use super::fleet::{Answer, Fleet};

/// A node may refuse an edit along with another policy's, and take it alone a moment later.
const SECONDS_TO_REFUSE: i64 = 5;
const SECONDS_TO_TAKE: i64 = 60;

pub struct Edit<'a> {
    pub policy: &'a PolicyObject,
    pub digest: &'a str,
    pub spec: RolloutSpec,
    pub fleet: &'a Fleet<'a>,
}

impl Edit<'_> {
    /// The rollout's next state, or `None` once it has finished. `order` gives the nodes in the order of their turns.
    pub fn step(&self, last: Option<Rollout>, order: &dyn Fn() -> Vec<String>) -> Option<Rollout> {
        let generation = self.policy.metadata.generation;
        let Some(mut rollout) = last.filter(|last| last.generation == generation && last.wave > 0) else {
            let none = Rollout {
                generation,
                phase: Phase::Progressing,
                wave: 0,
                waves: 1,
                nodes: Vec::new(),
                approved_nodes: 0,
                started: 0,
                held: None,
                message: "waiting for some agent to report".into(),
            };
            // Waves with no nodes in them would pass anything.
            if self.fleet.nodes.iter().all(|node| self.fleet.is_silent(&node.name)) {
                return Some(none);
            }
            return self.step(self.next_wave(none, order), order);
        };
        if self.policy.is_aborted() {
            return Some(Rollout {
                phase: Phase::Aborted,
                message: "the rollout is aborted; undo or mend the edit".into(),
                ..rollout
            });
        }
        if self.policy.has_annotation(annotation::APPROVED, &rollout.approval()) {
            return self.next_wave(Rollout { approved_nodes: rollout.nodes.len() as i64, ..rollout }, order);
        }
        if rollout.phase == Phase::Halted {
            return Some(rollout);
        }
        let (now, place) =
            (self.fleet.now.as_second(), format!("wave {} of {}", rollout.wave, rollout.waves));
        rollout.phase = Phase::Progressing;
        match self.waiting_nodes(&rollout) {
            Err(fault) => {
                let name = &self.policy.metadata.name;
                rollout.phase = Phase::Halted;
                rollout.message = format!(
                    "{place} has halted, and its nodes have gone back: {fault}. Mend the edit, or run `rolewall rollout approve {name}`"
                );
            }
            Ok(0) => {
                let pause = self.spec.pause().unwrap_or_default();
                if now - *rollout.held.get_or_insert(now) >= pause.as_secs() {
                    return self.next_wave(rollout, order);
                }
                rollout.message = format!("{place} holds the edit, and must do so for {pause:#}");
            }
            Ok(_) => (rollout.held, rollout.message) = (None, format!("{place} is taking the edit")),
        }
        Some(rollout)
    }

    /// How many of the rollout's nodes have yet to take the edit, or else why it must halt.
    fn waiting_nodes(&self, rollout: &Rollout) -> Result<usize, String> {
        let (approved, listed) =
            rollout.nodes.split_at(rollout.nodes.len().min(rollout.approved_nodes as usize));
        let (approved, listed): (HashSet<_>, HashSet<_>) =
            (approved.iter().collect(), listed.iter().collect());
        // A node that was silent before its wave began has not been silenced by the edit.
        let was_live = |node: &String| {
            self.fleet.statuses.get(node).is_some_and(|status| {
                Timestamp::from_second(rollout.started).is_ok_and(|started| !status.is_silent(started))
            })
        };
        let is_in = |node: &&String| {
            listed.contains(node)
                || rollout.wave >= rollout.waves && !approved.contains(node) && was_live(node)
        };
        let (age, mut waiting) = (self.fleet.now.as_second() - rollout.started, 0);
        for node in self.fleet.nodes.iter().map(|node| &node.name).filter(is_in) {
            match self.fleet.answer(node, &self.policy.metadata.name, self.digest) {
                Answer::Holds(state) if state.cuts.is_empty() => {}
                Answer::Holds(state) => {
                    return Err(format!("{node} lost live traffic: {}", state.cuts.join(", ")));
                }
                Answer::Silent => return Err(format!("{node} has gone silent")),
                Answer::Refuses(why) if age >= SECONDS_TO_REFUSE => {
                    return Err(format!("{node} refuses: {why}"));
                }
                Answer::Lacks if age >= SECONDS_TO_TAKE => {
                    return Err(format!("{node} has not taken the edit"));
                }
                Answer::Refuses(_) | Answer::Lacks => waiting += 1,
            }
        }
        Ok(waiting)
    }

    fn next_wave(&self, mut rollout: Rollout, order: &dyn Fn() -> Vec<String>) -> Option<Rollout> {
        if rollout.wave >= rollout.waves {
            return None;
        }
        let mut sizes = self.spec.sizes(self.fleet.nodes.len()).unwrap_or_default();
        sizes.retain(|&size| size > rollout.nodes.len());
        rollout.wave += 1;
        rollout.waves = rollout.wave + sizes.len().saturating_sub(1) as i64;
        if let [size, _, ..] = sizes[..] {
            let taken: HashSet<_> = rollout.nodes.iter().cloned().collect();
            let next =
                order().into_iter().filter(|node| !taken.contains(node) && !self.fleet.is_silent(node));
            rollout.nodes.extend(next.take(size - taken.len()));
        }
        let message = format!("wave {} of {} is taking the edit", rollout.wave, rollout.waves);
        Some(Rollout {
            phase: Phase::Progressing,
            started: self.fleet.now.as_second(),
            held: None,
            message,
            ..rollout
        })
    }
}

/// The nodes' names in the order of their turns. An early wave is worth most on nodes whose rules change, so those come
/// first, by turns from each set of roles. In each turn, the control plane comes last.
pub fn order(nodes: &[&Node], before: Option<&Compiler<'_>>, after: &Compiler<'_>) -> Vec<String> {
    let identities: Vec<_> = nodes.iter().map(|&node| Identity::from(node)).collect();
    let mut ranked = Vec::new();
    for positions in group_by_roles(&after.policies.roles().collect::<Vec<_>>(), &identities).into_values() {
        let Some(identity) = positions.first().map(|&first| &identities[first]) else { continue };
        let rules = |compiler: &Compiler<'_>| {
            compiler.compile_rules(identity, &identity.local_addresses(), |_| true).ok()
        };
        let is_unchanged = before.is_some_and(|before| rules(before) == rules(after));
        for (turn, node) in positions.into_iter().map(|position| nodes[position]).enumerate() {
            ranked.push((is_unchanged, turn, node.labels.contains_key(CONTROL_PLANE), &node.name));
        }
    }
    ranked.sort();
    ranked.into_iter().map(|(.., name)| name.clone()).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::sync::Arc;

    use rolewall_policy::cluster::NodeFields;
    use rolewall_sources::kubernetes::{NodeMode, NodeState, NodeStatus};
    use serde_json::json;

    use super::*;

    const NODES: [&str; 4] = ["a", "b", "c", "d"];

    /// Four nodes, in waves of one, two and all, with a pause of ten seconds.
    struct Simulation {
        statuses: BTreeMap<String, Arc<NodeStatus>>,
        annotations: serde_json::Value,
        now: i64,
        rollout: Option<Rollout>,
    }

    impl Simulation {
        fn start() -> Self {
            let mut simulation =
                Self { statuses: BTreeMap::new(), annotations: json!({}), now: 1000, rollout: None };
            NODES.into_iter().for_each(|node| simulation.report(node, "old", |_| ()));
            simulation.step(0);
            simulation
        }

        fn report(&mut self, node: &str, digest: &str, change: impl Fn(&mut NodeState)) {
            let policies = [("p".into(), digest.into())].into();
            let mut state = NodeState {
                mode: NodeMode::Enforce,
                policies,
                heartbeat_seconds: 30,
                ..NodeState::default()
            };
            change(&mut state);
            self.statuses.insert(
                node.into(),
                NodeStatus { state, written: Timestamp::from_second(self.now).unwrap() }.into(),
            );
        }

        fn step(&mut self, seconds: i64) -> Option<(Phase, i64, String)> {
            self.now += seconds;
            let nodes =
                NODES.map(|name| Node::from(NodeFields { name: name.into(), ..NodeFields::default() }));
            let fleet = Fleet {
                nodes: nodes.iter().collect(),
                statuses: &self.statuses,
                now: Timestamp::from_second(self.now).unwrap(),
            };
            let policy = serde_json::from_value(
                json!({"metadata": {"name": "p", "generation": 2, "annotations": self.annotations}}),
            )
            .unwrap();
            let spec = serde_json::from_value(json!({"waves": [1, "50%"], "pause": "10s"})).unwrap();
            let edit = Edit { policy: &policy, digest: "new", spec, fleet: &fleet };
            self.rollout = edit.step(self.rollout.take(), &|| NODES.map(String::from).into());
            self.rollout.as_ref().map(|rollout| (rollout.phase, rollout.wave, rollout.nodes.concat()))
        }
    }

    #[test]
    fn each_wave_waits_for_its_nodes_and_then_for_the_pause() {
        let mut simulation = Simulation::start();
        for (wave, new_nodes, listed) in [(1, &["a"][..], "a"), (2, &["b"], "ab"), (3, &["c", "d"], "ab")] {
            let under_way = Some((Phase::Progressing, wave, listed.into()));
            assert_eq!(simulation.step(11), under_way);
            new_nodes.iter().for_each(|node| simulation.report(node, "new", |_| ()));
            assert_eq!([simulation.step(0), simulation.step(9)], [under_way.clone(), under_way]);
            simulation.step(1);
        }
        assert_eq!(simulation.rollout, None);
    }

    #[test]
    fn a_refusal_silence_or_a_cut_halts_until_it_is_approved() {
        type Fault = fn(&mut NodeState);
        let faults: [(&str, Fault, &str); 3] = [
            (
                "old",
                |state| {
                    (state.refusals, state.lacking) = (vec!["no".into()], [("p".into(), "new".into())].into())
                },
                "a refuses: no",
            ),
            ("new", |state| state.heartbeat_seconds = 1, "a has gone silent"),
            ("new", |state| state.cuts.push("80/tcp".into()), "a lost live traffic: 80/tcp"),
        ];
        for (digest, fault, message) in faults {
            let mut simulation = Simulation::start();
            simulation.report("a", digest, fault);
            let halted = Some((Phase::Halted, 1, "a".into()));
            assert_eq!(simulation.step(5), halted);
            assert!(
                simulation.rollout.as_ref().unwrap().message.contains(message),
                "{:?}",
                simulation.rollout
            );
            simulation.report("a", "old", |_| ());
            assert_eq!(simulation.step(20), halted);

            simulation.annotations = json!({annotation::APPROVED: "2/1"});
            simulation.step(0);
            simulation.report("a", digest, fault);
            assert_eq!(simulation.step(5), Some((Phase::Progressing, 2, "ab".into())));
        }
    }

    #[test]
    fn with_no_agent_a_rollout_does_not_begin() {
        let mut simulation = Simulation::start();
        (simulation.statuses, simulation.rollout) = (BTreeMap::new(), None);
        assert!(
            [0, 20, 20]
                .iter()
                .all(|&seconds| simulation.step(seconds) == Some((Phase::Progressing, 0, String::new())))
        );
    }

    #[test]
    fn a_node_that_was_silent_before_gets_no_turn_and_halts_nothing() {
        let mut simulation = Simulation::start();
        simulation.statuses.remove("b");
        simulation.report("a", "new", |_| ());
        simulation.step(0);
        assert_eq!(simulation.step(10), Some((Phase::Progressing, 2, "ac".into())));
        ["c", "d"].into_iter().for_each(|node| simulation.report(node, "new", |_| ()));
        assert_eq!(
            [0, 10, 0, 10].map(|seconds| simulation.step(seconds).is_some()),
            [true, true, true, false]
        );
    }
}
