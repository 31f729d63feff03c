//! Pods, Services and Namespaces from the API server. A kind is only read while some policy uses it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::future::pending;
use std::time::Duration;

use anyhow::Result;
use rolewall_policy::cluster::Objects;
use rolewall_policy::diagnostic::{Diagnostics, Place};
use rolewall_policy::resolve::Kinds;
use tokio::sync::{Notify, watch::Sender};

use crate::kubernetes::{self, Api, NamespaceObject, PodObject, Resource, ServiceObject, watch};
use crate::update::{ObjectList, Update};

/// Changes that come closer together than this are sent as one. It leaves time to give a new pod its rights within
/// 200 ms.
const MIN_INTERVAL: Duration = Duration::from_millis(140);
/// How long a new policy waits for the objects that it uses.
const LIST_TIMEOUT: Duration = Duration::from_secs(10);

/// What an agent needs to follow.
#[derive(Clone, Default, PartialEq)]
pub struct Interest {
    /// The Node whose Pods are followed.
    pub node: String,
    pub of_newest_policies: Kinds,
    pub of_policies_in_force: Kinds,
}

/// A kind of object that policies may use.
trait Kind: Resource {
    fn is_among(kinds: Kinds) -> bool;

    /// The field selector for the objects that the agent on `node` needs.
    fn fields(_node: &str) -> String {
        String::new()
    }

    /// Puts the `listed` objects in place of this kind's, and returns why some were skipped.
    fn store(listed: &kubernetes::Objects<Self>, objects: &mut Objects) -> Vec<String>;
}

impl Kind for PodObject {
    fn is_among(kinds: Kinds) -> bool {
        kinds.pods
    }

    fn fields(node: &str) -> String {
        format!("spec.nodeName={node}")
    }

    fn store(listed: &kubernetes::Objects<Self>, objects: &mut Objects) -> Vec<String> {
        objects.pods = listed.values().flatten().flatten().cloned().collect();
        skipped(listed)
    }
}

impl Kind for ServiceObject {
    fn is_among(kinds: Kinds) -> bool {
        kinds.services
    }

    fn store(listed: &kubernetes::Objects<Self>, objects: &mut Objects) -> Vec<String> {
        objects.services = listed.values().flatten().flatten().cloned().collect();
        skipped(listed)
    }
}

impl Kind for NamespaceObject {
    fn is_among(kinds: Kinds) -> bool {
        kinds.namespaces
    }

    fn store(listed: &kubernetes::Objects<Self>, objects: &mut Objects) -> Vec<String> {
        let readable = listed.iter().filter_map(|(name, labels)| Some((name.clone(), labels.clone().ok()?)));
        objects.namespaces = readable.collect::<BTreeMap<_, _>>().into();
        skipped(listed)
    }
}

fn skipped<T>(listed: &BTreeMap<String, Result<T, Box<str>>>) -> Vec<String> {
    listed.values().filter_map(|kept| Some(kept.as_ref().err()?.to_string())).collect()
}

fn as_warnings<'a>(messages: impl Iterator<Item = &'a String>) -> Diagnostics {
    let mut warnings = Diagnostics::default();
    messages.for_each(|message| warnings.push(Place::start_of("cluster").warning(message)));
    warnings
}

/// Reads all the cluster's objects of these `kinds`, for a command.
pub async fn read_once(api: &Api, kinds: Kinds) -> ObjectList {
    async fn read<K: Kind>(api: &Api, kinds: Kinds, objects: &mut Objects) -> Vec<String> {
        match K::is_among(kinds) {
            true => watch::list::<K>(api)
                .await
                .map_or_else(|error| vec![format!("{error:#}")], |(all, _)| K::store(&all, objects)),
            false => Vec::new(),
        }
    }
    let mut objects = Objects::default();
    let mut messages = read::<PodObject>(api, kinds, &mut objects).await;
    messages.extend(read::<ServiceObject>(api, kinds, &mut objects).await);
    messages.extend(read::<NamespaceObject>(api, kinds, &mut objects).await);
    ObjectList { objects, warnings: as_warnings(messages.iter()) }
}

pub struct ObjectFollower {
    interest: Sender<Interest>,
    objects: RefCell<Objects>,
    /// Each kind that has been listed or has failed to be, by its plural.
    answers: Sender<BTreeMap<&'static str, Answer>>,
    changed: Notify,
}

#[derive(Default)]
struct Answer {
    skipped: Vec<String>,
    /// Why the kind is not being followed.
    error: Option<String>,
}

