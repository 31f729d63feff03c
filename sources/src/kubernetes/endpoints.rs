//! Reading the API servers' addresses from the `kubernetes` Service's EndpointSlice.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use kube::core::Request;
use kube::core::params::GetParams;
use serde::Deserialize;

use super::api::Api;

const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
/// The timeout is short, because a new policy waits for the answer.
const TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Deserialize)]
struct Slice {
    endpoints: Vec<Endpoint>,
    ports: Vec<Port>,
}

#[derive(Deserialize)]
struct Endpoint {
    addresses: Vec<String>,
}

#[derive(Deserialize)]
struct Port {
    port: u16,
}

/// The API servers' endpoints. A failure is only `None`, as the Nodes' labels can be used instead.
pub async fn api_servers(api: &Api) -> Option<Vec<SocketAddr>> {
    let note = |error: &_| tracing::debug!("cannot read the EndpointSlice default/kubernetes: {error:#}");
    let Slice { endpoints, ports } = read(api).await.inspect_err(note).ok()?;
    let port = ports.first()?.port;
    let addresses = endpoints.iter().flat_map(|endpoint| &endpoint.addresses);
    Some(addresses.filter_map(|address| Some(SocketAddr::new(address.parse().ok()?, port))).collect())
}

async fn read(api: &Api) -> Result<Slice> {
    let request = Request::new(SLICES).get("kubernetes", &GetParams::default())?;
    Ok(tokio::time::timeout(TIMEOUT, api.request(request)).await??)
}
