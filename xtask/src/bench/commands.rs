//! Each command on a large cluster: from start to exit, files and all.

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};
use rolewall_lab::{Backend, EXAMPLE_POLICY, Lab, binary, scale, wait_until, write};

use super::contenders::{Contender, Way};
use super::foreign;
use super::loads::{Flooding, Load, PACKETS};
use super::measure::{Figure, milliseconds, repeated};
use super::policies::{INIT_TYPHOON, NODES, RULES};
use super::table::{Table, Target};

const ROUNDS: usize = 3;
const TARGET: Target = Target::Under(1000.0);

/// Each with a text that its answer must hold.
const READERS: [(&str, &str); 4] = [
    ("check old.yaml --nodes nodes.yaml", "ok: "),
    ("explain --policy old.yaml --nodes nodes.yaml --node node-7 --from 10.20.8.1 --port 22/tcp", "allow"),
    ("matrix --policy old.yaml --nodes nodes.yaml", "pool-49"),
    ("diff old.yaml new.yaml --nodes nodes.yaml", "10.20.9.0/24"),
];

pub fn run(lab: &Lab, table: &mut Table) -> Result<()> {
    let folder = lab.bare_host("desk").folder;
    let mut read = |size: &str, policy: &dyn Fn(usize) -> String, rules, nodes: &str, target| -> Result<()> {
        write(&folder.join("old.yaml"), policy(rules));
        // The office moves, one pool gains the Nodes of another, and the last rules go.
        let new =
            policy(rules - 10).replace("10.20.8.0/24", "10.20.9.0/24").replace("{pool: p1}", "{pool: p2}");
        write(&folder.join("new.yaml"), new);
        write(&folder.join("nodes.yaml"), nodes);
        let what = format!("`check` / `explain` / `matrix` / `diff`, {size}");
        table.row(&what, time(&folder, READERS)?).print(target);
        Ok(())
    };
    for (form, nodes) in [("bare JSON", scale::nodes(NODES)), ("full YAML", scale::nodes_in_full(NODES))] {
        read(&format!("shared, {form}"), &scale::policy, RULES, &nodes, TARGET)?;
        read(&format!("by pool, {form}"), &scale::policy_by_pool, RULES, &nodes, TARGET)?;
    }
    // With the example's own, each count is just within its limit.
    let largest = |rules| scale::enlarged(EXAMPLE_POLICY, rules, 199_000);
    read("at the limits", &largest, 2020, &scale::nodes(9990), Target::None)?;

    for rules in [10, 2000] {
        foreign::policies(rules).iter().for_each(|(file, text)| write(&folder.join(file), text));
        let imports = ["import cilium.yaml", "import calico.yaml", "import talos.yaml"];
        let figures = time(&folder, imports.map(|command| (command, "20009/tcp")))?;
        table.row(&format!("`import` from Cilium / Calico / Talos, {rules} rules"), figures).print(TARGET);
    }

    let auditor = auditor(lab)?;
    let asking = [("status --state-dir=state", "eth0"), ("suggest --state-dir=state", "rule-999")];
    let figures = time(&auditor.node.folder, [(INIT_TYPHOON, "etcd"), asking[0], asking[1]])?;
    table.row("`init` / `status` / `suggest`", figures).print(TARGET);
    Ok(())
}

/// An agent that has audited a scan of its many rules.
fn auditor(lab: &Lab) -> Result<Contender> {
    let mut contender = Contender::new(lab, Way::Uplink);
    let policy = scale::policy(RULES).replace("\nspec:\n", "\nspec:\n  mode: Audit\n");
    let agent =
        contender.node.agent(Backend::Xdp).with_policy(&policy).with_nodes(&scale::nodes(NODES)).start();
    let sender = &contender.senders[0];
    let frames = contender.frames(sender, &Load::spread(Flooding::Syns).packets[..PACKETS]);
    contender.expecting(PACKETS as u64, || sender.send(&frames))?;
    let report = || agent.launch.run("suggest", &["--output=json".into()]);
    wait_until("the agent has samples", || report().contains("\"sample\""));
    contender.agent = Some(agent);
    Ok(contender)
}

/// In milliseconds.
fn time<const N: usize>(folder: &Path, commands: [(&str, &str); N]) -> Result<[Figure; N]> {
    repeated(ROUNDS, || {
        let mut times = [0.0; N];
        for ((arguments, expected), time) in commands.into_iter().zip(&mut times) {
            let started = Instant::now();
            let output = Command::new(binary()).args(arguments.split(' ')).current_dir(folder).output()?;
            *time = milliseconds(started.elapsed());
            let [out, err] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
            ensure!(
                output.status.success() && out.contains(expected),
                "`{arguments}` lacks {expected:?}: {err}"
            );
        }
        Ok(times)
    })
}
