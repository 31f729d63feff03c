//! `rolewall agent`: wires the sources to the reconcile loop, and the loop to the servers.

use std::future::pending;
use std::process::ExitCode;
use std::sync::mpsc;
use std::thread;

use anyhow::{Context, Result};
use glob::Pattern;
use tokio::sync::{oneshot, watch};

use super::daemon::Daemon;
use super::{Listen, PinDir, StateDir};
use crate::backend::{Choice, Enforcer};
use crate::identity::Claims;
use crate::kubernetes::{Access, events};
use crate::observe::Observer;
use crate::reconcile::{Event, Inputs, Reconciler};
use crate::report::Board;
use crate::serve::{control, http};
use crate::sources::files::Files;
use crate::sources::follow::Follower;
use crate::sources::{Mailbox, Update, cluster, links};
use crate::uplinks::Chooser;

#[derive(Debug, clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    files: Files,
    #[command(flatten)]
    access: Access,
    #[command(flatten)]
    claims: Claims,
    /// How to enforce on uplinks; auto takes the first that works and is correct on each
    #[arg(long, env = "ROLEWALL_BACKEND", default_value = "auto")]
    backend: Choice,
    /// The uplinks, in place of those that the agent finds; may be repeated
    #[arg(long = "interface", value_name = "GLOB", env = "ROLEWALL_INTERFACE", value_delimiter = ',')]
    interfaces: Vec<Pattern>,
    #[command(flatten)]
    listen: Listen,
    #[command(flatten)]
    state: StateDir,
    #[command(flatten)]
    pins: PinDir,
    #[command(flatten)]
    daemon: Daemon,
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    arguments.daemon.clone().run(serve(arguments))
}

async fn serve(arguments: Arguments) -> Result<()> {
    let Arguments { files, access, claims, backend, interfaces, listen, state, pins, .. } = arguments;
    let (wake, wakings) = mpsc::channel();
    let (mailbox, board) = (Mailbox::default(), Board::new(pins.pin_dir.clone()));
    let send = {
        let (mailbox, wake) = (mailbox.clone(), wake.clone());
        move |update| {
            mailbox.put(update);
            drop(wake.send(Event::Inputs));
        }
    };
    // Each source starts to listen before its first reading, so that no change falls between.
    let link_wake = wake.clone();
    tokio::spawn(links::follow(move |change| drop(link_wake.send(Event::Links(change))))?);
    let api = if files.policies.is_empty() { Some(access.connect().await?) } else { None };
    let wants_nodes = api.is_some() && files.nodes.is_none();
    if !wants_nodes {
        follow_files(&files, send.clone())?;
    }

    let control = control::Server::bind(&state.state_dir)?;
    let listener = http::listen(listen.listen).await?;
    let observer = Observer::open(&pins.pin_dir, board.clone());
    let parts = control::Parts { board: board.clone(), observer: observer.clone(), events: wake };
    let (flows_board, reader) = (board.clone(), observer.clone());
    thread::spawn(move || control.serve(&parts));
    thread::spawn(move || reader.run());
    thread::spawn(move || flows_board.tend_flow_tables());

    let node_name = claims.name();
    let ((refuse, refusals), (report_end, end)) = (watch::channel(String::new()), oneshot::channel());
    let inputs = Inputs::new(claims, Chooser::new(interfaces, backend.names_ebpf()))?;
    let (loop_board, may_wait) = (board.clone(), api.is_some());
    thread::spawn(move || {
        let run = |enforcer| {
            Reconciler::new(inputs, enforcer, loop_board, observer, refuse).run(&mailbox, &wakings, may_wait)
        };
        report_end.send(Enforcer::open(&pins.pin_dir, backend).and_then(run))
    });

    let follow_cluster = async {
        let Some(api) = &api else { return pending().await };
        tokio::join!(
            cluster::follow(api, wants_nodes, &board, send),
            events::announce(api, &node_name, refusals)
        );
    };
    tokio::select! {
        served = http::serve(listener, board.clone()) => served,
        ended = end => ended.context("the reconcile loop stopped; restart the agent")?,
        () = follow_cluster => Ok(()),
    }
}

/// Fails if the files are bad from the start.
fn follow_files(files: &Files, send: impl Fn(Update) + Send + 'static) -> Result<()> {
    let mut follower = Follower::new(files.clone());
    let policies = (!files.policies.is_empty()).then(|| files.read_policies()).transpose()?;
    send(Update { policies: policies.map(Ok), nodes: Some(Ok(files.read_nodes()?)), ..Update::default() });
    thread::spawn(move || {
        loop {
            send(follower.next_update());
        }
    });
    Ok(())
}
