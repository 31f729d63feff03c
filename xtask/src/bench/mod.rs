//! `cargo xtask bench`: what a packet costs on each backend, beside peers and floors in the same run,
//! and how long the commands take on a large cluster.

mod commands;
mod contenders;
mod flood;
mod programs;

use anyhow::Result;
use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;
use rolewall_lab::{Lab, binary};

use self::contenders::Contender;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Part {
    /// The eBPF programs alone
    Programs,
    /// Packets over a veth
    Flood,
    /// check, explain, matrix and diff
    Commands,
}

/// With no `parts`, all of them.
pub fn run(parts: &[Part]) -> Result<()> {
    let wants = |part| parts.is_empty() || parts.contains(&part);
    let processor = std::fs::read_to_string("/proc/cpuinfo")?;
    let processor = processor.lines().find_map(|line| line.strip_prefix("model name")).unwrap_or_default();
    let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease")?;
    println!("Linux {} on {}", kernel.trim(), processor.trim_start_matches(['\t', ':', ' ']));
    if wants(Part::Programs) || wants(Part::Flood) {
        packets(wants)?;
    }
    if wants(Part::Commands) { commands::run(&binary()) } else { Ok(()) }
}

fn packets(wants: impl Fn(Part) -> bool) -> Result<()> {
    let lab = Lab::new();
    let contenders = contenders::all(&lab);
    // A veth does its receiver's work on the sender's core, so one clock covers both.
    let mut core = CpuSet::new();
    core.set(sched_getcpu()?)?;
    sched_setaffinity(Pid::from_raw(0), &core)?;

    println!(
        "Each figure is nanoseconds a packet: the median of interleaved rounds ± half their interquartile range."
    );
    if wants(Part::Programs) {
        programs::run(&contenders)?;
    }
    if wants(Part::Flood) { flood::run(&contenders) } else { Ok(()) }
}

/// One case's timings, for each contender that takes part.
struct Column {
    title: String,
    rounds: Vec<Vec<f64>>,
}

impl Column {
    /// Times each contender once in each round, after a round to warm up.
    fn measure(
        title: &str,
        contenders: &[&Contender],
        rounds: usize,
        mut time: impl FnMut(&Contender) -> Result<f64>,
    ) -> Result<Self> {
        let mut timings = vec![Vec::new(); contenders.len()];
        for round in 0..=rounds {
            for (contender, timings) in contenders.iter().zip(&mut timings) {
                timings.extend(Some(time(contender)?).filter(|_| round > 0));
            }
        }
        timings.iter_mut().for_each(|timings| timings.sort_by(f64::total_cmp));
        Ok(Self { title: title.into(), rounds: timings })
    }

    fn quartile(&self, row: usize, quartile: usize) -> f64 {
        self.rounds[row][(self.rounds[row].len() - 1) * quartile / 4]
    }
}

/// Prints the timings, and then each cost above its hook's floor as a share of `peer`'s.
fn report(title: &str, contenders: &[&Contender], columns: &[Column], peer: &str) {
    let row_of = |name: &str| contenders.iter().position(|contender| contender.name == name).expect(name);
    let above_floor = |column: &Column, row: usize| {
        column.quartile(row, 2) - column.quartile(row_of(contenders[row].floor), 2)
    };
    let print = |label: &str, cell: &dyn Fn(&Column) -> String| {
        println!(
            "{label:<30}{}",
            columns.iter().map(|column| format!("{:>14}", cell(column))).collect::<String>()
        );
    };
    println!("\n{title}");
    print("", &|column| column.title.clone());
    for (row, contender) in contenders.iter().enumerate() {
        let spread = |column: &Column| (column.quartile(row, 3) - column.quartile(row, 1)) / 2.0;
        print(contender.name, &|column| format!("{:.0} ±{:.0}", column.quartile(row, 2), spread(column)));
    }
    println!("Above the same hook's floor, as a share of what {peer} costs:");
    for (row, contender) in contenders.iter().enumerate().filter(|(_, contender)| contender.agent.is_some()) {
        print(contender.name, &|column| {
            format!("{:.2}", above_floor(column, row) / above_floor(column, row_of(peer)))
        });
    }
}
