//! The programs alone, by `BPF_PROG_TEST_RUN`: one packet, many times over.

use anyhow::{Context, Result, ensure};
use aya::programs::{SchedClassifier, TestRun, TestRunOptions, Xdp, loaded_programs};
use aya_obj::programs::XdpAttachType;
use rolewall_lab::packets::{ACK, Packet, SYN};
use rolewall_lab::traffic::ip;
use rolewall_lab::{Backend, CONTROLLER, EXAMPLE_POLICY, Lab, OUTSIDER, WORKER};

use super::contenders::{Contender, Program, VXLAN_PORT, Verdict, Way};
use super::measure::{Figure, interleaved};
use super::policies;
use super::table::{Table, Target};

const ROUNDS: usize = 21;
const REPEATS: u32 = 20_000;
const XDP_DROP: u32 = 1;
const TC_DROP: u32 = 2;

/// A kind of packet, in IPv4 and IPv6.
struct Case {
    name: &'static str,
    verdict: Verdict,
    packets: [Packet; 2],
}

/// A program, and the verdict that it must give.
#[derive(Clone, Copy)]
struct Run<'a>(&'a Contender, Verdict);

/// For one hook.
struct Floors([Contender; 2]);

impl Floors {
    fn new(lab: &Lab, backend: Backend) -> Self {
        Self([Verdict::Drop, Verdict::Pass].map(|all| Contender::new(lab, Way::Uplink).floor(backend, all)))
    }

    fn of(&self, verdict: Verdict) -> Run<'_> {
        Run(&self.0[usize::from(verdict == Verdict::Pass)], verdict)
    }
}

fn cases() -> [Case; 5] {
    let case = |name, verdict, from: [&str; 2], packet: fn(_, _) -> Packet| Case {
        name,
        verdict,
        packets: [0, 1].map(|family| packet(ip(from[family]), ip(CONTROLLER[family]))),
    };
    let (drop, pass) = (Verdict::Drop, Verdict::Pass);
    [
        case("dropped SYN", drop, OUTSIDER, |from, to| Packet::tcp(from, to, [50_000, 2379], SYN, &[])),
        case("dropped ACK", drop, OUTSIDER, |from, to| Packet::tcp(from, to, [50_000, 2379], ACK, &[])),
        case("dropped UDP", drop, OUTSIDER, |from, to| Packet::udp(from, to, [50_000, 2379], &[0; 20])),
        case("allowed VXLAN", pass, WORKER, |from, to| Packet::udp(from, to, [50_000, VXLAN_PORT], &[0; 99])),
        case("allowed kubelet", pass, WORKER, |from, to| {
            Packet::tcp(from, to, [50_000, 10250], ACK, &[0; 99])
        }),
    ]
}

pub fn run(lab: &Lab, table: &mut Table) -> Result<()> {
    let node = || Contender::new(lab, Way::Uplink);
    let (filter, xdp, tc) =
        (node().xdp_filter(), Floors::new(lab, Backend::Xdp), Floors::new(lab, Backend::Tc));
    for (backend, floors) in [(Backend::Xdp, &xdp), (Backend::Tc, &tc)] {
        let small = node().rolewall(backend, EXAMPLE_POLICY);
        let large = node().large_rolewall(backend, EXAMPLE_POLICY)?;
        let name = &small.name;
        for Case { name: case, verdict, packets } in &cases() {
            let runs = [(&small, floors), (&large, floors), (&filter, &xdp)]
                .map(|(contender, floors)| [Run(contender, *verdict), floors.of(*verdict)]);
            let [small, large, filter] = compare(packets.iter().map(|packet| (packet, runs)))?;
            let target = match (verdict, backend) {
                (Verdict::Pass, _) => Target::AtMost(0.5),
                (_, Backend::Xdp) => Target::AtMost(0.15),
                _ => Target::AtMost(0.25),
            };
            let is_headline = backend == Backend::Xdp && !case.ends_with("ACK") && !case.ends_with("UDP");
            table
                .row(&format!("{name}, {case}, IPv4 / IPv6"), small.clone())
                .against("xdp-filter", filter)
                .headline(is_headline.then(|| format!("XDP program, {case}, against xdp-filter")))
                .print(target);
            table.row("the same, large", large).against("small", small).print(Target::AtMost(1.25));
        }
        features(lab, table, backend, &small, floors)?;
    }
    egress(lab, table, &tc)
}

/// What each feature adds to the example policy.
fn features(
    lab: &Lab,
    table: &mut Table,
    backend: Backend,
    plain: &Contender,
    floors: &Floors,
) -> Result<()> {
    let node = || Contender::new(lab, Way::Uplink);
    let [syn, _, _, vxlan, kubelet] = &cases();
    for (feature, node, policy, syn_verdict) in [
        ("Audit alone", node(), policies::audit_alone(), Verdict::Pass),
        ("Audit beside Enforce", node(), policies::audit_beside_enforce(), Verdict::Drop),
        ("egress rules", node(), policies::with_egress_rules(), Verdict::Drop),
        ("`log`", node(), policies::with_log(), Verdict::Drop),
        ("beside a tc program", node().beside_a_tc_program(), EXAMPLE_POLICY.into(), Verdict::Drop),
    ] {
        let contender = node.rolewall(backend, &policy);
        let trials = [(syn, syn_verdict), (vxlan, Verdict::Pass), (kubelet, Verdict::Pass)];
        let [with, without] = compare(trials.map(|(case, verdict)| {
            let runs = [Run(&contender, verdict), Run(plain, case.verdict)];
            (&case.packets[0], runs.map(|run| [run, floors.of(run.1)]))
        }))?;
        let what = format!("{}, {feature}: SYN / VXLAN / kubelet", plain.name);
        table.row(&what, with).against("without", without).print(Target::None);
    }
    Ok(())
}

