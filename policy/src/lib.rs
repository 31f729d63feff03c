//! From what an operator wrote to what one node enforces, with no I/O.
//!
//! Text becomes a [`PolicySet`] and a list of [`Node`]s. With the node's [`Identity`] they compile
//! to a [`Plan`], in which priorities, ties, membership and the charging of drops are settled.

mod address;
mod bare_keys;
mod claims;
mod compile;
mod diagnostic;
mod document;
mod explanation;
mod exposure;
mod extent;
mod holdings;
mod lifelines;
mod limits;
mod lint;
mod membership;
mod names;
mod near_miss;
mod node_labels;
mod nodes;
mod partition;
mod plan;
mod policy_set;
mod profiles;
mod reach;
mod roster;
mod rule;
mod schema;
mod selector;
mod series;
mod service;
mod sighting;
mod skim;
mod span;
mod stage;
mod suggest;
mod whois;
mod writer;
mod yaml;

pub use address::{ALL_IPV4, ALL_IPV6, looks_like_address};
pub use bare_keys::find_bare_key;
pub use compile::{CompileError, compile};
pub use diagnostic::{Diagnostic, Diagnostics, Severity, Source, suggestion};
pub use document::Mode;
pub use explanation::{Explanation, Note, Packet};
pub use lifelines::{Cut, Facts, Findings, Lifeline, guard};
pub use limits::{MAX_NODE_LIST_BYTES, MAX_NODES, MAX_POLICY_BYTES, MAX_RULES_PER_NODE};
pub use membership::{Census, Identity};
pub use near_miss::{Miss, NearMiss};
pub use node_labels::NodeLabels;
pub use nodes::{CONTROL_PLANE, Node, NodeFields, parse_nodes};
pub use partition::Partition;
pub use plan::{Addresses, Clause, ClauseSet, Delivery, Door, Plan, Role, Rules, Stage};
pub use policy_set::PolicySet;
pub use profiles::{ADDONS, BuiltIn, Definition, PROFILES, Recipe};
pub use reach::{Change, Description, Only, Reach, Way, diff, matrix};
pub use schema::{editor_schema, spec_schema, structural_schema};
pub use series::{Direction, Reason, Series, SeriesId};
pub use service::{Service, protocol};
pub use sighting::{Part, Sighting};
pub use span::{Key, Span, Spans};
pub use suggest::{Evidence, Observation, Proposal, Tally, observe};
pub use whois::Whois;
pub use writer::LAST_APPLIED;
