//! The agent's end of the socket.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{Read, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use rolewall_datapath::sample::Topic;
use serde::Serialize;

use super::protocol::{MonitorMessage, Request, TIMEOUT, socket_in};
use crate::dataplane::topic_name;
use crate::reconcile::Event;
use crate::telemetry::{Observer, StatusStore};

const HEARTBEAT: Duration = Duration::from_secs(1);
const MAX_REQUEST: u64 = 1024;

/// The parts of the agent that requests are for.
pub struct Handlers {
    pub status: StatusStore,
    pub observer: Observer,
    pub events: Sender<Event>,
}

pub struct Server {
    listener: UnixListener,
    _lock: File,
}

impl Server {
    /// Fails if another agent has the folder.
    pub fn bind(state_dir: &Path) -> Result<Self> {
        let opened = DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(state_dir)
            .and_then(|()| File::open(state_dir));
        let folder =
            opened.with_context(|| format!("cannot use {state_dir:?}; run as root, or set --state-dir"))?;
        match folder.try_lock() {
            Err(TryLockError::WouldBlock) => bail!("another agent is using {state_dir:?}; stop it first"),
            locked => locked.with_context(|| format!("cannot lock {state_dir:?}"))?,
        }
        let socket = socket_in(&folder);
        let _ = fs::remove_file(&socket);
        let listener =
            UnixListener::bind(&socket).with_context(|| format!("cannot make a socket in {state_dir:?}"))?;
        fs::set_permissions(&socket, Permissions::from_mode(0o600))?;
        Ok(Self { listener, _lock: folder })
    }

    pub fn serve(&self, handlers: &Handlers) {
        std::thread::scope(|scope| {
            for client in self.listener.incoming().flatten() {
                scope.spawn(move || {
                    answer(&client, handlers)
                        .unwrap_or_else(|error| tracing::debug!("a control request ended: {error:#}"))
                });
            }
        });
    }
}

impl Handlers {
    /// Returns once the reconcile loop has answered, or has dropped the sender.
    fn tell<T>(&self, event: fn(Sender<T>) -> Event) -> Result<Option<T>> {
        let (answer, answered) = mpsc::channel();
        self.events.send(event(answer)).map_err(|_| anyhow!("the agent is stopping"))?;
        Ok(answered.recv().ok())
    }
}

fn answer(client: &UnixStream, handlers: &Handlers) -> Result<()> {
    client.set_read_timeout(Some(TIMEOUT))?;
    match serde_json::from_reader(client.take(MAX_REQUEST))? {
        Request::Status => reply(client, handlers.status.read()),
        Request::Pause => reply(client, handlers.tell(Event::Pause)?.context("the agent is stopping")?),
        Request::Suggest => reply(client, handlers.observer.evidence()),
        Request::Monitor => {
            let ended = stream(client, handlers);
            handlers.tell(Event::Monitors).and(ended)
        }
    }
}

fn stream(client: &UnixStream, handlers: &Handlers) -> Result<()> {
    let (records, _lease) = handlers.observer.monitor();
    handlers.tell(Event::Monitors)?;
    let mut known = missed(&handlers.status)?;
    reply(client, Ok(()))?;
    loop {
        let beat = Instant::now() + HEARTBEAT;
        while let Some(record) =
            beat.checked_duration_since(Instant::now()).and_then(|left| records.recv_timeout(left).ok())
        {
            write_line(client, &MonitorMessage::Packet(record.into()))?;
        }
        let before = std::mem::replace(&mut known, missed(&handlers.status)?);
        write_line(client, &MonitorMessage::Missed(known.saturating_sub(before)))?;
    }
}

/// How many drops and audited packets have given no sample so far.
fn missed(status: &StatusStore) -> Result<u64> {
    let lost = status.read()?.lost_events;
    Ok(lost.iter().filter(|lost| lost.kind != topic_name(Topic::Log)).map(|lost| lost.count).sum())
}

fn reply(client: &UnixStream, result: Result<impl Serialize>) -> Result<()> {
    write_line(client, &result.map_err(|error| format!("{error:#}")))
}

fn write_line(mut client: &UnixStream, value: &impl Serialize) -> Result<()> {
    Ok(client.write_all((serde_json::to_string(value)? + "\n").as_bytes())?)
}
