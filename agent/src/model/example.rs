//! The desired state of the example's controller, for tests.

use rolewall_datapath::layout::Timeouts;
use rolewall_policy::cluster::{Identity, Snapshot, parse_nodes};
use rolewall_policy::diagnostic::Source;
use rolewall_sources::policies::Policies;

use super::compiled::Compiled;
use super::desired::Desired;
use super::link::Link;
use super::turn::Turn;
use super::uplinks::{AttachPoint, Uplinks};

pub const MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
pub const LINK_INDEX: u32 = 2;
pub const TIMEOUTS: Timeouts =
    Timeouts { tcp: 1000, tcp_transient: 100, udp: 100, sctp: 100, icmp: 30, other: 100 };

pub fn desired() -> Desired {
    let source = |text: &str| Source { name: "example".into(), text: text.into() };
    let policies = Policies::parse([source(include_str!("../../../examples/policy.yaml"))]).unwrap();
    let (nodes, _) = parse_nodes(&source(include_str!("../../../examples/nodes.yaml"))).unwrap();
    let identity = Identity::from(&nodes[0]);
    let Compiled { plan, without_members, fingerprint, .. } =
        Compiled::new(&policies.into(), &Snapshot::of_nodes(nodes).into(), &identity).unwrap();
    let link = Link { index: LINK_INDEX, name: "eth0".into(), is_up: true, ..Link::default() };
    let attach_point = AttachPoint {
        link: link.clone(),
        mac: Some(MAC),
        ip_link: link.clone(),
        ip_links_of_vlans: [].into(),
        members: Vec::new(),
        uppers: Vec::new(),
        vlans: Vec::new(),
        is_shared: false,
        is_switch_port: false,
    };
    Desired {
        plan,
        without_members,
        enforcing: Vec::new(),
        uplinks: Uplinks { attach_points: vec![attach_point], filtered: vec![link], ..Uplinks::default() },
        own_addresses: identity.addresses,
        timeouts: TIMEOUTS,
        overlay_ports: [8472].into(),
        labelled_backend: None,
        turn: Turn::AtOnce,
        is_monitored: false,
        fingerprint,
    }
}
