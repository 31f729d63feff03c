//! Telling uplinks from other links, and the node's frames from its guests'.

use super::builder::Section;
use crate::dataplane::nftables::expressions::{
    DESTINATION_MAC, DESTINATION_TYPE, IN_LINK, IN_LINK_KIND, IN_LINK_NAME, LOCAL, LOOPBACK, NO_LINK, Name,
    OUT_LINK, OUT_LINK_KIND, OUT_LINK_NAME, Rule, SOURCE_TYPE, Verdict, padded, rule,
};
use crate::model::{UPLINK_KINDS, Uplinks};

#[derive(Clone, Copy, PartialEq)]
pub enum Hook {
    Prerouting,
    Input,
    Postrouting,
}

pub struct Links<'a>(pub &'a Uplinks);

impl Links<'_> {
    /// Rules that accept the packets that are not judged at `hook`. Prerouting and input ask the same
    /// questions, so each packet is judged at one of them.
    pub fn sort(&self, section: &mut Section, hook: Hook) -> Vec<Rule> {
        let sort = rule().jump(&self.sorting_chain(section, hook));
        let link = if hook == Hook::Postrouting { OUT_LINK } else { IN_LINK };
        // Most packets use the first uplink, and one test settles them.
        let first = self.0.judged.iter().find(|link| link.is_up && !link.is("bridge"));
        match (first.map(|link| link.index.to_ne_bytes()), hook) {
            (None, _) => vec![sort],
            (Some(first), Hook::Input) => vec![rule().is(link, first).accept(), sort],
            (Some(first), _) => vec![rule().is_not(link, first).and(&sort)],
        }
    }

    /// It returns for the packets that are judged at `hook`, and accepts the others.
    fn sorting_chain(&self, section: &mut Section, hook: Hook) -> Name {
        let (name, mut uplink, other) = match hook {
            Hook::Prerouting => ("only_uplinks", Verdict::Return, Verdict::Accept),
            Hook::Input => ("only_other_links", Verdict::Accept, Verdict::Return),
            Hook::Postrouting => ("only_uplinks_out", Verdict::Return, Verdict::Accept),
        };
        let (link, link_name, link_kind) = match hook {
            Hook::Postrouting => (OUT_LINK, OUT_LINK_NAME, OUT_LINK_KIND),
            _ => (IN_LINK, IN_LINK_NAME, IN_LINK_KIND),
        };
        if let Some(macs) = self.bridge_macs(section) {
            let on_bridge = rule().is(link_kind, padded("bridge"));
            let foreign = on_bridge.clone().ethernet().is_not_in(&[DESTINATION_MAC], &macs);
            let guest = match hook {
                // The bridge's address may have changed since we looked. After NAT this would prove nothing.
                Hook::Prerouting => foreign.is_not(DESTINATION_TYPE, LOCAL),
                Hook::Input => foreign,
                // br_netfilter names no link that it came by, as for the node's own, and unlike a routed pod's.
                Hook::Postrouting => on_bridge.is(IN_LINK, NO_LINK.to_ne_bytes()).is_not(SOURCE_TYPE, LOCAL),
            };
            let chain = vec![guest.then(other.clone()), rule().then(uplink)];
            uplink = Verdict::Goto(section.chain(&format!("{name}_unless_guest"), chain));
        }

        let Uplinks { lookalikes, name_prefixes, by_default, .. } = self.0;
        let indices: Vec<_> =
            self.0.judged.iter().map(|link| vec![link.index.to_ne_bytes().into()]).collect();
        let lookalikes: Vec<_> = lookalikes.iter().map(|index| vec![index.to_ne_bytes().into()]).collect();
        let mut chain = vec![rule().is(link, LOOPBACK.to_ne_bytes()).accept()];
        chain.extend(section.one_of("uplinks", &[link], &indices).map(|rule| rule.then(uplink.clone())));
        chain
            .extend(section.one_of("not_uplinks", &[link], &lookalikes).map(|rule| rule.then(other.clone())));

        // The rest is for links that appear while the agent is not looking.
        let names: Vec<_> = self.0.names.iter().map(|name| vec![padded(name)]).collect();
        let mut likely: Vec<_> = section.one_of("uplink_names", &[link_name], &names).into_iter().collect();
        likely.extend(name_prefixes.iter().map(|prefix| match prefix.as_str() {
            "" => rule(),
            prefix => rule().is(link_name, prefix),
        }));
        if *by_default {
            likely.extend(section.one_of(
                "uplink_kinds",
                &[link_kind],
                &UPLINK_KINDS.map(|k| vec![padded(k)]),
            ));
        }
        chain.extend(likely.into_iter().map(|rule| rule.then(uplink.clone())));
        if *by_default {
            chain.push(rule().is_not(link_kind, padded("none")).then(other));
            chain.push(rule().then(uplink));
        } else {
            chain.push(rule().then(other));
        }
        section.chain(name, chain)
    }

    fn bridge_macs(&self, section: &mut Section) -> Option<Name> {
        let macs: Vec<_> = self.0.bridge_macs.iter().map(|mac| vec![mac.to_vec()]).collect();
        (!macs.is_empty()).then(|| section.exact_set("bridge_macs", &[DESTINATION_MAC], &macs))
    }

    pub fn foreign_bridged_frame(&self, section: &mut Section) -> Option<Rule> {
        let bridges = self.0.judged.iter().filter(|link| link.is("bridge"));
        let bridges: Vec<_> = bridges.map(|link| vec![link.index.to_ne_bytes().into()]).collect();
        let on_bridge = section.one_of("bridges", &[IN_LINK], &bridges)?;
        Some(on_bridge.ethernet().is_not_in(&[DESTINATION_MAC], &self.bridge_macs(section)?))
    }
}
