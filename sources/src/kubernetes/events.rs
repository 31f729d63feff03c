//! Sending Events, such as that this node has refused a policy, or misses one.

use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use kube::core::Request;
use kube::core::params::{ListParams, PostParams};
use rolewall_policy::api::{API_VERSION, KIND};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::watch;

use super::api::Api;
use super::policy_object::PolicyObject;
use super::resource::Resource;

const MAX_MESSAGE: usize = 1000;
/// The attempts are few, since the refusal may soon no longer hold.
const ATTEMPTS: usize = 3;
const RETRY: Duration = Duration::from_secs(3);

/// Why a node keeps its last good policy.
#[derive(Clone, Default)]
pub struct Refusal {
    pub message: String,
    /// The name of the policy at fault, if that is known.
    pub policy: Option<String>,
    pub is_policy_missing: bool,
}

#[derive(Deserialize)]
struct List {
    items: Vec<PolicyObject>,
}

/// Sends an Event for each refusal, until the sender of `refusals` is dropped.
pub async fn announce(api: &Api, node: &str, mut refusals: watch::Receiver<Refusal>) {
    while refusals.changed().await.is_ok() {
        let refusal = refusals.borrow_and_update().clone();
        for _ in 0..ATTEMPTS {
            let Err(error) = send(api, node, &refusal).await else { break };
            tracing::warn!("cannot send an Event: {error:#}");
            tokio::time::sleep(RETRY).await;
            if refusals.has_changed().unwrap_or(true) {
                break;
            }
        }
    }
}

/// A reference to the policy that has `name`, or else to the first.
async fn policy_reference(api: &Api, name: Option<&str>) -> Result<Option<Value>> {
    let List { items } = api.request(PolicyObject::requests().list(&ListParams::default())?).await?;
    let is_named = |policy: &&PolicyObject| Some(policy.metadata.name.as_str()) == name;
    Ok(items.iter().find(is_named).or(items.first()).map(|PolicyObject { metadata, .. }| {
        json!({"apiVersion": API_VERSION, "kind": KIND, "name": metadata.name, "uid": metadata.uid})
    }))
}

async fn send(api: &Api, node: &str, refusal: &Refusal) -> Result<()> {
    let (reason, object) = match refusal.is_policy_missing {
        // `kubectl describe node` finds Events that have the Node's name as the uid, as the kubelet's do.
        true => {
            ("PolicyMissing", Some(json!({"apiVersion": "v1", "kind": "Node", "name": node, "uid": node})))
        }
        false => ("PolicyRefused", policy_reference(api, refusal.policy.as_deref()).await?),
    };
    let Some(object) = object else { return Ok(()) };

    let message = format!("Node {node} keeps the last good policy: {}", refusal.message);
    warn(api, &object, reason, &message, Some(node)).await
}

/// Sends a warning about the object that `reference` names. `host` is the node that it is from.
pub async fn warn(
    api: &Api,
    reference: &Value,
    reason: &str,
    message: &str,
    host: Option<&str>,
) -> Result<()> {
    let now = Timestamp::now().strftime("%FT%TZ").to_string();
    let event = json!({
        "metadata": {"generateName": "rolewall-"},
        "involvedObject": reference,
        "type": "Warning",
        "reason": reason,
        "message": message[..message.floor_char_boundary(MAX_MESSAGE)],
        "source": {"component": "rolewall", "host": host},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    });
    // Events about an object that has no namespace go in the namespace `default`.
    let namespace = reference["namespace"].as_str().unwrap_or("default");
    let events = Request::new(format!("/api/v1/namespaces/{namespace}/events"));
    api.request::<Value>(events.create(&PostParams::default(), event.to_string().into())?).await?;
    Ok(())
}
