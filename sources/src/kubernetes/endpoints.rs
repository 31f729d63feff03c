//! Where the API servers say that they are.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use kube::core::Request;
use kube::core::params::GetParams;
use serde::Deserialize;

use super::api::Api;

const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
/// A new policy waits for the answer.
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

/// `None` on a failure, as the Nodes' labels can stand in.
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
