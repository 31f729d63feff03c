//! Saving on a thread of its own, so that a slow or full disk holds up no change.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::folder::Store;
use super::saved::Saved;

const RETRY: Duration = Duration::from_secs(3);
/// How long the loop waits for a write.
const TIMEOUT: Duration = Duration::from_secs(1);
/// Under a stream of changes to Nodes or pods, we rest this many times as long as a write took, up to a limit.
const REST: u32 = 100;
const LONGEST_REST: Duration = Duration::from_secs(10);

struct Job {
    /// The state to write. `None` clears the folder.
    state: Option<Saved>,
    /// This sender is dropped when the job has been tried, which wakes whoever waits for it.
    waiter: Option<Sender<()>>,
}

pub struct Saver {
    jobs: Sender<Job>,
    last: Option<Saved>,
}

impl Saver {
    /// Returns the saver, and the work for its thread. `report` gets the result of each write.
    pub fn new(store: Store, report: impl Fn(Result<()>) + Send) -> (Self, impl FnOnce() + Send) {
        let (jobs, queue) = mpsc::channel();
        (Self { jobs, last: None }, move || work(&store, report, &queue))
    }

    /// Saves the state, and waits up to [`TIMEOUT`] if its policies are new. Other changes
    /// reach the disk soon.
    pub fn save(&mut self, state: Saved) {
        let last = self.last.replace(state.clone());
        match last {
            Some(last) if last == state => {}
            Some(last) if last.policies == state.policies => {
                drop(self.jobs.send(Job { state: Some(state), waiter: None }))
            }
            _ => self.wait_for(Some(state)),
        }
    }

    pub fn clear(&mut self) {
        self.last = None;
        self.wait_for(None);
    }

    fn wait_for(&self, state: Option<Saved>) {
        let (waiter, done) = mpsc::channel();
        drop(self.jobs.send(Job { state, waiter: Some(waiter) }));
        let _ = done.recv_timeout(TIMEOUT);
    }
}

fn work(store: &Store, report: impl Fn(Result<()>), jobs: &Receiver<Job>) {
    let (mut pending, mut rested) = (None::<Job>, Instant::now());
    loop {
        let wait = match &pending {
            None => Duration::MAX,
            Some(Job { waiter: Some(_), .. }) => Duration::ZERO,
            Some(_) => rested.saturating_duration_since(Instant::now()),
        };
        match jobs.recv_timeout(wait) {
            Ok(newer) => pending = Some(newer),
            Err(RecvTimeoutError::Disconnected) => return,
            Err(RecvTimeoutError::Timeout) => {
                let Some(job) = pending.take() else { continue };
                let started = Instant::now();
                let result = match &job.state {
                    Some(state) => store.write(state),
                    None => store.clear(false),
                };
                if result.is_ok() {
                    rested = Instant::now() + LONGEST_REST.min(REST * started.elapsed());
                } else {
                    rested = Instant::now() + RETRY;
                    pending = Some(Job { state: job.state, waiter: None });
                }
                report(result);
                drop(job.waiter);
            }
        }
    }
}
