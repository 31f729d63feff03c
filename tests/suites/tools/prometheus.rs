use rolewall_lab::*;

#[test]
fn prometheus_shows_a_workers_drop_under_etcd() {
    const AWKWARD: &str = r#"a "quoted\" ünïcode} name"#;
    let Scene { lab, node, friend, .. } = &Scene::new();
    let worker = lab.machine("worker", WORKER);
    let agent = node
        .agent(Backend::Auto)
        .with_rules(&[&format!("name: '{AWKWARD}', from: [], ports: [1/tcp]")])
        .start();
    friend.dial(node, CONTROLLER[0], 2379).assert_open();
    worker.dial(node, CONTROLLER[0], 2379).assert_closed();
    worker.dial(node, CONTROLLER[0], 1).assert_closed();

    // From another host, through the policy's own rule for the port.
    let config = format!(
        "scrape_configs: [{{job_name: rolewall, scrape_interval: 1s, static_configs: [{{targets: ['{}:9790']}}]}}]",
        CONTROLLER[0]
    );
    write(&worker.folder.join("prometheus.yml"), config);
    let _prometheus = worker.spawn([
        "prometheus",
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        "--web.listen-address=127.0.0.1:9090",
    ]);
    let mut found = Vec::new();
    wait_until("Prometheus has scraped the agent", || {
        found = worker.query_prometheus("rolewall_dropped_packets_total > 0");
        !found.is_empty()
    });
    let mut found: Vec<_> = found
        .iter()
        .map(|s| {
            [&s["metric"]["rule"], &s["metric"]["reason"], &s["value"][1]].map(|text| text.as_str().unwrap())
        })
        .collect();
    found.sort_unstable();
    assert_eq!(found, [[AWKWARD, "source-not-allowed", "1"], ["etcd", "source-not-allowed", "1"]]);

    write(&node.folder.join("metrics"), agent.get("/metrics").unwrap().1);
    assert_eq!(node.sh("promtool check metrics < metrics 2>&1"), "");
}
