//! The whole path: many different packets over a veth, as fast as a core can send them.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rolewall_lab::{Backend, EXAMPLE_POLICY, Lab, policy};

use super::contenders::{Contender, Verdict, Way};
use super::loads::{FEW_FLOWS, Flooding, Load, PACKETS, VARIETY};
use super::measure::{Figure, interleaved, joined, on_core, repeated};
use super::policies::{self, EXAMPLE_IPTABLES, EXAMPLE_NFTABLES, TYPHOON_NFTABLES};
use super::process::cpu_time;
use super::table::{Table, Target};

const ROUNDS: usize = 61;
/// The same limit, as it is usually written by hand.
const METER: &str = "
    table inet filter {
        set sources { type ipv4_addr; flags dynamic, timeout; timeout 1h; }
        chain input {
            type filter hook input priority filter
            ct state established,related accept
            tcp dport 6443 ct state new update @sources { ip saddr limit rate over 3/hour burst 3 packets } counter drop
        }
    }";
const EBPF: [Backend; 2] = [Backend::Xdp, Backend::Tc];

pub fn run(lab: &Lab, table: &mut Table) -> Result<()> {
    let syns = Load::syns();
    // Conntrack's hash table is shared by all namespaces. A large contender's flows would slow the
    // peers, so those come last, and one at a time.
    peers(lab, table, &syns)?;
    limits(lab, table)?;
    overlay(lab, table)?;
    two_cores(lab, table, &syns)?;
    from_a_pod(lab, table)?;
    reporting(lab, table, &syns)?;
    typhoon(lab, table, &syns)?;
    large_floods(lab, table)?;
    large(lab, table)
}

fn peers(lab: &Lab, table: &mut Table, syns: &Load) -> Result<()> {
    let node = || Contender::new(lab, Way::Uplink);
    let [xdp, tc] = EBPF.map(|backend| node().rolewall(backend, EXAMPLE_POLICY));
    let (nftables, iptables) = (node().nftables(EXAMPLE_NFTABLES), node().iptables(EXAMPLE_IPTABLES));
    let floors = [Backend::Xdp, Backend::Tc, Backend::Nftables].map(|hook| node().floor(hook, Verdict::Drop));
    let all = [&xdp, &tc, &nftables, &iptables, &floors[0], &floors[1], &floors[2]];
    let [xdp, tc, nftables, iptables, xdp_floor, tc_floor, floor] = time(all.map(|one| (one, syns)))?;
    for (hook, ours) in [("xdp", xdp.above(&xdp_floor)), ("tc", tc.above(&tc_floor))] {
        for (peer, theirs) in [("nftables", &nftables), ("iptables", &iptables)] {
            table
                .row(&format!("`{hook}`, dropped SYNs"), [ours.clone()])
                .against(peer, [theirs.above(&floor)])
                .headline(Some(format!("SYN flood, {hook} backend, against {peer}")))
                .print(Target::AtMost(0.1));
        }
    }
    Ok(())
}

fn limits(lab: &Lab, table: &mut Table) -> Result<()> {
    let (node, syns) = (|| Contender::new(lab, Way::Uplink), Load::syns_from_a_few());
    let policy = policy(&["name: limited, priority: 10, from: [any], ports: [6443/tcp], limit: 3/hour"]);
    let (meter, floor) = (node().nftables(METER), node().floor(Backend::Nftables, Verdict::Drop));
    let use_up_bursts = |contender: &Contender| {
        let sender = &contender.senders[0];
        sender.send(&contender.frames(sender, &syns.packets));
    };
    use_up_bursts(&meter);
    for backend in [Backend::Xdp, Backend::Tc, Backend::Nftables] {
        let (ours, drops) = (node().rolewall(backend, &policy), node().floor(backend, Verdict::Drop));
        use_up_bursts(&ours);
        let [limited, drops, meter, floor] = time([&ours, &drops, &meter, &floor].map(|one| (one, &syns)))?;
        table
            .row(&format!("{}, SYNs past a `limit`", ours.name), [limited.above(&drops)])
            .against("a meter", [meter.above(&floor)])
            .print(if backend == Backend::Nftables { Target::None } else { Target::AtMost(0.2) });
    }
    Ok(())
}

