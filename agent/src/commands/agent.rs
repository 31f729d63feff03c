//! `rolewall agent`: wires the sources to the reconcile loop, and the loop to the servers.

use std::io::{self, IsTerminal};
use std::net::SocketAddr;
use std::process::ExitCode;
use std::sync::mpsc;
use std::thread;

use anyhow::{Result, bail};
use glob::Pattern;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;
use tracing::{Level, error, info, warn};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use super::{Format, PinDir, StateDir};
use crate::backend::{Choice, Enforcer};
use crate::identity::Claims;
use crate::reconcile::{Event, Inputs, Reconciler, log_warnings};
use crate::report::Board;
use crate::serve::{control, http};
use crate::sources::files::Files;
use crate::sources::follow::Follower;
use crate::sources::links;
use crate::uplinks::Chooser;

#[derive(Debug, clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    files: Files,
    #[command(flatten)]
    claims: Claims,
    /// How to enforce on uplinks; auto takes the first that works and is correct on each
    #[arg(long, env = "ROLEWALL_BACKEND", default_value = "auto")]
    backend: Choice,
    /// The uplinks, in place of those that the agent finds; may be repeated
    #[arg(long = "interface", value_name = "GLOB", env = "ROLEWALL_INTERFACE", value_delimiter = ',')]
    interfaces: Vec<Pattern>,
    /// Where to serve /metrics, /healthz and /readyz [default: port 9790 on every address]
    #[arg(long, value_name = "ADDR:PORT", env = "ROLEWALL_LISTEN")]
    listen: Option<SocketAddr>,
    #[command(flatten)]
    state: StateDir,
    #[command(flatten)]
    pins: PinDir,
    /// How to write the log
    #[arg(long, value_name = "FORMAT", env = "ROLEWALL_LOG_FORMAT", default_value = "text")]
    log_format: Format,
    /// One of error, warn, info, debug and trace
    #[arg(long, value_name = "LEVEL", env = "ROLEWALL_LOG_LEVEL", default_value = "info")]
    log_level: Level,
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    start_logging(arguments.log_format, arguments.log_level);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(serve(arguments));
    runtime.shutdown_background();
    Ok(outcome.map_or_else(
        |error| {
            format!("{error:#}").lines().for_each(|line| error!("{line}"));
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    ))
}

async fn serve(arguments: Arguments) -> Result<()> {
    let Arguments { files, claims, backend, interfaces, listen, state, pins, .. } = arguments;
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let (sender, events) = mpsc::channel();
    // Both start to listen before the first reading, so that no change falls between.
    let mut follower = Follower::new(files.clone());
    let link_events = sender.clone();
    tokio::spawn(links::follow(move |change| drop(link_events.send(Event::Links(change))))?);

    let (policies, nodes) = (files.read_policies()?, files.read_nodes()?);
    [&policies.warnings, &nodes.warnings].into_iter().for_each(log_warnings);
    let expects_node = files.nodes.is_some();
    let inputs = Inputs::new(claims, Chooser::new(interfaces, backend.names_ebpf()), policies, nodes.list)?;
    if expects_node && inputs.node().is_none() {
        warn!("this machine is not among the Nodes, so no selector gives it a role; see --node-name");
    }

    let control = control::Server::bind(&state.state_dir)?;
    let listener = http::listen(listen).await?;
    let board = Board::new(pins.pin_dir.clone());
    let (control_board, control_events, loop_board) = (board.clone(), sender.clone(), board.clone());
    let (report_end, end) = oneshot::channel();
    thread::spawn(move || control.serve(&control_board, &control_events));
    thread::spawn(move || while sender.send(Event::Files(follower.next_update())).is_ok() {});
    thread::spawn(move || {
        let started =
            Enforcer::open(&pins.pin_dir, backend).and_then(|e| Reconciler::start(inputs, e, loop_board));
        report_end.send(started.map(|reconciler| reconciler.run(&events)))
    });

    tokio::select! {
        served = http::serve(listener, board) => return served,
        ended = end => {
            ended.unwrap_or(Ok(()))?;
            bail!("the reconcile loop stopped; restart the agent");
        }
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    info!("stopping; enforcement stays in place until `rolewall uninstall`");
    Ok(())
}

fn start_logging(format: Format, level: Level) {
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        .with_target(false)
        .log_internal_errors(false);
    let lines = match format {
        Format::Text => lines.with_ansi(io::stderr().is_terminal()).boxed(),
        Format::Json => lines.json().flatten_event(true).boxed(),
    };
    // The netlink libraries warn of each attribute that is newer than they are.
    let libraries = if level == Level::TRACE { level } else { Level::ERROR };
    let filter = Targets::new().with_target("rolewall", level).with_default(libraries);
    tracing_subscriber::registry().with(lines).with(filter).init();
}
