//! A `RolePolicy` as the API server holds it, and the versions of its spec that a node may take.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use rolewall_policy::api::{API_VERSION, KIND, LAST_APPLIED, find_bare_key};
use rolewall_policy::diagnostic::Source;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64;

use super::policy_status::{Phase, Status};
use super::resource::{OWN_API, Resource};

const SOURCE_PREFIX: &str = "rolepolicy/";

/// The annotations by which the commands steer a policy. Whoever may edit the policy may set them.
pub mod annotation {
    /// Holds a [`super::Trial`].
    pub const TRIAL: &str = "rolewall.dev/try";
    /// Holds the digest of a spec that `try` has confirmed. Every node has had it, so it needs no rollout.
    pub const CONFIRMED: &str = "rolewall.dev/confirmed";
    /// Holds `GENERATION/WAVE`: the rollout goes on, whatever the nodes up to that wave say.
    pub const APPROVED: &str = "rolewall.dev/approved";
    /// Holds the generation whose rollout is called off.
    pub const ABORTED: &str = "rolewall.dev/aborted";

    pub const ALL: [&str; 4] = [TRIAL, CONFIRMED, APPROVED, ABORTED];
}

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub name: String,
    pub uid: String,
    pub resource_version: String,
    pub generation: i64,
    labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
}

/// A `RolePolicy` whose spec and status may be any JSON, so that one bad object cannot fail the whole list.
#[derive(Clone, PartialEq, Deserialize)]
pub struct PolicyObject {
    pub metadata: Metadata,
    #[serde(default)]
    pub spec: Value,
    #[serde(default)]
    status: Value,
}

/// One version of one policy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Version {
    /// The policy as text, so that it is parsed just as a file is.
    pub source: Arc<Source>,
    /// A digest of the name and the spec. An edit of labels or annotations makes no new revision.
    pub digest: u64,
}

impl Version {
    /// Reads a [`Version::source`] back, and returns it with its policy's name. A file's text gives `None`.
    pub fn of_source(source: &Source) -> Option<(String, Self)> {
        let name = PolicyObject::name_in(&source.name)?;
        let spec = serde_json::from_str::<Value>(&source.text).ok()?.get("spec")?.to_string();
        Some((name.into(), Self { source: source.clone().into(), digest: digest(name, &spec) }))
    }

    pub fn digest_text(&self) -> String {
        format!("{:016x}", self.digest)
    }
}

fn digest(name: &str, spec: &str) -> u64 {
    xxh3_64(format!("{name}\0{spec}").as_bytes())
}

/// A spec that nodes take for a while in place of the object's own. Nothing has to happen for them to go back.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Trial {
    pub from: Timestamp,
    pub until: Timestamp,
    /// The generation that the trial is laid over. An edit of the policy ends the trial.
    pub generation: i64,
    pub spec: Value,
}

impl Trial {
    /// A node whose clock is behind keeps a trial longer, but by no more than this.
    const MAX_CLOCK_SKEW: SignedDuration = SignedDuration::from_secs(10);
}

/// The last version that the controller found valid, and that needs no more of a rollout.
#[derive(Clone, PartialEq)]
pub enum Accepted {
    None,
    /// There is one, but the status has no room for a copy.
    TooLong,
    Version(Version),
}

impl Accepted {
    pub fn version(&self) -> Option<&Version> {
        match self {
            Self::Version(version) => Some(version),
            Self::None | Self::TooLong => None,
        }
    }
}

/// Which nodes may have the newest version, while it is being rolled out.
#[derive(Clone, PartialEq)]
pub enum Admitted {
    Nodes(Vec<String>),
    All,
    /// None may, because the rollout has halted or has been aborted.
    Stopped,
}

/// All the versions of one policy that a node chooses from.
#[derive(Clone, PartialEq)]
pub struct Versions {
    pub newest: Version,
    pub accepted: Accepted,
    /// Whether the controller has seen the newest version.
    pub is_reviewed: bool,
    /// A version on trial, and the time in which it counts.
    pub trial: Option<(Version, std::ops::Range<Timestamp>)>,
    /// This is `None` if the newest version is for every node at once.
    pub rollout: Option<Admitted>,
}

impl Versions {
    /// The newest version that needs no more of a rollout.
    pub fn settled(&self) -> &Version {
        self.accepted.version().filter(|_| self.rollout.is_some()).unwrap_or(&self.newest)
    }
}

impl PolicyObject {
    /// What messages call a policy in place of a file's name.
    pub fn source_name(name: &str) -> String {
        format!("{SOURCE_PREFIX}{name}")
    }

    /// The policy's name in what [`Self::source_name`] has made.
    pub fn name_in(source_name: &str) -> Option<&str> {
        source_name.strip_prefix(SOURCE_PREFIX)
    }

    pub fn status(&self) -> Status {
        Status::deserialize(&self.status).unwrap_or_default()
    }