fn overlay(lab: &Lab, table: &mut Table) -> Result<()> {
    for (backend, is_untracked) in EBPF.into_iter().flat_map(|backend| [(backend, false), (backend, true)]) {
        let (mut ours, mut hooks, mut theirs) = (Vec::new(), Vec::new(), Vec::new());
        let node = || match Contender::new(lab, Way::Uplink) {
            node if is_untracked => node.with_untracked_vxlan(),
            node => node,
        };
        let contenders = [
            node().rolewall(backend, EXAMPLE_POLICY),
            node().empty_hooks(backend),
            node().floor(backend, Verdict::Pass),
            node().nftables(EXAMPLE_NFTABLES),
            node().floor(Backend::Nftables, Verdict::Pass),
        ];
        for load in [FEW_FLOWS as usize, VARIETY].map(Load::vxlan) {
            let [rolewall, empty, our_floor, nftables, floor] =
                time(contenders.each_ref().map(|one| (one, &load)))?;
            ours.push(rolewall.above(&our_floor));
            hooks.push(empty.above(&our_floor));
            theirs.push(nftables.above(&floor));
        }
        let (marked, limit) = if is_untracked { (" marked NOTRACK", 1.0) } else { ("", 0.25) };
        let what = format!("`{}`, allowed VXLAN{marked}, 1,024 / 32,768 flows", backend.name());
        table.row(&what, ours).against("nftables", theirs.clone()).print(Target::AtMost(limit));
        if !is_untracked {
            table
                .row("its hooks alone, doing nothing", hooks)
                .against("nftables", theirs)
                .print(Target::None);
        }
    }
    Ok(())
}

fn two_cores(lab: &Lab, table: &mut Table, syns: &Load) -> Result<()> {
    let vxlan = Load::vxlan(FEW_FLOWS as usize);
    for backend in [Backend::Xdp, Backend::Tc, Backend::Nftables] {
        let ways = [Way::TwoUplinks, Way::Uplink];
        let [two, one] = ways.map(|way| Contender::new(lab, way).rolewall(backend, EXAMPLE_POLICY));
        let (mut on_two, mut on_one) = (Vec::new(), Vec::new());
        for load in [syns, &vxlan] {
            let floors = ways.map(|way| Contender::new(lab, way).floor(backend, load.verdict));
            let [two, one, two_floor, one_floor] =
                time([&two, &one, &floors[0], &floors[1]].map(|c| (c, load)))?;
            on_two.push(two.above(&two_floor));
            on_one.push(one.above(&one_floor));
        }
        let what = format!("{}, each of two cores: SYNs / VXLAN", two.name);
        table.row(&what, on_two).against("one core", on_one).print(Target::None);
    }
    Ok(())
}

/// Every backend filters a pod's link in nftables.
fn from_a_pod(lab: &Lab, table: &mut Table) -> Result<()> {
    let node = || Contender::new(lab, Way::Pod);
    let (ours, theirs) = (node().rolewall(Backend::Xdp, EXAMPLE_POLICY), node().nftables(EXAMPLE_NFTABLES));
    let [drops, passes] = [Verdict::Drop, Verdict::Pass].map(|all| node().floor(Backend::Nftables, all));
    let syns = Load::syns_from_pods();
    let dropped = above_floor([&ours, &theirs, &drops].map(|contender| (contender, &syns)))?;
    let allowed = established([&ours, &theirs, &passes])?;
    let (ours, theirs): (Vec<_>, Vec<_>) = [dropped, allowed].into_iter().unzip();
    let what = "`xdp`, from a pod: SYNs / established TCP";
    table.row(what, ours).against("nftables", theirs).print(Target::AtMost(3.0));
    Ok(())
}

