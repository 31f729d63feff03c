//! Traffic that never stops, to show that nothing leaks or is lost while something else goes on.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::traffic::{Connection, Datagrams, at};
use crate::{CONTROLLER, OUTSIDER, Scene};

/// For the controller's policy. The stranger's datagrams to [`CLOSED`] are charged to the first rule.
pub const RULES: [&str; 2] =
    ["name: probe, from: [controller], ports: [7001/udp]", "name: open, from: [any], ports: [7000/udp]"];
pub const DROPS: &str = "probe/source-not-allowed";
const OPEN: u16 = 7000;
const CLOSED: u16 = 7001;

#[derive(Clone, Copy, Debug, Default)]
pub struct Probes {
    pub all: u64,
    pub to_closed_port: u64,
}

struct Family {
    own: &'static str,
    outside: &'static str,
    client: Datagrams,
    open: Datagrams,
    closed: Datagrams,
    resolver: Datagrams,
    connections: [Connection; 2],
}

impl Scene {
    /// Runs `action` while another thread probes, in both families: a closed port, an open port that
    /// answers, new flows of the node's, and a connection each way. No datagram is sent twice.
    pub fn while_probing(&self, pause: Duration, action: impl FnOnce()) -> Probes {
        let Self { node, stranger, .. } = self;
        let families =
            [0, 1].map(|family| (CONTROLLER[family], OUTSIDER[family])).map(|(own, outside)| Family {
                own,
                outside,
                client: stranger.udp(outside, 0),
                open: node.udp(own, OPEN),
                closed: node.udp(own, CLOSED),
                resolver: stranger.udp(outside, 53),
                connections: [
                    stranger.dial(node, own, 6443).open(),
                    node.dial(stranger, outside, 443).open(),
                ],
            });
        let is_over = AtomicBool::new(false);
        let probes = std::thread::scope(|scope| {
            let prober = scope.spawn(|| {
                let mut probes = Probes::default();
                for family in families.iter().cycle().take_while(|_| !is_over.load(Ordering::Relaxed)) {
                    let Family { own, outside, client, open, resolver, connections, .. } = family;
                    client.send(b"leak", at(own, CLOSED));
                    open.assert_reaches(client, client.assert_reaches(open, at(own, OPEN)));
                    let asker = node.udp(own, 0);
                    resolver.assert_reaches(&asker, asker.assert_reaches(resolver, at(outside, 53)));
                    connections.iter().for_each(Connection::assert_alive);
                    probes = Probes { all: probes.all + 9, to_closed_port: probes.to_closed_port + 1 };
                    std::thread::sleep(pause);
                }
                probes
            });
            // The prober must end even if the action panics.
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(action));
            is_over.store(true, Ordering::Relaxed);
            outcome.and(prober.join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        });
        assert!(
            families.iter().all(|family| family.closed.receive(false).is_none()),
            "a denied datagram got in"
        );
        probes
    }
}
