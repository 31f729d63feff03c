//! The socket in the state folder, by which `status` and `uninstall` reach the agent.
//!
//! A client sends one JSON request and closes its side. The agent answers with one JSON result.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{self, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::reconcile::Event;
use crate::report::Board;

const SOCKET: &str = "agent.sock";
const PATIENCE: Duration = Duration::from_secs(10);
const LONGEST_REQUEST: u64 = 1024;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Request {
    Status,
    Pause,
    Suggest,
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

    pub fn serve(&self, board: &Board, events: &Sender<Event>) {
        for client in self.listener.incoming() {
            if let Err(error) = client.map_err(Into::into).and_then(|client| answer(&client, board, events)) {
                tracing::debug!("a control request failed: {error:#}");
            }
        }
    }
}

fn answer(mut client: &UnixStream, board: &Board, events: &Sender<Event>) -> Result<()> {
    client.set_read_timeout(Some(Duration::from_secs(1)))?;
    client.set_write_timeout(Some(Duration::from_secs(1)))?;
    let outcome = match serde_json::from_reader(client.take(LONGEST_REQUEST))? {
        Request::Status => board.read().and_then(|report| Ok(serde_json::to_value(report)?)),
        Request::Suggest => Err(anyhow!("this agent keeps no tally of audited packets")),
        Request::Pause => {
            let (answer, answered) = mpsc::channel();
            events.send(Event::Pause(answer)).map_err(|_| anyhow!("the agent is stopping"))?;
            answered.recv()?.map(|()| serde_json::Value::Null)
        }
    };
    Ok(client.write_all(&serde_json::to_vec(&outcome.map_err(|error| format!("{error:#}")))?)?)
}

/// `None` if no agent is running.
pub fn ask<T: DeserializeOwned>(state_dir: &Path, request: &Request) -> Result<Option<T>> {
    let mut agent = match File::open(state_dir).and_then(|folder| UnixStream::connect(socket_in(&folder))) {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused) => {
            return Ok(None);
        }
        agent => agent.with_context(|| format!("cannot reach the agent in {state_dir:?}; run as root"))?,
    };
    agent.set_read_timeout(Some(PATIENCE))?;
    agent.write_all(&serde_json::to_vec(request)?)?;
    agent.shutdown(Shutdown::Write)?;
    let answer: Result<T, String> =
        serde_json::from_reader(BufReader::new(agent)).context("the agent did not answer")?;
    answer.map(Some).map_err(|message| anyhow!(message))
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