    pub fn has_annotation(&self, key: &str, value: &str) -> bool {
        self.metadata.annotations.get(key).is_some_and(|own| own == value)
    }

    pub fn is_aborted(&self) -> bool {
        self.has_annotation(annotation::ABORTED, &self.metadata.generation.to_string())
    }

    pub fn trial(&self) -> Option<Trial> {
        let trial: Trial = serde_json::from_str(self.metadata.annotations.get(annotation::TRIAL)?).ok()?;
        (trial.generation == self.metadata.generation).then_some(trial)
    }

    pub fn newest(&self) -> Version {
        let mut metadata = self.source_metadata();
        let last_applied = self.metadata.annotations.get(LAST_APPLIED);
        if find_bare_key(&self.spec, last_applied.map(String::as_str)).is_some() {
            // With these fields, the parser refuses the policy just as it would the output of `kubectl get`.
            metadata["uid"] = json!(self.metadata.uid);
            metadata["annotations"][LAST_APPLIED] = json!(last_applied);
        }
        self.version(&metadata, &self.spec.to_string())
    }

    pub fn versions(&self) -> Versions {
        let (status, metadata, newest) = (self.status(), self.source_metadata(), self.newest());
        let accepted = match status.last_accepted.as_deref() {
            None => Accepted::None,
            Some("") => Accepted::TooLong,
            Some(spec) => Accepted::Version(self.version(&metadata, spec)),
        };
        // A new policy has nothing to go back to, so it is for every node at once.
        let is_edit = accepted.version().is_some_and(|accepted| accepted.digest != newest.digest);
        let goes_in_waves = is_edit
            && !self.spec["rollout"].is_null()
            && !self.has_annotation(annotation::CONFIRMED, &newest.digest_text());
        let admitted = || match status
            .rollout
            .clone()
            .filter(|rollout| rollout.generation == self.metadata.generation)
        {
            _ if self.is_aborted() => Admitted::Stopped,
            None => Admitted::Nodes(Vec::new()),
            Some(rollout) if rollout.phase == Phase::Halted => Admitted::Stopped,
            Some(rollout) if rollout.wave >= rollout.waves => Admitted::All,
            Some(rollout) => Admitted::Nodes(rollout.nodes),
        };
        let trial = self.trial().map(|Trial { from, until, spec, .. }| {
            let from = from.checked_sub(Trial::MAX_CLOCK_SKEW).unwrap_or(from);
            (self.version(&metadata, &spec.to_string()), from..until)
        });
        Versions {
            rollout: goes_in_waves.then(admitted),
            is_reviewed: status.observed_generation == self.metadata.generation,
            newest,
            accepted,
            trial,
        }
    }

    /// Labels and annotations are kept for `suggest` to write out again, or applying its output
    /// would remove them.
    fn source_metadata(&self) -> Value {
        let Metadata { name, labels, annotations, .. } = &self.metadata;
        let is_the_authors = |key: &str| key != LAST_APPLIED && !annotation::ALL.contains(&key);
        let annotations: BTreeMap<_, _> = annotations.iter().filter(|(key, _)| is_the_authors(key)).collect();
        json!({"name": name, "labels": labels, "annotations": annotations})
    }

    fn version(&self, metadata: &Value, spec: &str) -> Version {
        let (name, metadata) = (&self.metadata.name, escape_for_yaml(&metadata.to_string()));
        let text = format!(
            r#"{{"apiVersion":"{API_VERSION}","kind":"{KIND}","metadata":{metadata},"spec":{spec}}}"#
        );
        Version { source: Source { name: Self::source_name(name), text }.into(), digest: digest(name, spec) }
    }
}

/// YAML forbids some characters that JSON does not, and an annotation must not fail the policy.
fn escape_for_yaml(json: &str) -> String {
    let escape = |c: char| match c {
        '\x7f'..='\u{ffff}' => format!("\\u{:04x}", u32::from(c)),
        _ => c.into(),
    };
    json.chars().map(escape).collect()
}

impl Resource for PolicyObject {
    const API: &str = OWN_API;
    const PLURAL: &str = "rolepolicies";
    type Kept = Versions;

    fn name_and_version(&self) -> (&str, &str) {
        (&self.metadata.name, &self.metadata.resource_version)
    }

    fn keep(self) -> Versions {
        self.versions()
    }
}

/// A policy that is kept whole, with its status.
#[derive(Clone, Deserialize)]
pub struct WholePolicy(PolicyObject);

impl Resource for WholePolicy {
    const API: &str = OWN_API;
    const PLURAL: &str = PolicyObject::PLURAL;
    type Kept = Arc<PolicyObject>;

    fn name_and_version(&self) -> (&str, &str) {
        self.0.name_and_version()
    }

    fn keep(self) -> Self::Kept {
        self.0.into()
    }
}
