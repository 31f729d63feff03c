//! The log. A thread of its own writes it, so that a pipe that nobody reads holds nothing up.

use std::io;
use std::sync::OnceLock;

use anstream::{AutoStream, ColorChoice};
use rolewall_cli::output::Format;
use tracing::Level;
use tracing_appender::non_blocking::{ErrorCounter, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// At most this many lines wait to be written. Any more are lost.
const MAX_QUEUED_LINES: usize = 4096;

static LOST_LINES: OnceLock<ErrorCounter> = OnceLock::new();

/// Dropping the result writes the lines that still wait.
pub fn start_logging(format: Format, level: Level) -> WorkerGuard {
    let (writer, guard) =
        NonBlockingBuilder::default().buffered_lines_limit(MAX_QUEUED_LINES).finish(io::stderr());
    LOST_LINES.get_or_init(|| writer.error_counter());
    let lines = tracing_subscriber::fmt::layer().with_writer(writer).with_target(false);
    let lines = match format {
        Format::Text => lines.with_ansi(AutoStream::choice(&io::stderr()) != ColorChoice::Never).boxed(),
        Format::Json => lines.json().flatten_event(true).boxed(),
    };
    // The libraries repeat our errors, and warn of each netlink attribute that is newer than they are.
    let libraries = (level == Level::TRACE).then_some(Level::TRACE);
    let filter = Targets::new().with_target("rolewall", level).with_default(libraries);
    tracing_subscriber::registry().with(lines).with(filter).init();
    guard
}

pub fn lost_log_lines() -> u64 {
    LOST_LINES.get().map_or(0, |counter| counter.dropped_lines() as u64)
}