/// Both eBPF backends have the same program on tc egress.
fn egress(lab: &Lab, table: &mut Table, floors: &Floors) -> Result<()> {
    let leaving = |policy: &str| -> Result<_> {
        let mut contender = Contender::new(lab, Way::Uplink).rolewall(Backend::Tc, policy);
        let link = contender.agent.as_ref().and_then(|agent| agent.pinned_link("eth0", "out"));
        contender.program = Some(Program::Tc(link.context("the benchmark needs tcx")?.program_id()));
        Ok(contender)
    };
    let contenders = [leaving(&policies::with_egress_rules())?, leaving(EXAMPLE_POLICY)?];
    let (from, to) = (ip(CONTROLLER[0]), ip(WORKER[0]));
    let packets = [
        Packet::tcp(from, to, [50_000, 10250], SYN, &[]),
        Packet::udp(from, to, [50_000, VXLAN_PORT], &[0; 99]),
        Packet::tcp(from, to, [10250, 50_000], ACK, &[0; 99]),
    ];
    let runs =
        contenders.each_ref().map(|contender| [Run(contender, Verdict::Pass), floors.of(Verdict::Pass)]);
    let [with, without] = compare(packets.iter().map(|packet| (packet, runs)))?;
    let what = "egress program, with egress rules: SYN / VXLAN / kubelet's answer";
    table.row(what, with).against("without", without).print(Target::None);
    Ok(())
}

/// A trial is a packet and, for each contender, a run and its floor. Returns each contender's cost above
/// its floor in each trial.
fn compare<'a, const N: usize>(
    trials: impl IntoIterator<Item = (&'a Packet, [[Run<'a>; 2]; N])>,
) -> Result<[Vec<Figure>; N]> {
    let mut costs = std::array::from_fn(|_| Vec::new());
    for (packet, runs) in trials {
        let timers = runs.iter().flatten().map(|&run| Timer::new(run, packet)).collect::<Result<Vec<_>>>()?;
        let pairs: [_; N] = std::array::from_fn(|index| (&timers[2 * index], &timers[2 * index + 1]));
        let figures = interleaved(ROUNDS, pairs, |(run, floor)| Ok(run.time()? - floor.time()?))?;
        costs.iter_mut().zip(figures).for_each(|(costs, figure)| costs.push(figure));
    }
    Ok(costs)
}

struct Timer<'a> {
    run: Run<'a>,
    packet: &'a Packet,
    frame: Vec<u8>,
    /// The start of `xdp_md` or `__sk_buff`, as far as the link that the packet came by.
    context: Vec<u8>,
    program: Loaded,
}

enum Loaded {
    Xdp(Xdp),
    Tc(SchedClassifier),
}

impl<'a> Timer<'a> {
    fn new(run @ Run(contender, _): Run<'a>, packet: &'a Packet) -> Result<Self> {
        let (frame, link) = (packet.frame(contender.node.mac("eth0")), contender.node.index("eth0"));
        let program @ (Program::Xdp(id) | Program::Tc(id)) =
            contender.program.context("it has no program")?;
        let info = loaded_programs().flatten().find(|info| info.id() == id).context("its program is gone")?;
        let (program, context) = match program {
            Program::Xdp(_) => (
                Loaded::Xdp(Xdp::from_program_info(info, "".into(), XdpAttachType::Interface)?),
                vec![0, frame.len() as u32, 0, link],
            ),
            Program::Tc(_) => (
                Loaded::Tc(SchedClassifier::from_program_info(info, "".into())?),
                [vec![0; 10], vec![link]].concat(),
            ),
        };
        Ok(Self {
            run,
            packet,
            frame,
            context: context.into_iter().flat_map(u32::to_ne_bytes).collect(),
            program,
        })
    }

    /// In nanoseconds a packet.
    fn time(&self) -> Result<f64> {
        let Run(contender, verdict) = self.run;
        let options = TestRunOptions {
            data_in: Some(&self.frame),
            ctx_in: Some(&self.context),
            repeat: REPEATS,
            ..TestRunOptions::new()
        };
        let (result, drop) = contender.node.enter(|| match &self.program {
            Loaded::Xdp(program) => (program.test_run(options), XDP_DROP),
            Loaded::Tc(program) => (program.test_run(options), TC_DROP),
        });
        let result = result?;
        let is_right = (result.return_value == drop) == (verdict == Verdict::Drop);
        ensure!(is_right, "{} did not {verdict:?} {:?}", contender.name, self.packet);
        Ok(result.duration.as_nanos() as f64)
    }
}
