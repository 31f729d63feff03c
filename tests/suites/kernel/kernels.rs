//! What older kernels limit: the size of a map's value, locked memory, and what a program may do.

use std::time::{Duration, Instant};

use aya::maps::{ArrayOfMaps, Map, MapData, MapInfo, MapType};
use aya::programs::loaded_programs;
use nix::mount::{MsFlags, mount};
use rolewall_lab::packets::{Packet, SYN};
use rolewall_lab::traffic::ip;
use rolewall_lab::*;

on_backends!(a_hundred_thousand_prefixes_are_enforced: xdp = Xdp, tc = Tc);
on_backends!(the_build_for_older_kernels_runs_on_this_one: xdp = Xdp, tc = Tc);

const RELEASE: &str = "/proc/sys/kernel/osrelease";
/// Before Linux 6.0, the most that a map's value can hold.
const LARGEST_VALUE: u32 = 4 << 20;

/// Verifiers differ between builds of one kernel, so a program must stay clear of their limit of a million steps.
#[test]
fn the_programs_leave_the_verifier_room() {
    let scene = Scene::new();
    let agent = scene.node.agent(Backend::Xdp).start();
    agent.wait_for_backend("eth0", Backend::Xdp);
    let ours = loaded_programs().flatten().filter(|program| program.name().starts_with(b"rolewall"));
    let steps: Vec<_> = ours
        .map(|program| (program.name_as_str().map(String::from), program.verified_instruction_count()))
        .collect();
    // Older kernels do not tell the number.
    let has_room = |steps: Option<u32>| steps.map_or(kernel_is_before([5, 16]), |steps| steps < 850_000);
    assert!(steps.len() > 1 && steps.iter().all(|(_, steps)| has_room(*steps)), "{steps:?}");
}

/// The map with the tables that are in force on `eth0`.
fn block(agent: &Agent) -> MapInfo {
    let on_xdp = agent.pinned_link("eth0", "xdp").map(|link| link.program_id());
    let id = on_xdp.unwrap_or_else(|| agent.tc_program("eth0"));
    let program = loaded_programs().flatten().find(|program| program.id() == id).unwrap();
    let holds_maps = |id: &u32| MapInfo::from_id(*id).unwrap().map_type().unwrap() == MapType::ArrayOfMaps;
    let outer = program.map_ids().unwrap().unwrap().into_iter().find(holds_maps).unwrap();
    let outer: ArrayOfMaps<_, MapData> =
        Map::ArrayOfMaps(MapData::from_id(outer).unwrap()).try_into().unwrap();
    outer.get(&0, 0).unwrap().info().unwrap()
}

/// The benchmark's large size.
fn a_hundred_thousand_prefixes_are_enforced(backend: Backend) {
    const PREFIXES: usize = 100_000;
    let scene = Scene::new();
    let policy = scale::enlarged(EXAMPLE_POLICY, 1000, PREFIXES);
    let launch = scene.node.agent(backend).with_policy(&policy).with_nodes(&scale::nodes(5000));
    let (mut agent, started) = (Agent { process: launch.spawn(), launch }, Instant::now());
    // On an emulated processor, this takes longer than the lab usually waits.
    while !agent.is_ready() {
        assert!(!agent.process.has_ended() && started.elapsed() < 10 * PATIENCE, "the agent did not start");
        std::thread::sleep(Duration::from_secs(1));
    }
    agent.wait_for_backend("eth0", backend);
    let block = block(&agent);
    assert!(block.value_size() * block.max_entries() > LARGEST_VALUE, "the tables would fit in one value");

    // These sources lead all over the tables.
    let (wire, mac, mut expected) = (scene.stranger.wire("eth0"), scene.node.mac("eth0"), agent.counts());
    for number in (0..PREFIXES).step_by(199) {
        let (source, list) = (scale::prefix(number).0, number * 10 / PREFIXES);
        let node = ip(CONTROLLER[usize::from(source.is_ipv6())]);
        let packet = Packet::tcp(source, node, [40_000, scale::FIRST_PORT - 1 - list as u16], SYN, &[]);
        wire.send(&packet.frame(mac));
        let series = if list % 2 == 0 { format!("list-{list}/denied") } else { format!("list-{list}") };
        expected.add(&series, 1, packet.bytes().len() as u64);
    }
    agent.assert_counts(&expected, "a SYN from each of 500 prefixes");
    scene.assert_protected();
}

/// RHEL 9 calls itself 5.14, and has a far newer verifier.
fn the_build_for_older_kernels_runs_on_this_one(backend: Backend) {
    let scene = Scene::new();
    let release = scene.node.folder.join("osrelease");
    write(&release, "5.14.0-570.el9\n");
    // Only this thread and its children see it.
    mount(Some(&release), RELEASE, None::<&str>, MsFlags::MS_BIND, None::<&str>).unwrap();
    let agent = scene.node.agent(backend).start();
    agent.wait_for_backend("eth0", backend);

    assert!(block(&agent).max_entries() > 1, "only the main build has its tables in one value");

    scene.assert_protected();
    // ICMP takes the parser's global function.
    assert!(scene.node.pings(OUTSIDER[0], true) && !scene.stranger.pings(CONTROLLER[0], false));
    agent.assert_drops(&[("etcd/source-not-allowed", 2), ("health/source-not-allowed", 1)]);
}

#[test]
fn too_little_locked_memory_is_named_where_it_counts() {
    let scene = Scene::new();
    let mut launch = scene.node.agent(Backend::Auto);
    let script = format!("#!/bin/sh\nulimit -l 1024\nexec {} \"$@\"", binary().display());
    scene.node.sh(&format!("echo '{script}' > limited; chmod +x limited"));
    launch.binary = scene.node.folder.join("limited");
    let agent = launch.start();
    scene.assert_protected();

    let (backend, reason) = agent.placement("eth0").unwrap();
    if kernel_is_before([5, 11]) {
        assert_eq!(backend, "nftables");
        assert!(reason.contains("limit of 1024 KiB") && reason.contains("LimitMEMLOCK=infinity"), "{reason}");
    } else {
        assert_eq!(backend, "tc", "{reason}");
    }
}
