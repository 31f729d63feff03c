//! Remembering which rule has let a sender in, so that its later packets are counted without a search.
//!
//! A cache is named after its decision, so each change of policy starts an empty one. A packet that finds no
//! entry is filtered as usual.

use std::collections::{BTreeMap, HashSet};

use rolewall_datapath::packet::TCP;
use rolewall_policy::plan::{Hook, Outcome, OutcomeId, Stage};

use super::builder::Ruleset;
use super::members::MemberSets;
use super::preliminaries::in_mode;
use super::sampling::{counter_name, ending_chain};
use super::tracking::Tracking;
use crate::dataplane::counts::outcome_key;
use crate::dataplane::nftables::expressions::{
    CT_DIRECTION, CT_STATE, DESTINATION_PORT, Element, FAMILIES, Family, IN_LINK_NAME, Name, NftRule,
    ORIGINAL, PRIORITY, PROTOCOL, STATE_ESTABLISHED, Set, SetKind, Value, key, rule,
};

pub const CACHE: &str = "cache";
pub const CACHE_CAPACITY: u32 = 1 << 16;
const SECONDS: u32 = 10;

/// The chain that counts and accepts a packet whose priority is one of [`priorities`].
pub fn allowed_chain(stage: &Stage) -> Name {
    in_mode("allowed", stage.mode).into()
}

/// Gives a priority to each outcome that can be cached. It comes from the outcome's name, so that an edit
/// leaves the chains of other rules as they are. Its low bits, which choose a queue, are zero.
pub fn priorities(stage: &Stage, outcomes: &[Outcome]) -> BTreeMap<OutcomeId, u32> {
    let (mut priorities, mut taken) = (BTreeMap::new(), HashSet::new());
    let is_cached = |id: &OutcomeId| stage.hook == Hook::Ingress && ending_chain(&outcomes[*id]).is_none();
    for id in stage.rules.outcomes().filter(is_cached) {
        priorities.entry(id).or_insert_with(|| {
            let mut hash = outcome_key(&outcomes[id]) as u16;
            while !taken.insert(hash) {
                hash = hash.wrapping_add(1);
            }
            0x7200_0000 | u32::from(hash) << 8
        });
    }
    priorities
}

/// Rules that count a packet which hits the cache, and have no verdict yet.
#[derive(Default)]
pub struct Hits {
    pub of_overlays: Vec<NftRule>,
    pub of_open_tcp: Vec<NftRule>,
}

/// Adds the stage's cache and its [`allowed_chain`].
pub fn cache(
    ruleset: &mut Ruleset,
    tracking: &Tracking<'_>,
    (stage, decision): (&Stage, &Name),
    outcomes: &[Outcome],
    admit: &NftRule,
    members: &MemberSets,
) -> Hits {
    let element = |(id, priority): (OutcomeId, u32)| Element {
        key: key(&[&priority.to_ne_bytes()]),
        value: Value::Counter(counter_name(&outcomes[id])),
    };
    let elements: Vec<_> = priorities(stage, outcomes).into_iter().map(element).collect();
    if elements.is_empty() {
        return Hits::default();
    }
    let counters = ruleset.set("counters", Set { key: vec![PRIORITY], kind: SetKind::Exact, elements });
    // nft: counter name meta priority map @counters_…
    let count = rule().count_by(PRIORITY, &counters);
    let link = stage.rules.depend_on_links().then_some(IN_LINK_NAME);
    let fields = |family: &Family| {
        Vec::from_iter(
            [family.source, family.destination, PROTOCOL, DESTINATION_PORT].into_iter().chain(link),
        )
    };
    let caches = FAMILIES.map(|family| {
        let name = Name::from(format!("{CACHE}{}_{decision}", family.version));
        let kind = SetKind::Cache { capacity: CACHE_CAPACITY, seconds: SECONDS };
        ruleset.lasting_sets.push((name.clone(), Set { key: fields(family), kind, elements: vec![] }));
        (family, name)
    });

    // Only well-formed packets in their flow's first direction pass these tests, and `admit` records none of them.
    // nft: ct state established ct direction original meta l4proto tcp
    let segment = rule().has(CT_STATE, STATE_ESTABLISHED).is(CT_DIRECTION, ORIGINAL).protocol(TCP);
    let remember =
        caches.iter().map(|(family, cache)| rule().family(family).remember_priority(&fields(family), cache));
    // nft: add @cache4_… { KEY : meta priority }
    let remember = ruleset.hashed_chain("remember", remember.collect());
    // What makes any other destination the node's own is not in the key.
    // nft: ip daddr OWN goto remember_…
    let own = stage.rules.local_addresses().map(|own| ruleset.among(|family| family.destination, own));
    let remember = own.unwrap_or_default().into_iter().map(|test| test.goto(&remember)).collect();
    let remember = ruleset.hashed_chain("remember_if_own", remember);
    // nft: TEST jump remember_if_own_…
    let mut allowed: Vec<_> =
        tracking.overlay_requests().chain([segment.clone()]).map(|test| test.jump(&remember)).collect();
    allowed.extend([admit.clone(), count.clone().accept()]);
    ruleset.named_chain(&allowed_chain(stage), allowed);
    // An entry may be from before its source joined a workload.
    // nft: TEST ip saddr != @members_… meta priority set KEY map @cache4_… COUNT
    let hits = |test: NftRule| {
        caches.each_ref().map(|(family, cache)| {
            let is_current = if stage.rules.has_workloads() { members.is_no_member(family) } else { rule() };
            test.clone().family(family).and(&is_current).set_priority_by(&fields(family), cache).and(&count)
        })
    };
    Hits {
        of_overlays: tracking.overlay_requests().flat_map(hits).collect(),
        of_open_tcp: hits(segment).into(),
    }
}
