//! Whether the agent's threads still work, which is what `/healthz` answers.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// The timeout is longer than any one action of the loop. The longest action waits for a link's carrier, or
/// for its switch port.
const STALL_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Clone, Default)]
pub struct Liveness(Arc<Mutex<Signs>>);

#[derive(Default)]
struct Signs {
    /// When the reconcile loop last went on to something else.
    progress: Option<Instant>,
    threads: Vec<(&'static str, JoinHandle<()>)>,
}

impl Liveness {
    /// Starts a thread that is meant to run for as long as the agent does.
    pub fn spawn(&self, name: &'static str, work: impl FnOnce() + Send + 'static) {
        self.signs().threads.push((name, thread::spawn(work)));
    }

    pub fn note_progress(&self, now: Instant) {
        self.signs().progress = Some(now);
    }

    /// Why the agent should be restarted, if it should.
    pub fn problem(&self, now: Instant) -> Option<String> {
        let signs = self.signs();
        if let Some((name, _)) = signs.threads.iter().find(|(_, thread)| thread.is_finished()) {
            return Some(format!("the {name} thread has ended"));
        }
        let is_stalled = signs.progress.is_some_and(|progress| progress + STALL_TIMEOUT < now);
        is_stalled.then(|| "the reconcile loop is stuck".into())
    }

    fn signs(&self) -> MutexGuard<'_, Signs> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn a_loop_that_makes_no_progress_is_a_problem() {
        let (liveness, start) = (Liveness::default(), Instant::now());
        liveness.note_progress(start);
        assert_eq!(liveness.problem(start + STALL_TIMEOUT), None);
        assert_eq!(liveness.problem(start + 2 * STALL_TIMEOUT).unwrap(), "the reconcile loop is stuck");
        liveness.note_progress(start + 2 * STALL_TIMEOUT);
        assert_eq!(liveness.problem(start + 2 * STALL_TIMEOUT), None);
    }

    #[test]
    fn a_thread_that_has_ended_is_a_problem() {
        let (liveness, (stop, stopped)) = (Liveness::default(), mpsc::channel());
        liveness.spawn("saver", move || stopped.recv().unwrap());
        assert_eq!(liveness.problem(Instant::now()), None);
        stop.send(()).unwrap();
        while !liveness.signs().threads[0].1.is_finished() {
            thread::yield_now();
        }
        assert_eq!(liveness.problem(Instant::now()).unwrap(), "the saver thread has ended");
    }
}
