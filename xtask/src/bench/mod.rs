//! `cargo xtask bench`: what rolewall costs, beside peers and floors in the same run. docs/performance.md
//! quotes its tables.

mod agent;
mod api;
mod chart;
mod commands;
mod contenders;
mod fleet;
mod flood;
mod foreign;
mod loads;
mod measure;
mod objects;
mod policies;
mod probe;
mod process;
mod programs;
mod streams;
mod table;

use std::time::Instant;

use anyhow::Result;
use clap::ValueEnum;
use rolewall_lab::Lab;
use rolewall_lab::kubernetes::repository;

#[derive(clap::Args)]
pub struct Arguments {
    /// [default: all]
    #[arg(value_name = "PART")]
    parts: Vec<Part>,
    /// Also draw the headline ratios in docs/performance.svg
    #[arg(long, conflicts_with = "parts")]
    chart: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Part {
    /// The eBPF programs alone
    Programs,
    /// Packets over a veth
    Flood,
    /// TCP between sockets
    Streams,
    /// The agent, with a real API server
    Agent,
    /// The agent, as it follows Pods and Services
    Objects,
    /// Each command, from start to exit
    Commands,
}

impl Arguments {
    pub fn wants(&self, part: Part) -> bool {
        self.parts.is_empty() || self.parts.contains(&part)
    }
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let processor = std::fs::read_to_string("/proc/cpuinfo")?;
    let processor = processor.lines().find_map(|line| line.strip_prefix("model name")).unwrap_or_default();
    let processor = processor.trim_start_matches(['\t', ':', ' ']);
    let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease")?;
    println!("Linux {} on {} cores of {processor}", kernel.trim(), std::thread::available_parallelism()?);

    let (lab, mut bars) = (Lab::new(), Vec::new());
    for &part in Part::value_variants().iter().filter(|&&part| arguments.wants(part)) {
        let started = Instant::now();
        let mut table = table::Table::start(&format!("{part:?}"));
        match part {
            Part::Programs => programs::run(&lab, &mut table),
            Part::Flood => flood::run(&lab, &mut table),
            Part::Streams => streams::run(&lab, &mut table),
            Part::Agent => agent::run(&lab, &mut table),
            Part::Objects => objects::run(&lab, &mut table),
            Part::Commands => commands::run(&lab, &mut table),
        }?;
        bars.extend(table.bars);
        eprintln!("\nThat took {:.0?}.", started.elapsed());
    }
    if arguments.chart {
        std::fs::write(repository().join("docs/performance.svg"), chart::draw(&bars))?;
    }
    Ok(())
}
