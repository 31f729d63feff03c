//! `/metrics`, `/healthz` and `/readyz`, at a bounded cost whatever the clients do.

use std::cmp::Reverse;
use std::net::{AddrParseError, IpAddr, SocketAddr};
use std::str::FromStr;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use axum::Router;
use axum::body::Bytes;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::routing::get;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use nix::sys::socket::{setsockopt, sockopt};
use prometheus_client::encoding::prometheus_text;
use rolewall_sources::runtime::block_on;
use tokio::io;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, oneshot};
use tokio::task::JoinHandle;

use super::scrape::Scraper;
use super::status_store::StatusStore;

const MAX_CONNECTIONS: usize = 64;
/// The limit on a request's headers, and on each of a socket's queues, which count as the agent's memory.
const BUFFER_BYTES: usize = 64 << 10;
/// How long a client has to send a request, and again to read the reply. A scrape may wait this long for slow
/// readers, and Prometheus gives it twice as long.
const TIMEOUT: Duration = Duration::from_secs(5);

/// Addresses to try in turn.
#[derive(Clone, Debug)]
pub struct Endpoint(Vec<SocketAddr>);

impl FromStr for Endpoint {
    type Err = AddrParseError;

    /// A port with no address means every address of both families, if the machine has both.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let hosts = if text.starts_with(':') { &["[::]", "0.0.0.0"][..] } else { &[""] };
        hosts.iter().map(|host| format!("{host}{text}").parse()).collect::<Result<_, _>>().map(Self)
    }
}

pub async fn listen(Endpoint(addresses): Endpoint) -> Result<TcpListener> {
    let listener = TcpListener::bind(&addresses[..]).await;
    let listener = listener
        .with_context(|| format!("cannot listen on {}; choose another with --listen", addresses[0]))?;
    setsockopt(&listener, sockopt::SndBuf, &BUFFER_BYTES)?;
    setsockopt(&listener, sockopt::RcvBuf, &BUFFER_BYTES)?;
    Ok(listener)
}

/// Serves on a thread of its own, so that the clients and the caller's other work never hold each other up.
pub async fn serve(listener: TcpListener, status: StatusStore) -> Result<()> {
    let (listener, (report_end, end)) = (listener.into_std()?, oneshot::channel());
    thread::spawn(move || report_end.send(block_on(accept(listener, routes(status)))));
    end.await.context("the HTTP server stopped")?
}

fn routes(status: StatusStore) -> Router {
    let scraper = Scraper::new(status.clone());
    let liveness = status.liveness.clone();
    let alive = async move || match liveness.problem(Instant::now()) {
        None => (StatusCode::OK, "ok\n".into()),
        Some(problem) => (StatusCode::INTERNAL_SERVER_ERROR, problem + "\n"),
    };
    let ready = async move || match status.is_ready() {
        true => (StatusCode::OK, "ok\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "not enforcing\n"),
    };
    let metrics = async move || match scraper.scrape().await {
        Ok(body) => {
            ([(CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], Bytes::from_owner(body)).into_response()
        }
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}\n")).into_response(),
    };
    Router::new().route("/healthz", get(alive)).route("/readyz", get(ready)).route("/metrics", get(metrics))
}

struct Connection {
    peer: IpAddr,
    task: JoinHandle<()>,
}

/// A new connection takes the place of an old one, so that idle sockets lock nobody out.
async fn accept(listener: std::net::TcpListener, routes: Router) -> Result<()> {
    let (mut listener, mut open) = (TcpListener::from_std(listener)?, Vec::<Connection>::new());
    loop {
        let (stream, peer) = Listener::accept(&mut listener).await;
        open.retain(|connection| !connection.task.is_finished());
        if open.len() == MAX_CONNECTIONS {
            let Connection { task, .. } = open.remove(first_to_evict(&open));
            task.abort();
            // An aborted task holds its descriptor until it has ended.
            let _ = task.await;
        }
        let task = tokio::spawn(converse(stream, routes.clone()));
        open.push(Connection { peer: peer.ip().to_canonical(), task });
    }
}

/// Picks the connection to close: the oldest of the peer that has the most. Loopback goes last, since the
/// kubelet probes from there.
fn first_to_evict(open: &[Connection]) -> usize {
    let claim = |&index: &usize| {
        let peer = open[index].peer;
        (peer.is_loopback(), Reverse(open.iter().filter(|other| other.peer == peer).count()))
    };
    (0..open.len()).min_by_key(claim).unwrap_or(0)
}

/// Serves one request.
async fn converse(mut stream: TcpStream, routes: Router) {
    // With lingering on, the kernel would keep an unread reply long after we have closed the socket.
    let _ = stream.set_zero_linger();
    let (routes, replied) = (TowerToHyperService::new(routes), Notify::new());
    let service = service_fn(|request| async {
        let reply = routes.call(request).await;
        replied.notify_one();
        reply
    });
    let exchange = async {
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(TIMEOUT).max_buf_size(BUFFER_BYTES);
        // With vectored writes, hyper makes no copy of a body.
        http.keep_alive(false).writev(true);
        if http.serve_connection(TokioIo::new(&mut stream), service).await.is_ok() {
            // The client closes first, or it would lose the end of the reply.
            let _ = io::copy(&mut stream, &mut io::sink()).await;
        }
    };
    let too_slow = async {
        replied.notified().await;
        tokio::time::sleep(TIMEOUT).await;
    };
    tokio::select! {
        () = exchange => {}
        () = too_slow => {}
    }
}
