//! The programs alone, by `BPF_PROG_TEST_RUN`: one packet, many times over.

use anyhow::{Context, Result, ensure};
use aya::programs::{SchedClassifier, TestRun, TestRunOptions, Xdp, loaded_programs};
use aya_obj::programs::XdpAttachType;
use rolewall_lab::packets::{ACK, Packet, SYN};
use rolewall_lab::traffic::ip;
use rolewall_lab::{CONTROLLER, OUTSIDER, WORKER};

use super::contenders::{Contender, Program, XDP_FILTER};
use super::{Column, report};

const ROUNDS: usize = 21;
const REPEATS: u32 = 200_000;
const XDP_DROP: u32 = 1;
const TC_DROP: u32 = 2;

pub fn run(contenders: &[Contender]) -> Result<()> {
    let (mut dropped, mut allowed) = (Vec::new(), Vec::new());
    for (family, version) in [(0, "v4"), (1, "v6")] {
        let (to, outsider, worker) = (ip(CONTROLLER[family]), ip(OUTSIDER[family]), ip(WORKER[family]));
        dropped.extend([
            (format!("SYN {version}"), Packet::tcp(outsider, to, [40_000, 2379], SYN, &[])),
            (format!("ACK {version}"), Packet::tcp(outsider, to, [40_000, 2379], ACK, &[])),
            (format!("UDP {version}"), Packet::udp(outsider, to, [40_000, 2379], &[0; 20])),
        ]);
        allowed.extend([
            (format!("VXLAN {version}"), Packet::udp(worker, to, [40_000, 8472], &[0; 100])),
            (format!("kubelet {version}"), Packet::tcp(worker, to, [40_000, 10250], ACK, &[0; 100])),
        ]);
    }
    for (title, cases, is_allowed) in
        [("a dropped packet", dropped, false), ("an allowed packet", allowed, true)]
    {
        let rows: Vec<_> = contenders.iter().filter(|c| c.program.is_some() && c.takes(is_allowed)).collect();
        let column = |(title, packet): &(String, Packet)| {
            Column::measure(title, &rows, ROUNDS, |row| time(row, packet, is_allowed))
        };
        let columns = cases.iter().map(column).collect::<Result<Vec<_>>>()?;
        report(&format!("The program alone, {title}"), &rows, &columns, XDP_FILTER);
    }
    Ok(())
}

fn time(contender: &Contender, packet: &Packet, is_allowed: bool) -> Result<f64> {
    let (frame, link) = (packet.frame(contender.node.mac("eth0")), contender.node.index("eth0"));
    let program @ (Program::Xdp(id) | Program::Tc(id)) = contender.program.context("it has no program")?;
    let info = loaded_programs().flatten().find(|info| info.id() == id).context("its program is gone")?;
    // The start of `xdp_md` or `__sk_buff`, as far as the link that the packet came by.
    let context = match program {
        Program::Xdp(_) => vec![0, frame.len() as u32, 0, link],
        Program::Tc(_) => [vec![0; 10], vec![link]].concat(),
    };
    let context: Vec<_> = context.into_iter().flat_map(u32::to_ne_bytes).collect();
    let options = TestRunOptions {
        data_in: Some(&frame),
        ctx_in: Some(&context),
        repeat: REPEATS,
        ..TestRunOptions::new()
    };
    let (result, drop) = contender.node.enter(|| -> Result<_> {
        Ok(match program {
            Program::Xdp(_) => (
                Xdp::from_program_info(info, "".into(), XdpAttachType::Interface)?.test_run(options)?,
                XDP_DROP,
            ),
            Program::Tc(_) => {
                (SchedClassifier::from_program_info(info, "".into())?.test_run(options)?, TC_DROP)
            }
        })
    })?;
    ensure!(
        (result.return_value != drop) == is_allowed,
        "{} gave the wrong verdict on {packet:?}",
        contender.name
    );
    Ok(result.duration.as_nanos() as f64)
}
