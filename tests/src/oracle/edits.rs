//! Small random worlds, and random changes to their policies.

use fastrand::Rng;

use super::random::LIMITS;
use super::text::strings;
use super::{Ports, Rule, World};
use crate::packets::TCP;

impl World {
    /// Small enough to try every kind of packet.
    pub fn small(rng: &mut Rng) -> Self {
        let mut world = Self::random(rng, &[], 5);
        world.nodes.reverse();
        world.nodes.truncate(3);
        world.networks.iter_mut().for_each(|(_, cidrs)| cidrs.truncate(2));
        // Most random rules match nothing, or nothing that another does.
        for rule in &mut world.rules {
            if rng.u8(..3) == 0 {
                rule.ports.push(Ports::Range(TCP, 1, 2379));
            }
            if rng.u8(..3) == 0 {
                rule.from.push(rng.choice(["any", "nodes", "role-0"]).unwrap().into());
            }
        }
        world
    }

    /// Says the same in another way.
    pub fn reword(&mut self, rng: &mut Rng) {
        let at = rng.usize(..self.rules.len());
        let mut twin = Rule { name: format!("twin-{}", rng.u64(..)), ..self.rules[at].clone() };
        match rng.u8(..8) {
            // The order decides between two limits.
            0 if self.rules.iter().any(|rule| rule.limit.is_some()) => {}
            0 => rng.shuffle(&mut self.rules),
            1 => {
                twin.ports = self.rules[at].ports.split_off(twin.ports.len() / 2);
                self.rules.insert(at, twin);
            }
            2 => {
                twin.from = self.rules[at].from.split_off(twin.from.len() / 2);
                self.rules.insert(at, twin);
            }
            3 => self.rules.push(Rule { denies: !twin.denies, has_expired: Some(true), ..twin }),
            4 => {
                self.rules[at].priority = Some(twin.priority.unwrap_or(1000));
                let priority = self.rules[at].priority.map(|priority| priority.saturating_add(1));
                self.rules.push(Rule { priority, logs: true, ..twin });
            }
            5 => {
                let Some((name, cidrs)) = self.networks.first().cloned() else { return };
                self.replace_peer(&name, &strings(&cidrs));
            }
            6 => {
                let Some(globs) = &mut self.rules[at].interfaces else { return };
                twin.interfaces = Some(globs.split_off(globs.len() / 2));
                self.rules.insert(at, twin);
            }
            _ => self.rename_first_role(),
        }
    }

    /// May well change what passes.
    pub fn change(&mut self, rng: &mut Rng) {
        let (at, role, other) =
            (rng.usize(..self.rules.len()), rng.usize(..self.roles.len()), Self::small(rng));
        let fresh = Rule { name: format!("new-{}", rng.u64(..)), ..self.random_rule(rng, 0, 0) };
        match rng.u8(..13) {
            0 => self.rules[at].has_expired = Some(true),
            1 => self.rules[at].denies ^= true,
            2 => self.rules[at].priority = fresh.priority,
            3 => self.rules[at].roles = fresh.roles,
            4 => self.rules[at].to = Some(fresh.from),
            5 => self.rules[at].ports.extend(fresh.ports),
            6 => self.roles[role].selector = other.roles[0].selector,
            7 => self.roles[role].cidrs = other.roles[0].cidrs.clone(),
            8 if !self.has_third_policy() => self.is_audit_only ^= true,
            9 => self.rules[at].except = fresh.from,
            10 => self.rules[at].interfaces = fresh.interfaces.or(Some(vec!["eth*"])),
            11 => {
                self.rules[at].limit = rng.choice(LIMITS).filter(|&limit| self.rules[at].limit != Some(limit))
            }
            _ => self.rules.push(fresh),
        }
    }

    /// To a node that has a role only by `--role`, its name matters.
    fn rename_first_role(&mut self) {
        let (old, new) = (self.roles[0].name.clone(), format!("{}x", self.roles[0].name));
        let mut definitions: Vec<_> = self.roles.iter_mut().take(1).chain(&mut self.redefined).collect();
        if definitions.iter().all(|role| role.selector.is_some() || !role.cidrs.is_empty()) {
            definitions.iter_mut().for_each(|role| role.name = new.clone());
            let named = self.rules.iter_mut().flat_map(|rule| rule.roles.iter_mut().flatten());
            named.filter(|name| **name == old).for_each(|name| *name = new.clone());
            self.replace_peer(&old, &[new]);
        }
    }

    fn replace_peer(&mut self, old: &str, new: &[String]) {
        for peers in self
            .rules
            .iter_mut()
            .flat_map(|rule| rule.to.iter_mut().chain([&mut rule.from, &mut rule.except]))
        {
            if peers.iter().any(|peer| peer == old) {
                peers.retain(|peer| peer != old);
                peers.extend_from_slice(new);
            }
        }
    }
}
