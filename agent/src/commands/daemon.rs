//! What the commands that keep running share: a log, and stopping on a signal.

use std::io;
use std::process::ExitCode;

use anstream::{AutoStream, ColorChoice};
use anyhow::Result;
use rolewall_cli::output::Format;
use rolewall_sources::runtime::block_on;
use tokio::signal::unix::{SignalKind, signal};
use tracing::{Level, error, info};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::host::heap;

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
        self.start_logging();
        let result = block_on(async {
            let (mut terminate, mut interrupt) =
                (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
            tokio::select! {
                ended = work => return ended,
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
            info!("stopping; what is enforced stays in place until `rolewall uninstall`");
            Ok(())
        });
        let Err(error) = result else { return Ok(ExitCode::SUCCESS) };
        format!("{error:#}").lines().for_each(|line| error!("{line}"));
        Ok(ExitCode::FAILURE)
    }

    fn start_logging(&self) {
        let lines = tracing_subscriber::fmt::layer()
            .with_writer(io::stderr)
            .with_target(false)
            .log_internal_errors(false);
        let lines = match self.log_format {
            Format::Text => lines.with_ansi(AutoStream::choice(&io::stderr()) != ColorChoice::Never).boxed(),
            Format::Json => lines.json().flatten_event(true).boxed(),
        };
        // The libraries repeat our errors, and warn of each netlink attribute that is newer than they are.
        let libraries = (self.log_level == Level::TRACE).then_some(Level::TRACE);
        let filter = Targets::new().with_target("rolewall", self.log_level).with_default(libraries);
        tracing_subscriber::registry().with(lines).with(filter).init();
    }
}
