//! Turning a desired state into chains and sets. Nothing here does I/O.
//!
//! A packet crosses those of these base chains that lie on its path, in this order:
//!
//! | chain         | hook and priority | job                                                          |
//! |---------------|-------------------|--------------------------------------------------------------|
//! | `prerouting`  | prerouting, -175  | filters what arrives by an uplink, before destination NAT    |
//! | `bridged_nat` | prerouting, -95   | filters a bridged guest's frames that NAT has redirected     |
//! | `forward`     | forward, -175     | drops neighbour discovery that would be routed on            |
//! | `input`       | input, 105        | filters what reaches the node by other links, bar loopback   |
//! | `sockets`     | input, 110        | keeps what a `forwardOnly` rule let in from the sockets      |
//! | `translated`  | input, 115        | keeps published ports from leading to protected ones         |
//! | `to_nodes`    | postrouting, 80   | applies the other nodes' rules to what is sent to them       |
//! | `egress`      | postrouting, 90   | filters what leaves by an uplink, before source NAT          |
//! | `postrouting` | postrouting, 300  | records the flows that conntrack cannot be trusted with      |
//!
//! A chain that filters exists only if the plan has a stage for it. An Audit stage has its own, with the
//! suffix `_audit`, one priority later. From `prerouting`, a packet goes through:
//!
//! 1. `admitted_by_ebpf`, if eBPF has counted and tagged it, which is the end (`beside_ebpf.rs`).
//! 2. `only_uplinks_else_…`, which leaves the packets of other links (`links.rs`) to `not_uplink` (`pods.rs`).
//! 3. The cache, which counts and accepts most packets of open flows (`cache.rs`).
//! 4. `preliminaries_in`, which drops malformed packets and accepts replies and link control
//!    (`preliminaries.rs`, with `replies.rs` for ingress and `answers.rs` for egress).
//! 5. `ingress_…`, `from_…` and `to_…`, which find the policy's winning rule (`decision.rs`, `dispatch.rs`
//!    and `linear.rs`). `transit_…` takes what is not for the node itself. `members_…` leads a workload's pod to the
//!    rules for its class (`members.rs`).
//!    `limit_…` applies its limit (`limits.rs`). A packet that passes visits `admit` before it is counted.
//! 6. `allowed`, which fills the cache (`cache.rs`). Or `dropped`, `audited` or `allowed_logged`, which sample
//!    the packet (`sampling.rs`).
//!
//! The other chains that filter end in the same way, from step 4 on.
//!
//! At each commit, older kernels validate a chain once for each path that leads to it. So few rules lead to a large chain:
//! they turn other packets away first, and the rest go on by one rule.
//!
//! An `nft:` comment gives a rule's meaning in `nft`'s language, though `nft list` may spell it otherwise.
//! CAPITALS and `…` stand for parts that vary, and `a|b` for alternatives. A rule that is made for both
//! families is shown once. `FLOW` is the key of a flow set, whose name really ends in 4 or 6. `PORT` is the
//! protocol and the local port. Timeouts are left out.

mod answers;
mod base_chains;
mod beside_ebpf;
mod builder;
mod cache;
mod decision;
mod dispatch;
mod flow_sets;
mod limits;
mod linear;
mod links;
mod members;
mod pods;
mod ports;
mod preliminaries;
mod replies;
mod sampling;
#[cfg(test)]
mod tests;
mod tracking;

pub use self::base_chains::{BaseChains, PREROUTING};
pub use self::builder::{Ruleset, Salt};
pub use self::cache::{CACHE, CACHE_CAPACITY};
pub use self::decision::lower;
pub use self::flow_sets::{ADMITTED, OPENED, OVERFLOW_COUNTER, RESERVED, SETTLED};
pub use self::limits::{LIMITED, LIMITED_CAPACITY};
pub use self::members::{Keys, MemberSets};
pub use self::preliminaries::in_mode;
pub use self::sampling::{GROUP, SPOOFED_PREFIXES, counter_name, loss_counter};
pub use self::tracking::Tracking;
