//! What the commands that keep running share: a log, and stopping on a signal.

use std::process::ExitCode;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use rolewall_cli::output::Format;
use rolewall_sources::runtime::block_on;
use tokio::signal::unix::{SignalKind, signal};
use tracing::{Level, error, info};

use crate::host::heap;
use crate::telemetry::start_logging;

#[derive(Clone, Debug, clap::Args)]
pub struct Daemon {
    /// How to write the log
    #[arg(long, value_name = "FORMAT", env = "ROLEWALL_LOG_FORMAT", default_value = "text")]
    log_format: Format,
    /// One of error, warn, info, debug and trace
    #[arg(long, value_name = "LEVEL", env = "ROLEWALL_LOG_LEVEL", default_value = "info")]
    log_level: Level,
}

impl Daemon {
    pub fn run(&self, work: impl Future<Output = Result<()>>) -> Result<ExitCode> {
        heap::tune();
        let log = start_logging(self.log_format, self.log_level);
        let result = block_on(async {
            let (mut terminate, mut interrupt) =
                (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
            tokio::select! {
                ended = work => return ended,
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
            info!("stopping; whatever is enforced stays in place");
            Ok(())
        });
        if let Err(error) = &result {
            format!("{error:#}").lines().for_each(|line| error!("{line}"));
        }
        // The last lines are written on another thread, since a pipe that nobody reads must not prevent the exit.
        let (written, waiting) = mpsc::channel::<()>();
        thread::spawn(move || drop((log, written)));
        let _ = waiting.recv_timeout(Duration::from_secs(1));
        Ok(if result.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}
