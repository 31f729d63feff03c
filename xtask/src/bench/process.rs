//! What a running agent uses.

use std::collections::BTreeSet;
use std::fs;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use anyhow::{Context, Result};
use aya::maps::{ArrayOfMaps, Map, MapData, MapInfo};
use aya::programs::loaded_programs;
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;
use rolewall_lab::{Agent, Process};

const MIB: f64 = 1024.0 * 1024.0;

pub fn cpu_time(process: &Process) -> Result<Duration> {
    Ok(clock_getcpuclockid(Pid::from_raw(process.id() as i32))?.now()?.into())
}

/// How often its threads have gone to sleep, and so have been woken.
pub fn wake_ups(process: &Process) -> Result<u64> {
    let of_thread = |thread: fs::DirEntry| {
        field(&fs::read_to_string(thread.path().join("status")).ok()?, "voluntary_ctxt_switches:")
    };
    Ok(fs::read_dir(format!("/proc/{}/task", process.id()))?.flatten().filter_map(of_thread).sum())
}

/// In MiB: now, and at most since the last call.
pub fn resident(process: &Process) -> Result<[f64; 2]> {
    let status = fs::read_to_string(format!("/proc/{}/status", process.id()))?;
    fs::write(format!("/proc/{}/clear_refs", process.id()), "5")?;
    let size = |name| Ok::<_, anyhow::Error>(field(&status, name).context(name)? as f64 * 1024.0 / MIB);
    Ok([size("VmRSS:")?, size("VmHWM:")?])
}

/// In MiB: each map that it holds open, has pinned, or uses in a program, and each map inside one.
pub fn kernel_maps(agent: &Agent) -> Result<f64> {
    let paths = |folder| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let open = paths(format!("/proc/{}/fdinfo", agent.process.id()).into());
    let mut ids: BTreeSet<_> =
        open.filter_map(|file| Some(field(&fs::read_to_string(file).ok()?, "map_id:")? as u32)).collect();
    let is_of_a_map = |name: &str| !name.contains("_link_") && !name.contains("_program_");
    let pins = paths(agent.launch.pin_dir.clone()).filter(|pin| is_of_a_map(&pin.to_string_lossy()));
    ids.extend(pins.filter_map(|pin| Some(MapInfo::from_pin(pin).ok()?.id())));
    for link in ["xdp", "in", "out"].into_iter().filter_map(|hook| agent.pinned_link("eth0", hook)) {
        let program = loaded_programs().flatten().find(|program| program.id() == link.program_id());
        ids.extend(program.context("its program is gone")?.map_ids()?.unwrap_or_default());
    }
    ids.extend(ids.iter().filter_map(|&id| inner_map(id)).collect::<Vec<_>>());
    let size = |id| {
        let map = MapData::from_id(id)?;
        let about = fs::read_to_string(format!("/proc/thread-self/fdinfo/{}", map.fd().as_fd().as_raw_fd()))?;
        Ok(field(&about, "memlock:").context("no memlock")? as f64 / MIB)
    };
    ids.into_iter().map(size).sum()
}

fn inner_map(id: u32) -> Option<u32> {
    let outer = Map::from_map_data(MapData::from_id(id).ok()?).ok()?;
    Some(ArrayOfMaps::<_, MapData>::try_from(outer).ok()?.get(&0, 0).ok()?.info().ok()?.id())
}

fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
}