/// The features that tell the agent about packets.
fn reporting(lab: &Lab, table: &mut Table, syns: &Load) -> Result<()> {
    let node = || Contender::new(lab, Way::Uplink);
    let mut audited = Load::syns();
    audited.verdict = Verdict::Pass;
    for backend in [Backend::Xdp, Backend::Nftables] {
        let policies = [policies::with_log(), policies::audit_alone(), EXAMPLE_POLICY.into()];
        let [log, audit, plain] = policies.map(|policy| node().rolewall(backend, &policy));
        let [drops, passes] = [Verdict::Drop, Verdict::Pass].map(|all| node().floor(backend, all));
        let [logging, auditing, without, drop_floor, pass_floor] =
            time([(&log, syns), (&audit, &audited), (&plain, syns), (&drops, syns), (&passes, &audited)])?;
        let without = without.above(&drop_floor);
        let what = format!("{}, SYNs with `log` / with Audit alone", plain.name);
        table
            .row(&what, [logging.above(&drop_floor), auditing.above(&pass_floor)])
            .against("without", [without.clone(), without])
            .print(Target::None);
        let shares = [agent_share(&log, syns)?, agent_share(&audit, &audited)?];
        table.row("the agent meanwhile, % of a core", shares).print(Target::None);
    }
    Ok(())
}

fn agent_share(contender: &Contender, load: &Load) -> Result<Figure> {
    let process = &contender.agent.as_ref().context("it has no agent")?.process;
    let flood = Flood::new(contender, load);
    let [share] = repeated(5, || {
        let (started, before) = (Instant::now(), cpu_time(process)?);
        while started.elapsed() < Duration::from_millis(200) {
            flood.round()?;
        }
        Ok([100.0 * (cpu_time(process)? - before).div_duration_f64(started.elapsed())])
    })?;
    Ok(share)
}

fn typhoon(lab: &Lab, table: &mut Table, syns: &Load) -> Result<()> {
    let node = || Contender::new(lab, Way::Uplink);
    let (policy, vxlan) = (policies::typhoon()?, Load::vxlan(FEW_FLOWS as usize));
    let [drops, passes] = [Verdict::Drop, Verdict::Pass].map(|all| node().floor(Backend::Nftables, all));
    for size in ["Typhoon", "Typhoon and large"] {
        let ours = match size {
            "Typhoon" => node().rolewall(Backend::Nftables, &policy),
            _ => node().large_rolewall(Backend::Nftables, &policy)?,
        };
        let theirs = node().nftables(TYPHOON_NFTABLES);
        for (case, (ours, theirs)) in [
            ("dropped SYNs", above_floor([&ours, &theirs, &drops].map(|one| (one, syns)))?),
            ("allowed VXLAN", above_floor([&ours, &theirs, &passes].map(|one| (one, &vxlan)))?),
            ("established TCP", established([&ours, &theirs, &passes])?),
        ] {
            let is_headline = size == "Typhoon" && case == "dropped SYNs";
            table
                .row(&format!("`nftables`, {size}, {case}"), [ours])
                .against("by hand", [theirs])
                .headline(is_headline.then(|| "SYN flood, nftables backend, against rules by hand".into()))
                .print(Target::AtMost(if case == "established TCP" { 3.0 } else { 1.0 }));
        }
    }
    Ok(())
}

fn large_floods(lab: &Lab, table: &mut Table) -> Result<()> {
    let node = || Contender::new(lab, Way::Uplink);
    let (nftables, floor) =
        (node().nftables(EXAMPLE_NFTABLES), node().floor(Backend::Nftables, Verdict::Drop));
    let loads = [Flooding::Syns, Flooding::Acks, Flooding::Datagrams].map(Load::spread);
    for backend in EBPF {
        let (large, drops) =
            (node().large_rolewall(backend, EXAMPLE_POLICY)?, node().floor(backend, Verdict::Drop));
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for load in &loads {
            let [large, drops, nftables, floor] =
                time([&large, &drops, &nftables, &floor].map(|one| (one, load)))?;
            ours.push(large.above(&drops));
            theirs.push(nftables.above(&floor));
        }
        let what = format!("{}, large, dropped SYNs / ACKs / UDP", large.name);
        table.row(&what, ours).against("nftables, small", theirs).print(Target::AtMost(0.1));
    }
    Ok(())
}

