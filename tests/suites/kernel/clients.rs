//! HTTP clients that are slow, or many.

use std::io::Write;
use std::net::TcpStream;

use rolewall_lab::traffic::at;
use rolewall_lab::*;

const CLIENTS: usize = 2100;
/// Room for the agent's own descriptors, and for a few dozen clients.
const DESCRIPTORS: usize = 192;
const SCRAPE: &str = "GET /metrics HTTP/1.1\r\nHost: node\r\n\r\n";

fn descriptors(agent: &Agent) -> usize {
    std::fs::read_dir(format!("/proc/{}/fd", agent.process.id())).unwrap().count()
}

#[test]
fn a_crowd_of_slow_clients_holds_up_nothing() {
    let scene = Scene::new();
    let Scene { node, friend, stranger, .. } = &scene;
    // So that a scrape fits in no socket's buffer.
    let large = scale::policy(2000);
    let agent = node.agent(Backend::Auto).with_policy(&large).start();
    node.sh(&format!("prlimit --pid {} --nofile={DESCRIPTORS}", agent.process.id()));
    node.sh(&format!("prlimit --pid {} --nofile=$(ulimit -Hn):", std::process::id()));

    let (at_rest, mut crowd) = (descriptors(&agent), Vec::new());
    let mut gather = |count| {
        for request in ["", &SCRAPE[..20], SCRAPE].iter().cycle().take(count) {
            let mut stream = friend.enter(|| TcpStream::connect(at(CONTROLLER[0], 9790))).unwrap();
            // It may have been turned out already.
            let _ = stream.write_all(request.as_bytes());
            crowd.push(stream);
            assert!(descriptors(&agent) < at_rest + 100);
        }
    };
    gather(CLIENTS / 2);
    write(&agent.launch.policy, large + "    - {name: new, from: [any], ports: [7000/udp]}\n");
    gather(CLIENTS / 2);

    assert!(agent.is_ready());
    wait_until("the new policy is in force", || agent.get("/metrics").unwrap().1.contains("rule=\"new\""));
    stranger.udp("0.0.0.0", 0).assert_reaches(&node.udp(CONTROLLER[0], 7000), at(CONTROLLER[0], 7000));
    assert_eq!(agent.counts().packets("new"), 1, "a scrape is never older than its request");
    wait_until("the crowd is timed out", || {
        node.sh("ss -Htn state connected sport 9790 dst 10.20.0.2").is_empty()
    });
}
