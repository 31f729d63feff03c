//! `cargo xtask demo`. The namespaces and the agents end with this process, however it ends.

use anyhow::{Result, ensure};
use rolewall_lab::{Backend, CONTROLLER, Lab, OUTSIDER, WORKER};

const HOSTS: [(&str, [&str; 2]); 4] = [
    ("controller", CONTROLLER),
    ("worker", WORKER),
    ("outsider", OUTSIDER),
    ("controller-2", rolewall_lab::JOINER),
];

/// From, to, the service, its port, and whether the policy opens it.
const ATTEMPTS: [(usize, usize, &str, u16, bool); 9] = [
    (3, 0, "etcd", 2379, true),
    (1, 0, "etcd", 2379, false),
    (2, 0, "etcd", 2379, false),
    (2, 0, "apiserver", 6443, true),
    (0, 1, "kubelet", 10250, true),
    (2, 1, "kubelet", 10250, false),
    (2, 1, "web", 443, true),
    (2, 1, "redis", 6379, false),
    (1, 2, "web", 443, true),
];

pub fn run() -> Result<()> {
    let lab = Lab::new();
    let hosts = HOSTS.map(|(name, addresses)| lab.machine(name, addresses));
    println!("Running `rolewall agent --policy examples/policy.yaml --nodes examples/nodes.yaml`");
    let agents = [hosts[0].agent(Backend::Xdp).start(), hosts[1].agent(Backend::Auto).start()];
    for agent in &agents {
        let (backend, why) = agent.placement("eth0").unwrap_or_default();
        println!("  on the {}, with the {backend} backend ({why})", agent.launch.host.name);
    }

    println!("\n{:<14}{:<12}{:<17}{:<9}COUNTED UNDER", "FROM", "TO", "PORT", "RESULT");
    for (from, to, service, port, is_open) in ATTEMPTS {
        let counts = || agents.get(to).map(|agent| agent.counts()).unwrap_or_default();
        let before = counts();
        let reached = hosts[from].dial(&hosts[to], HOSTS[to].1[0], port).connect(is_open).is_some();
        let counted = counts().since(&before);
        let counted = counted.0.iter().next().map_or("(replies need no rule)".into(), |(series, count)| {
            format!("{series} +{}", count.packets)
        });
        let (port, result) = (format!("{port} {service}"), if reached { "reached" } else { "dropped" });
        println!("{:<14}{:<12}{port:<17}{result:<9}{counted}", HOSTS[from].0, HOSTS[to].0);
        ensure!(reached == is_open, "that is not what the policy says");
    }

    println!("\nWhat Prometheus would scrape from the controller:");
    for (series, value) in agents[0].metrics().0 {
        if series.starts_with("rolewall_dropped_packets_total") && value > 0.0 {
            println!("{series} {value}");
        }
    }
    Ok(())
}
