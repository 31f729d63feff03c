//! Interleaved rounds, and their statistics.

use std::fmt;
use std::thread::{Scope, ScopedJoinHandle};
use std::time::Duration;

use anyhow::Result;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

/// One reading from each round, in the rounds' order.
#[derive(Clone, Default)]
pub struct Figure(pub Vec<f64>);

impl Figure {
    pub fn median(&self) -> f64 {
        self.quartile(2)
    }

    fn quartile(&self, quartile: usize) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        let at = (sorted.len() - 1) as f64 * quartile as f64 / 4.0;
        let (below, above) = (sorted[at.floor() as usize], sorted[at.ceil() as usize]);
        below + (above - below) * at.fract()
    }

    /// Round by round, so that what slowed a whole round cancels out.
    pub fn above(&self, floor: &Self) -> Self {
        Self(self.0.iter().zip(&floor.0).map(|(reading, floor)| reading - floor).collect())
    }
}

/// The median, and half the interquartile range.
impl fmt::Display for Figure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (median, spread) = (self.median(), (self.quartile(3) - self.quartile(1)) / 2.0);
        let decimals = usize::from(median.abs() < 100.0 && median.fract() != 0.0);
        write!(formatter, "{median:.decimals$}")?;
        if self.0.len() > 1 { write!(formatter, " ±{spread:.decimals$}") } else { Ok(()) }
    }
}

/// Reads each subject once in each round, after a round to warm up. Each round starts with another.
pub fn interleaved<T, const N: usize>(
    rounds: usize,
    subjects: [T; N],
    mut read: impl FnMut(&T) -> Result<f64>,
) -> Result<[Figure; N]> {
    let mut figures = std::array::from_fn(|_| Figure::default());
    for round in 0..=rolewall_lab::rounds(rounds) {
        for index in (0..N).map(|turn| (turn + round) % N) {
            figures[index].0.extend(Some(read(&subjects[index])?).filter(|_| round > 0));
        }
    }
    Ok(figures)
}

/// For rounds that each give several readings, and are too slow to spend one on warming up.
pub fn repeated<const N: usize>(
    rounds: usize,
    mut read: impl FnMut() -> Result<[f64; N]>,
) -> Result<[Figure; N]> {
    let mut figures = std::array::from_fn(|_| Figure::default());
    for _ in 0..rolewall_lab::rounds(rounds) {
        figures.iter_mut().zip(read()?).for_each(|(figure, reading)| figure.0.push(reading));
    }
    Ok(figures)
}

pub fn milliseconds(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e3
}

/// Runs `work` on the `nth` of our cores. A veth does its receiver's work on the sender's core, so one
/// clock covers both.
pub fn on_core<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    nth: usize,
    work: impl FnOnce() -> Result<T> + Send + 'scope,
) -> ScopedJoinHandle<'scope, Result<T>> {
    scope.spawn(move || {
        let this_thread = Pid::from_raw(0);
        let (ours, mut one) = (sched_getaffinity(this_thread)?, CpuSet::new());
        let cores: Vec<_> = (0..CpuSet::count()).filter(|&core| ours.is_set(core) == Ok(true)).collect();
        one.set(cores[nth % cores.len()])?;
        sched_setaffinity(this_thread, &one)?;
        work()
    })
}

pub fn joined<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
