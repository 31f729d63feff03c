//! The `RolePolicy` document: its types and its schema, and how it is read and written.

mod bare_keys;
mod document;
mod foreign;
mod labels;
mod objects;
mod patterns;
mod reader;
mod rollout;
mod schema;
mod selector;
mod size;
mod style;
mod writer;
pub mod yaml;

pub use self::bare_keys::find_bare_key;
pub use self::document::{
    API_VERSION, Action, ConfinementSpec, KIND, LAST_APPLIED, Lifeline, Mode, Policy, RoleSpec, RuleSpec,
    Spec,
};
pub use self::foreign::{Product, find_foreign_kind};
pub use self::labels::NodeLabels;
pub use self::objects::{ServiceType, ServicesSpec, WorkloadSpec};
pub use self::reader::{parse_documents, parse_file};
pub use self::rollout::RolloutSpec;
pub use self::schema::{editor_schema, spec_schema, structural_schema};
pub use self::selector::Selector;
pub use self::size::ExpandedSize;
pub use self::writer::{to_json, to_yaml};
pub use self::yaml::{Labels, Optional, Text, empty_if_null, made};
