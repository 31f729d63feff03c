//! `/metrics`, `/healthz` and `/readyz`.

use std::net::{AddrParseError, SocketAddr};
use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Context, Result};
use axum::Router;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use prometheus_client::encoding::prometheus_text;
use tokio::net::TcpListener;
use tokio::sync::Mutex;

use super::metrics;
use crate::report::Board;

/// Addresses to try in turn.
#[derive(Clone, Debug)]
pub struct Endpoint(Vec<SocketAddr>);

impl FromStr for Endpoint {
    type Err = AddrParseError;

    /// Every address means those of both families, if the machine has both.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let hosts = if text.starts_with(':') { &["[::]", "0.0.0.0"][..] } else { &[""] };
        hosts.iter().map(|host| format!("{host}{text}").parse()).collect::<Result<_, _>>().map(Self)
    }
}

pub async fn listen(Endpoint(addresses): Endpoint) -> Result<TcpListener> {
    let listener = TcpListener::bind(&addresses[..]).await;
    listener.with_context(|| format!("cannot listen on {}; choose another with --listen", addresses[0]))
}

pub async fn serve(listener: TcpListener, board: Board) -> Result<()> {
    let readiness = board.clone();
    let ready = async move || match readiness.is_ready() {
        true => (StatusCode::OK, "ok\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "not enforcing\n"),
    };
    let turn = Arc::new(Mutex::new(board));
    let routes = Router::new()
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(move || scrape(turn)));
    axum::serve(listener, routes).await.context("the HTTP server stopped")
}

/// One at a time, so that many clients cost no more threads than one.
async fn scrape(turn: Arc<Mutex<Board>>) -> Response {
    let board = turn.lock_owned().await;
    let rendered = tokio::task::spawn_blocking(move || metrics::render(board.read()?)).await;
    match rendered.unwrap_or_else(|error| Err(error.into())) {
        Ok(text) => ([(CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], text).into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}\n")).into_response(),
    }
}
