//! The control socket's protocol. A client sends one JSON request and closes its side. The agent answers with
//! one JSON result, and then sends a monitor one line for each [`MonitorMessage`].

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::telemetry::Record;

const SOCKET: &str = "agent.sock";
pub const TIMEOUT: Duration = Duration::from_secs(10);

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
pub enum MonitorMessage {
    Packet(Box<Record>),
    /// How many packets were left out since the last such message. Writing it also shows the agent when the
    /// monitor has gone.
    Missed(u64),
}

/// Removes what a stopped agent left. The folder stays if it holds anything else.
pub fn remove(state_dir: &Path) {
    let _ = fs::remove_file(state_dir.join(SOCKET));
    let _ = fs::remove_dir(state_dir);
}

/// A socket's path may have 107 bytes, and this one is short whatever the folder's is.
pub fn socket_in(folder: &File) -> PathBuf {
    format!("/proc/self/fd/{}/{SOCKET}", folder.as_raw_fd()).into()
}
