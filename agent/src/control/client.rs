//! A command's end of the control socket.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;

use super::protocol::{MonitorMessage, Request, TIMEOUT, socket_in};

/// Sends one request, and returns the answer, or `None` if no agent is running.
pub fn ask<T: DeserializeOwned>(state_dir: &Path, request: &Request) -> Result<Option<T>> {
    Ok(converse(state_dir, request)?.map(|(answer, _)| answer))
}

pub fn no_agent(state_dir: &Path) -> String {
    format!(
        "no agent is running in {state_dir:?}, though its policy may be in force; start it, or set --state-dir"
    )
}

/// Subscribes to the agent's sampled packets. The iterator ends when the agent does.
pub fn monitor(state_dir: &Path) -> Result<Option<impl Iterator<Item = MonitorMessage> + use<>>> {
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
    agent.set_read_timeout(Some(TIMEOUT))?;
    agent.write_all(&serde_json::to_vec(request)?)?;
    agent.shutdown(Shutdown::Write)?;
    let (mut agent, mut line) = (BufReader::new(agent), String::new());
    let answer =
        agent.read_line(&mut line).and_then(|_| Ok(serde_json::from_str::<Result<T, String>>(&line)?));
    Ok(Some((answer.context("the agent did not answer")?.map_err(anyhow::Error::msg)?, agent)))
}
