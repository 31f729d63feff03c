//! Counting and sampling what becomes of a packet.

use crate::frame::Frame;
use crate::layout::{COUNTED_IN, COUNTED_OUT, Hook, Limit, Link, PackedOutcome, Rules};
use crate::limiter::{self, Allowance};
use crate::packet::{Kind, Packet};
use crate::replies::is_overlay;
use crate::sample::Sample;
use crate::tables::Tables;

/// The counters and samples that record each packet's outcome.
pub trait Stats {
    fn count(&self, slot: u32, length: u32);
    /// Whether [`crate::sample::Sampler::pause`] has just been called.
    fn is_paused(&self) -> bool;
    /// Runs [`crate::sample::take`].
    fn sample(&self, packet: &Packet, outcome: PackedOutcome, flags: u8, link: u32);
    /// Runs [`limiter::admits`].
    fn is_within(&self, packet: &Packet, id: u32, allowance: Allowance) -> bool;
}

/// Counts and samples the outcomes of one frame.
pub(crate) struct Recorder<'a, F: ?Sized, S> {
    pub frame: &'a F,
    pub stats: &'a S,
    pub link: &'a Link,
    /// If not, nftables counts a frame that passes.
    pub counts_passing: bool,
    pub had_tag: bool,
    /// The flags of the frame's samples.
    pub flags: u8,
}

impl<F: Frame + ?Sized, S: Stats> Recorder<'_, F, S> {
    /// Returns whether the packet passes. One that passes is counted by the first program that can tag it.
    #[inline(always)]
    pub fn record(&self, packet: &Packet, outcome: PackedOutcome) -> bool {
        let tag = if self.flags & Sample::IS_EGRESS == 0 { COUNTED_IN } else { COUNTED_OUT };
        let is_counted_here = !outcome.passes()
            || self.counts_passing
                && !self.link.has(Link::DROPS_ONLY)
                && self.frame.tag(tag)
                && !(self.had_tag && self.link.has(Link::IS_STACKED));
        if is_counted_here {
            self.stats.count(outcome.slot(), packet.length);
            if outcome.is_sampled() && !(outcome.is_thinned() && self.stats.is_paused()) {
                // Only this copy has its address taken, so the packet itself can stay in registers.
                self.stats.sample(&{ *packet }, outcome, self.flags, self.link.index);
            }
        }
        outcome.passes()
    }

    /// Gives a packet that opens a flow past the limit of its `outcome` that limit's outcome instead.
    #[inline(always)]
    pub fn limit(
        &self,
        packet: &Packet,
        outcome: PackedOutcome,
        tables: &(impl Tables + ?Sized),
    ) -> PackedOutcome {
        let Some(index) = outcome.limit() else { return outcome };
        if !matches!(packet.kind, Kind::Syn | Kind::Query | Kind::Datagram)
            || self.had_tag && self.link.has(Link::IS_STACKED)
            || is_overlay(packet, tables.header())
        {
            return outcome;
        }
        let &Limit { price, period, excess, .. } =
            tables.at(tables.header().limits + index * size_of::<Limit>() as u32);
        let side = if self.flags & Sample::IS_EGRESS == 0 { 0 } else { limiter::IS_EGRESS };
        let id = excess.slot() | side | if F::IS_XDP { limiter::IS_XDP } else { 0 };
        if self.stats.is_within(&{ *packet }, id, Allowance { price, period }) { outcome } else { excess }
    }

    /// Returns whether the first of the hook's stages passes the packet. The second only counts.
    #[inline(always)]
    pub fn record_stages(&self, packet: &Packet, tables: &(impl Tables + ?Sized), hook: &Hook) -> bool {
        let passes = self.record_stage(packet, tables, &hook.first);
        if passes && hook.stages > 1 {
            self.record_stage(packet, tables, &hook.second);
        }
        passes
    }

    #[inline(always)]
    fn record_stage(&self, packet: &Packet, tables: &(impl Tables + ?Sized), rules: &Rules) -> bool {
        self.record(packet, self.limit(packet, tables.outcome(rules, self.link.ports, packet), tables))
    }

    #[inline(always)]
    pub fn record_malformed(self, packet: &Packet, outcome: PackedOutcome) -> bool {
        Self { flags: self.flags | Sample::IS_MALFORMED, ..self }.record(packet, outcome)
    }
}
