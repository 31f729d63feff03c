//! Talking to the API server.

mod api;
mod crd;
pub mod edits;
pub mod endpoints;
pub mod events;
mod exec;
pub mod node_slices;
mod node_status;
mod objects;
mod policy_object;
pub mod policy_status;
mod resource;
pub mod watch;

pub use self::api::{Access, Api, ApiAddress, Clock, Kubeconfig, in_words, is_not_found};
pub use self::crd::crd_definitions;
pub use self::events::Refusal;
pub use self::exec::Exec;
pub use self::node_status::{NodeMode, NodeState, NodeStatus, NodeStatusObject};
pub use self::objects::{NamespaceObject, PodObject, ServiceObject};
pub use self::policy_object::{
    Accepted, Admitted, PolicyObject, Trial, Version, Versions, WholePolicy, annotation,
};
pub use self::resource::Resource;
pub use self::watch::Objects;