fn large(lab: &Lab, table: &mut Table) -> Result<()> {
    let node = || Contender::new(lab, Way::Uplink);
    let (vxlan, answers) = ([true, false].map(Load::spread_vxlan), [true, false].map(Load::answers));
    for backend in [Backend::Xdp, Backend::Tc, Backend::Nftables] {
        let large = node().large_rolewall(backend, EXAMPLE_POLICY)?;
        let small = node().rolewall(backend, EXAMPLE_POLICY).with_flows(FEW_FLOWS)?;
        let passes = node().floor(backend, Verdict::Pass).with_flows(FEW_FLOWS)?;
        for (case, [for_large, for_small]) in
            [("VXLAN from all its Nodes", &vxlan), ("answers to all its flows", &answers)]
        {
            let (ours, theirs) =
                above_floor([(&large, for_large), (&small, for_small), (&passes, for_small)])?;
            table
                .row(&format!("{}, large, {case}", large.name), [ours])
                .against("small", [theirs])
                .print(Target::None);
        }
    }
    Ok(())
}

fn established([ours, theirs, floor]: [&Contender; 3]) -> Result<(Figure, Figure)> {
    let load = Load::established;
    above_floor([(ours, &load(ours)?), (theirs, &load(theirs)?), (floor, &load(floor)?)])
}

/// For two contenders and the floor that they share.
fn above_floor(trials: [(&Contender, &Load); 3]) -> Result<(Figure, Figure)> {
    let [ours, theirs, floor] = time(trials)?;
    Ok((ours.above(&floor), theirs.above(&floor)))
}

/// In nanoseconds a packet, the sender's work included.
fn time<const N: usize>(trials: [(&Contender, &Load); N]) -> Result<[Figure; N]> {
    let floods = trials.map(|(contender, load)| (Flood::new(contender, load), contender.counted()));
    // A flow's first packet costs more than the rest.
    for (flood, _) in floods.iter().filter(|(flood, _)| flood.load.verdict == Verdict::Pass) {
        flood.frames[0].chunks(PACKETS).try_for_each(|_| flood.round().map(drop))?;
    }
    let figures = interleaved(ROUNDS, floods.each_ref(), |(flood, _)| flood.round())?;
    for (Flood { contender, load, sent, .. }, before) in floods {
        let Some((before, after)) = before.zip(contender.counted()) else { continue };
        let expected = if load.is_counted { sent.get() * contender.senders.len() } else { 0 };
        // Closing the connections of an earlier load may add a few.
        let is_right = (after - before).abs_diff(expected as u64) <= 16;
        ensure!(is_right, "{} counted {}, not {expected}", contender.name, after - before);
    }
    Ok(figures)
}

struct Flood<'a> {
    contender: &'a Contender,
    load: &'a Load,
    /// For each sender, whole rounds of them.
    frames: Vec<Vec<Vec<u8>>>,
    /// By each sender.
    sent: Cell<usize>,
}

impl<'a> Flood<'a> {
    fn new(contender: &'a Contender, load: &'a Load) -> Self {
        let length = load.packets.len().next_multiple_of(PACKETS);
        let frames = |sender| {
            let mut frames = contender.frames(sender, &load.packets);
            (0..length - frames.len()).for_each(|index| frames.push(frames[index].clone()));
            frames
        };
        Self { contender, load, frames: contender.senders.iter().map(frames).collect(), sent: Cell::new(0) }
    }

    /// Each sender sends at once, on its own core.
    fn round(&self) -> Result<f64> {
        let senders = &self.contender.senders;
        let start = self.sent.replace(self.sent.get() + PACKETS) % self.frames[0].len();
        let delivered = if self.load.verdict == Verdict::Pass { PACKETS * senders.len() } else { 0 };
        let elapsed: Result<Duration> = self.contender.expecting(delivered as u64, || {
            std::thread::scope(|scope| {
                let threads = senders.iter().zip(&self.frames).enumerate().map(|(core, (sender, frames))| {
                    on_core(scope, core, move || {
                        let started = Instant::now();
                        sender.send(&frames[start..][..PACKETS]);
                        Ok(started.elapsed())
                    })
                });
                threads.collect::<Vec<_>>().into_iter().map(joined).sum()
            })
        })?;
        Ok(elapsed?.as_nanos() as f64 / (PACKETS * senders.len()) as f64)
    }
}
