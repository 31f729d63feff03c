//! The commands that read policies, on a large cluster: from start to exit, files and all.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rolewall_lab::scale;
use xshell::Shell;

const RULES: usize = 1000;
const NODES: usize = 5000;
const ROUNDS: usize = 5;
const TARGET: Duration = Duration::from_secs(1);

/// Each with a text that its answer must hold.
const COMMANDS: [(&str, &str); 4] = [
    ("check old.yaml", "ok: 2 policies"),
    ("explain --policy old.yaml --node node-7 --from 10.20.8.1 --port 22/tcp", "allow"),
    ("matrix --policy old.yaml", "pool-49"),
    ("diff old.yaml new.yaml", "10.20.9.0/24"),
];

pub fn run(binary: &Path) -> Result<()> {
    let sh = Shell::new()?;
    let folder = sh.create_temp_dir()?;
    sh.change_dir(folder.path());
    println!("\nCommands on {RULES} rules and {NODES} Nodes, in milliseconds: the median of {ROUNDS} runs");
    let names = COMMANDS.map(|(command, _)| format!("{:>10}", command.split(' ').next().unwrap_or(command)));
    println!("{:<46}{}", "", names.concat());

    let mut slowest = Duration::ZERO;
    for (shape, policy) in [("shared", scale::policy as fn(_) -> _), ("by pool", scale::policy_by_pool)] {
        sh.write_file("old.yaml", policy(RULES))?;
        // The office moves, one pool gains the Nodes of another, and the last rules go.
        let new =
            policy(RULES - 10).replace("10.20.8.0/24", "10.20.9.0/24").replace("{pool: p1}", "{pool: p2}");
        sh.write_file("new.yaml", new)?;
        for (form, nodes) in [("bare JSON", scale::nodes(NODES)), ("full YAML", scale::nodes_in_full(NODES))]
        {
            sh.write_file("nodes.yaml", &nodes)?;
            print!("{:<46}", format!("{shape} rules, Nodes in {form} ({:.1} MB)", nodes.len() as f64 / 1e6));
            for (arguments, expected) in COMMANDS {
                let median = median_time(binary, folder.path(), arguments, expected)?;
                print!("{:>10}", median.as_millis());
                slowest = slowest.max(median);
            }
            println!();
        }
    }
    ensure!(slowest < TARGET, "a command took {slowest:.2?}, and each should take less than {TARGET:?}");
    Ok(())
}

fn median_time(binary: &Path, folder: &Path, arguments: &str, expected: &str) -> Result<Duration> {
    let mut command = Command::new(binary);
    command.args(arguments.split(' ')).args(["--nodes", "nodes.yaml"]).current_dir(folder);
    let mut times = Vec::new();
    for _ in 0..ROUNDS {
        let started = Instant::now();
        let output = command.output()?;
        times.push(started.elapsed());
        let [out, err] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        ensure!(output.status.success() && out.contains(expected), "`{arguments}` lacks {expected:?}: {err}");
    }
    times.sort();
    Ok(times[ROUNDS / 2])
}