impl ObjectFollower {
    /// A kind keeps its `saved` objects until it has been listed.
    pub fn new(interest: Sender<Interest>, saved: Objects) -> Self {
        Self { interest, objects: saved.into(), answers: Sender::default(), changed: Notify::new() }
    }

    /// Starts to follow what new policies use, and returns the objects once those have been listed. Otherwise
    /// a restart would close each published port for a moment.
    pub async fn prepare_for(&self, kinds: Kinds) -> ObjectList {
        self.interest.send_modify(|interest| interest.of_newest_policies = kinds);
        let needed = [
            (kinds.pods, PodObject::PLURAL),
            (kinds.services, ServiceObject::PLURAL),
            (kinds.namespaces, NamespaceObject::PLURAL),
        ];
        let mut answers = self.answers.subscribe();
        let answered = answers.wait_for(|answers| {
            needed.iter().all(|(is_needed, kind)| !is_needed || answers.contains_key(kind))
        });
        drop(tokio::time::timeout(LIST_TIMEOUT, answered).await);
        self.list()
    }

    fn list(&self) -> ObjectList {
        let answers = self.answers.borrow();
        let messages = answers.values().flat_map(|answer| answer.error.iter().chain(&answer.skipped));
        ObjectList { objects: self.objects.borrow().clone(), warnings: as_warnings(messages) }
    }

    /// Never ends. `on_contact` is told whether a kind is being watched, or with `None` that it is not needed.
    pub async fn run(&self, api: &Api, on_contact: &impl Fn(&str, Option<bool>), send: &impl Fn(Update)) {
        let send_changes = async {
            loop {
                self.changed.notified().await;
                send(Update { objects: Some(Ok(self.list())), ..Update::default() });
                tokio::time::sleep(MIN_INTERVAL).await;
            }
        };
        tokio::join!(
            self.follow_while_needed::<PodObject>(api, on_contact),
            self.follow_while_needed::<ServiceObject>(api, on_contact),
            self.follow_while_needed::<NamespaceObject>(api, on_contact),
            send_changes
        );
    }

    async fn follow_while_needed<K: Kind>(&self, api: &Api, on_contact: &impl Fn(&str, Option<bool>)) {
        let selector = |interest: &Interest| {
            K::is_among(interest.of_newest_policies.union(interest.of_policies_in_force))
                .then(|| K::fields(&interest.node))
        };
        let mut interest = self.interest.subscribe();
        loop {
            let fields = selector(&interest.borrow());
            let follow = async {
                let Some(fields) = &fields else { return pending().await };
                self.follow::<K>(api, fields, |is_up| on_contact(K::PLURAL, Some(is_up))).await;
            };
            tokio::select! {
                () = follow => {}
                _ = interest.wait_for(|interest| selector(interest) != fields) => {}
            }
            if fields.is_some() && selector(&interest.borrow()).is_none() {
                K::store(&BTreeMap::new(), &mut self.objects.borrow_mut());
                self.answers.send_modify(|answers| drop(answers.remove(K::PLURAL)));
                self.changed.notify_one();
                on_contact(K::PLURAL, None);
            }
        }
    }

    async fn follow<K: Kind>(&self, api: &Api, fields: &str, on_contact: impl Fn(bool)) {
        let note = |change: &mut dyn FnMut(&mut Answer)| {
            self.answers.send_modify(|answers| change(answers.entry(K::PLURAL).or_default()));
            self.changed.notify_one();
        };
        let on_change = |listed: &kubernetes::Objects<K>| {
            note(&mut |answer| answer.skipped = K::store(listed, &mut self.objects.borrow_mut()));
        };
        let on_contact = |is_up: bool| {
            if is_up && self.answers.borrow().get(K::PLURAL).is_some_and(|answer| answer.error.is_some()) {
                note(&mut |answer| answer.error = None);
            }
            on_contact(is_up);
        };
        let on_error = |error: &anyhow::Error| {
            // Unlike in an outage, pods go on coming and going, and others would inherit their addresses.
            if K::PLURAL == PodObject::PLURAL && error.is::<watch::Forbidden>() {
                self.objects.replace_with(|objects| objects.without_pod_addresses());
            }
            note(&mut |answer| answer.error = Some(format!("rules match no new {}: {error:#}", K::PLURAL)));
        };
        let handlers = watch::Handlers {
            on_contact: &on_contact,
            on_error: &on_error,
            ..watch::Handlers::new(&on_change)
        };
        watch::Watcher::<K>::of(fields).follow(api, &handlers).await;
    }
}
