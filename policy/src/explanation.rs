//! What becomes of one packet at one node.

use std::net::IpAddr;

use jiff::Timestamp;

use crate::compile::{CompileError, Compiler};
use crate::document::Action;
use crate::membership::Identity;
use crate::near_miss::{NearMiss, Trial};
use crate::nodes::Node;
use crate::plan::Door;
use crate::policy_set::PolicySet;
use crate::series::{Direction, Series};
use crate::service::Service;

/// A packet that is no reply. An unknown address matches only rules that take any.
#[derive(Clone, Copy, Debug)]
pub struct Packet {
    pub direction: Direction,
    pub from: Option<IpAddr>,
    pub to: Option<IpAddr>,
    pub service: Service,
    /// Whether it arrives for one of the node's own sockets.
    pub is_for_the_node: bool,
}

#[derive(Debug)]
pub struct Explanation {
    /// The roles that the node has.
    pub roles: Vec<String>,
    /// What drops the packet, or else what the first stage makes of it.
    pub outcome: Series,
    /// What would drop it if the Audit policies were enforced.
    pub audit: Option<Series>,
    /// The forwardOnly rule that lets it in.
    pub forward_only: Option<Series>,
    pub near_miss: Option<NearMiss>,
}

impl PolicySet {
    pub fn explain(
        &self,
        nodes: &[Node],
        node: &Identity,
        packet: Packet,
        now: Timestamp,
    ) -> Result<Explanation, CompileError> {
        let mut compiler = Compiler::new(self, nodes, now);
        let plan = compiler.compile(node)?;
        let doors: &[Door] = match packet.direction {
            Direction::Egress => &[Door::Egress],
            Direction::Ingress if packet.is_for_the_node => &[Door::Ingress, Door::Sockets],
            Direction::Ingress => &[Door::Ingress],
        };
        let judge =
            |&door| plan.stages_at(door).zip(plan.judge(door, packet.from, packet.to, packet.service));
        let outcomes: Vec<_> = doors.iter().flat_map(judge).collect();
        let dropped = outcomes.iter().find(|(_, series)| series.drops());
        let audited = outcomes.iter().find(|(_, series)| series.is_audited && dropped.is_none());
        let outcome =
            dropped.or(outcomes.first()).map_or(&plan.series[Series::UNCOUNTED], |&(_, series)| series);

        // The rest is told of the rules that stop the packet, or would, or else of the first to see it.
        let stop = dropped.or(audited);
        let mode = stop.or(outcomes.first()).map(|(stage, _)| stage.mode);
        let mut views = self.views.iter().zip(&mut compiler.memberships);
        let trial = views
            .find(|(view, _)| mode.is_none_or(|mode| mode == view.mode))
            .map(|(view, membership)| Trial::new(view, membership, node, packet, now));
        let winner = trial.as_ref().and_then(Trial::winner);
        let opposite = if stop.is_some() { Action::Allow } else { Action::Deny };
        Ok(Explanation {
            roles: plan.roles.iter().filter(|role| role.held).map(|role| role.name.clone()).collect(),
            outcome: outcome.clone(),
            audit: audited.map(|&(_, series)| series.clone()),
            forward_only: winner.filter(|rule| rule.is_forward_only).map(Series::of),
            near_miss: trial.and_then(|trial| trial.nearest(opposite)),
        })
    }
}
