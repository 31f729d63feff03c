//! Warning the owners of Services and pods whose published ports no rule opens. They would only see timeouts.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use rolewall_analysis::exposure::{Exposure, Offer};
use rolewall_policy::api::Mode;
use rolewall_policy::cluster::{
    ApiObject, Identity, Membership, ObjectMeta, Objects, Pod, Service, group_by_roles,
};
use rolewall_policy::diagnostic::some_of;
use rolewall_sources::kubernetes::{Api, NamespaceObject, PodObject, Resource, ServiceObject, events, watch};
use serde::Deserialize;
use serde_json::{Value, json};

use super::review::Review;
use super::watched::Watched;

const INTERVAL: Duration = Duration::from_secs(2);
/// A first policy can close the ports of very many objects at once.
const MAX_EVENTS_A_ROUND: usize = 20;

/// A Service or a pod that is kept with its uid, by which `kubectl describe` finds its Events.
macro_rules! with_uid {
    ($name:ident, $plain:ty, $kept:ty, $keep:expr) => {
        #[derive(Clone, Deserialize)]
        struct $name(ApiObject);

        impl Resource for $name {
            const API: &str = <$plain>::API;
            const PLURAL: &str = <$plain>::PLURAL;
            const PAGE: u32 = <$plain>::PAGE;
            type Kept = Option<(Arc<str>, Arc<$kept>)>;

            fn name_and_version(&self) -> (&str, &str) {
                (&self.0.name, &self.0.resource_version)
            }

            fn keep(self) -> Self::Kept {
                Some((self.0.uid.as_str().into(), $keep(self.0)?.into()))
            }
        }
    };
}

with_uid!(PublishedService, ServiceObject, Service, |service: ApiObject| service.into_service().ok()?);
with_uid!(PodWithPorts, PodObject, Pod, |pod: ApiObject| pod
    .into_pod()
    .ok()?
    .filter(|pod| !pod.host_ports.is_empty()));

/// Each object with its uid. They are `None` until the first list.
type Listed<T> = RefCell<Option<Vec<(Arc<str>, Arc<T>)>>>;

#[derive(Clone, PartialEq, Eq, Hash)]
struct Warning {
    /// A reference to the object.
    object: Value,
    message: String,
}

/// Never ends.
pub async fn warn(api: &Api, review: &RefCell<Option<Rc<Review>>>) {
    let (services, pods, namespaces) =
        (Listed::default(), Listed::default(), Watched::<NamespaceObject>::default());
    let warn = async {
        let (mut sent, mut due, mut checked) = (HashSet::new(), Vec::new(), None);
        loop {
            tokio::time::sleep(INTERVAL).await;
            let inputs = (
                review.borrow().clone(),
                services.borrow().clone(),
                pods.borrow().clone(),
                namespaces.current(),
            );
            let (Some(review), Some(services), Some(pods), Some(namespaces)) = inputs else { continue };
            let objects = Objects {
                services: services.iter().map(|(_, service)| Arc::clone(service)).collect(),
                pods: pods.iter().map(|(_, pod)| Arc::clone(pod)).collect(),
                namespaces: Arc::new(
                    namespaces
                        .iter()
                        .filter_map(|(name, labels)| Some((name.clone(), labels.clone().ok()?)))
                        .collect(),
                ),
            };
            if checked.as_ref().is_none_or(|(last, known)| !Rc::ptr_eq(last, &review) || *known != objects) {
                let found = find(&review, objects.clone(), &services, &pods);
                sent.retain(|warning| found.contains(warning));
                due = found.into_iter().filter(|warning| !sent.contains(warning)).collect();
                checked = Some((review, objects));
            }
            for warning in due.split_off(due.len().saturating_sub(MAX_EVENTS_A_ROUND)) {
                match events::warn(api, &warning.object, "PortClosed", &warning.message, None).await {
                    Ok(()) => drop(sent.insert(warning)),
                    Err(error) => tracing::warn!("cannot send an Event: {error:#}"),
                }
            }
        }
    };
    tokio::join!(
        watch::follow::<PublishedService>(
            api,
            |all| drop(services.replace(Some(all.values().flatten().cloned().collect()))),
            drop
        ),
        watch::follow::<PodWithPorts>(
            api,
            |all| drop(pods.replace(Some(all.values().flatten().cloned().collect()))),
            drop
        ),
        namespaces.follow(api),
        warn
    );
}

fn find(
    review: &Review,
    objects: Objects,
    services: &[(Arc<str>, Arc<Service>)],
    pods: &[(Arc<str>, Arc<Pod>)],
) -> HashSet<Warning> {
    let (policies, cluster) = (&review.selection.policies.set, review.cluster.clone().with_objects(objects));
    let Some(view) = policies.views.first() else { return HashSet::new() };
    let (membership, now) = (Membership::new(view, &cluster), Timestamp::now());
    let identities: Vec<_> = cluster.nodes().iter().map(Identity::from).collect();
    let warning = |kind: &str, uid: &str, meta: &ObjectMeta, closed: BTreeSet<String>, fix: &str| {
        let (ports, is) = (
            some_of(&Vec::from_iter(&closed)),
            if view.mode == Mode::Enforce {
                "is dropped"
            } else {
                "will be dropped once the policy is enforced"
            },
        );
        let object = json!({"apiVersion": "v1", "kind": kind, "namespace": meta.namespace, "name": meta.name, "uid": uid});
        let message = format!(
            "No rule of the nodes' firewall opens {ports}, so traffic to it {is}. Ask for a RolePolicy rule with {fix}."
        );
        (!closed.is_empty()).then_some(Warning { object, message })
    };

    // A Service needs only some node to let it in. One node stands for all that have its roles.
    let groups = group_by_roles(&view.definitions.roles.iter().collect::<Vec<_>>(), &identities);
    let exposures: Vec<_> = groups
        .values()
        .filter_map(|group| Some(Exposure::new(&membership, &identities[*group.first()?], now)))
        .collect();
    let mut warnings = HashSet::new();
    for (uid, service) in services {
        let is_closed = |offer: &Offer| exposures.iter().all(|exposure| exposure.is_closed(offer));
        // The clients of a load balancer need either its addresses or its NodePorts, whichever it sends to.
        let offers: Vec<_> = Offer::of_service(service).collect();
        let is_served = offers.iter().any(|offer| offer.address.is_some()) && !offers.iter().all(is_closed);
        let closed =
            offers.iter().filter(|offer| !is_served && is_closed(offer)).map(|offer| offer.port.to_string());
        warnings.extend(warning("Service", uid, &service.meta, closed.collect(), "`services`"));
    }

    let mut by_node = HashMap::<_, Vec<_>>::new();
    pods.iter().for_each(|entry| by_node.entry(&entry.1.node).or_default().push(entry));
    for identity in &identities {
        let Some(pods) = identity.name.as_ref().and_then(|name| by_node.get(name)) else { continue };
        let exposure = Exposure::new(&membership, identity, now);
        for (uid, pod) in pods {
            let closed = Offer::of_pod(pod).filter(|offer| exposure.is_closed(offer));
            warnings.extend(warning(
                "Pod",
                uid,
                &pod.meta,
                closed.map(|offer| offer.port.to_string()).collect(),
                "`hostPorts`",
            ));
        }
    }
    warnings
}
