//! The socket in the state folder, by which commands reach the agent. Only root can open it.
//!
//! A client sends one JSON request and closes its side. The agent answers with one JSON result, and
//! to a monitor with a line for each piece of [`News`] after that.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use rolewall_datapath::sample::Topic;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::backend::topic_name;
use crate::observe::{Observer, Record};
use crate::reconcile::Event;
use crate::report::Board;

const SOCKET: &str = "agent.sock";
const PATIENCE: Duration = Duration::from_secs(10);
const HEARTBEAT: Duration = Duration::from_secs(1);
const LONGEST_REQUEST: u64 = 1024;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Request {
    Status,
    Pause,
    Suggest,
    Monitor,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum News {
    Packet(Box<Record>),
    /// How many packets were left out since the last such news. It also shows when the monitor has gone.
    Missed(u64),
}

/// The parts of the agent that requests are for.
pub struct Parts {
    pub board: Board,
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

    pub fn serve(&self, parts: &Parts) {
        std::thread::scope(|scope| {
            for client in self.listener.incoming().flatten() {
                scope.spawn(move || {
                    answer(&client, parts)
                        .unwrap_or_else(|error| tracing::debug!("a control request ended: {error:#}"))
                });
            }
        });
    }
}

impl Parts {
    /// Returns once the reconcile loop has answered, or has dropped the sender.
    fn tell<T>(&self, event: fn(Sender<T>) -> Event) -> Result<Option<T>> {
        let (answer, answered) = mpsc::channel();
        self.events.send(event(answer)).map_err(|_| anyhow!("the agent is stopping"))?;
        Ok(answered.recv().ok())
    }
}

fn answer(client: &UnixStream, parts: &Parts) -> Result<()> {
    client.set_read_timeout(Some(PATIENCE))?;
    match serde_json::from_reader(client.take(LONGEST_REQUEST))? {
        Request::Status => reply(client, parts.board.read()),
        Request::Pause => reply(client, parts.tell(Event::Pause)?.context("the agent is stopping")?),
        Request::Suggest => reply(client, parts.observer.evidence()),
        Request::Monitor => {
            let ended = stream(client, parts);
            parts.tell(Event::Monitors).and(ended)
        }
    }
}

fn stream(client: &UnixStream, parts: &Parts) -> Result<()> {
    let (records, _lease) = parts.observer.monitor();
    parts.tell(Event::Monitors)?;
    let lost = || {
        let lost =
            parts.board.read()?.lost_events.into_iter().filter(|lost| lost.kind != topic_name(Topic::Log));
        anyhow::Ok(lost.map(|lost| lost.count).sum::<u64>())
    };
    let mut known = lost()?;
    reply(client, Ok(()))?;
    loop {
        let beat = Instant::now() + HEARTBEAT;
        while let Some(record) =
            beat.checked_duration_since(Instant::now()).and_then(|left| records.recv_timeout(left).ok())
        {
            write_line(client, &News::Packet(record.into()))?;
        }
        let before = std::mem::replace(&mut known, lost()?);
        write_line(client, &News::Missed(known.saturating_sub(before)))?;
    }
}

fn reply(client: &UnixStream, outcome: Result<impl Serialize>) -> Result<()> {
    write_line(client, &outcome.map_err(|error| format!("{error:#}")))
}

fn write_line(mut client: &UnixStream, value: &impl Serialize) -> Result<()> {
    Ok(client.write_all((serde_json::to_string(value)? + "\n").as_bytes())?)
}

/// `None` if no agent is running.
pub fn ask<T: DeserializeOwned>(state_dir: &Path, request: &Request) -> Result<Option<T>> {
    Ok(converse(state_dir, request)?.map(|(answer, _)| answer))
}

pub fn no_agent(state_dir: &Path) -> String {
    format!(
        "no agent is running in {state_dir:?}, though its policy may be in force; start it, or set --state-dir"
    )
}

/// Ends when the agent does.
pub fn monitor(state_dir: &Path) -> Result<Option<impl Iterator<Item = News> + use<>>> {
    let news = |((), rest)| serde_json::Deserializer::from_reader(rest).into_iter().map_while(Result::ok);
    Ok(converse(state_dir, &Request::Monitor)?.map(news))
}

fn converse<T: DeserializeOwned>(
    state_dir: &Path,
    request: &Request,
) -> Result<Option<(T, BufReader<UnixStream>)>> {
    let mut agent = match File::open(state_dir).and_then(|folder| UnixStream::connect(socket_in(&folder))) {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused) => {
            return Ok(None);
        }
        agent => agent.with_context(|| format!("cannot reach the agent in {state_dir:?}; run as root"))?,
    };
    agent.set_read_timeout(Some(PATIENCE))?;
    agent.write_all(&serde_json::to_vec(request)?)?;
    agent.shutdown(Shutdown::Write)?;
    let (mut agent, mut line) = (BufReader::new(agent), String::new());
    let answer =
        agent.read_line(&mut line).and_then(|_| Ok(serde_json::from_str::<Result<T, String>>(&line)?));
    Ok(Some((answer.context("the agent did not answer")?.map_err(anyhow::Error::msg)?, agent)))
}

/// Removes what a stopped agent left. The folder stays if it holds anything else.
pub fn remove(state_dir: &Path) {
    let _ = fs::remove_file(state_dir.join(SOCKET));
    let _ = fs::remove_dir(state_dir);
}

/// A socket's path may have 107 bytes, and this one is short whatever the folder's is.
fn socket_in(folder: &File) -> PathBuf {
    format!("/proc/self/fd/{}/{SOCKET}", folder.as_raw_fd()).into()
}
