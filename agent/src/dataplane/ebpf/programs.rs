//! Loading the programs, and giving them their tables.

use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::LazyLock;

use anyhow::{Context, Result, anyhow};
use aya::maps::MapData;
use aya::programs::{Program, ProgramError, ProgramInfo, SchedClassifier, Xdp};
use aya::{Ebpf, EbpfLoader};
use aya_obj::programs::XdpAttachType;

use super::pins::Pins;
use super::sys::RawArray;
use super::{access, counters, flows, kept, kernel, lease, samples};

const NEEDS: &str = "eBPF needs Linux 5.10, CAP_BPF, CAP_PERFMON and CAP_NET_ADMIN";
const TABLES: (&str, &str) = ("TABLES", "tables");
const IS_OFF: (&str, &str) = ("IS_OFF", "off_switch");
const LIMITS: (&str, &str) = ("LIMITS", "limits_v1");
pub const MAPS: [(&str, &str); 4] = [TABLES, IS_OFF, LIMITS, lease::MAP];
/// Growing past a capacity means loading the programs again, so the block starts with room to spare.
const MIN_CAPACITY: usize = 256 << 10;

/// The mask for each capacity, by its logarithm. The loader borrows one for as long as it lives.
static OFFSET_MASKS: LazyLock<[u32; 33]> =
    LazyLock::new(|| std::array::from_fn(|bits| ((1_u64 << bits) - 1) as u32));

/// Each new loader reads the kernel's BTF, which is larger than the rest of our heap. The programs need none of it, so
/// keep the loader for later loads.
pub fn loader() -> EbpfLoader<'static> {
    let mut loader = EbpfLoader::new();
    loader.btf(None);
    loader
}

pub struct Programs {
    pins: Pins,
    object: Ebpf,
    /// Holds the block in force.
    tables: RawArray,
    digest: u64,
    capacity: usize,
}

impl Programs {
    /// Reuses the pinned programs, if they are this release's and have room for `block`. Any other program
    /// goes to the verifier when it is first asked for.
    pub fn load(loader: &mut EbpfLoader<'_>, pins: &Pins, block: Vec<u64>, exact_flows: u32) -> Result<Self> {
        let (size, digest) = (size_of_val(&block[..]), digest(&block));
        let made_of = || kept::digest(pins, kernel::object(), pinned_maps().map(|(_, pin)| pin));
        let kept_capacity = made_of().map(|made_of| kept::capacity(pins, made_of)).transpose()?.flatten();
        let (tables, capacity) = match kept_capacity.filter(|&capacity| size <= capacity) {
            Some(capacity) => {
                let tables =
                    RawArray::pinned_at(&pins.path(TABLES.1)).context("cannot open the map of tables")?;
                point(&tables, &upload(block, capacity)?)?;
                (tables, capacity)
            }
            None => {
                let capacity = size.next_power_of_two().max(MIN_CAPACITY);
                (start_afresh(pins, &upload(block, capacity)?)?, capacity)
            }
        };

        loader
            .override_global("OFFSET_MASK", &OFFSET_MASKS[capacity.ilog2() as usize], true)
            .map_max_entries(flows::EXACT_TABLE.0, exact_flows);
        for (map, pin) in pinned_maps() {
            loader.map_pin_path(map, pins.path(pin));
        }
        let object =
            loader.load(kernel::object()).with_context(|| format!("cannot create the maps; {NEEDS}"))?;
        kept::mark(pins, made_of().context("the maps' pins were removed")?, capacity)?;
        Ok(Self { pins: pins.clone(), object, tables, digest, capacity })
    }

    pub fn has_room_for(&self, block: &[u64]) -> bool {
        size_of_val(block) <= self.capacity
    }

    /// Puts `block` in force. When this returns, no packet is using the previous block.
    pub fn switch(&mut self, block: Vec<u64>) -> Result<()> {
        let digest = digest(&block);
        if digest != self.digest {
            point(&self.tables, &upload(block, self.capacity)?)?;
            self.digest = digest;
        }
        Ok(())
    }

    pub fn xdp(&mut self, name: &str) -> Result<&mut Xdp> {
        let (program, pin) = self.program(name)?;
        let program: &mut Xdp = program.try_into()?;
        if program.fd().is_err() && pin.exists() {
            *program = Xdp::from_pin(&pin, XdpAttachType::Interface)?;
        } else if program.fd().is_err() {
            program.load().map_err(refusal)?;
            log_effort(&program.info()?);
        }
        if !pin.exists() {
            program.pin(pin)?;
        }
        Ok(program)
    }

    pub fn classifier(&mut self, name: &str) -> Result<&mut SchedClassifier> {
        let (program, pin) = self.program(name)?;
        let program: &mut SchedClassifier = program.try_into()?;
        if program.fd().is_err() && pin.exists() {
            *program = SchedClassifier::from_pin(&pin)?;
        } else if program.fd().is_err() {
            program.load().map_err(refusal)?;
            log_effort(&program.info()?);
        }
        if !pin.exists() {
            program.pin(pin)?;
        }
        Ok(program)
    }

    fn program(&mut self, name: &str) -> Result<(&mut Program, PathBuf)> {
        let found = self.object.program_mut(name).zip(kept::path(&self.pins, name));
        found.with_context(|| format!("this build has no program {name}"))
    }
}

/// Each map that outlives the programs: its name in them, and its pin.
fn pinned_maps() -> impl Iterator<Item = (&'static str, &'static str)> {
    MAPS.into_iter().chain([counters::MAP, samples::MAP]).chain(flows::MAPS)
}

/// Makes way for new programs, and returns their map of tables, which holds `block`.
fn start_afresh(pins: &Pins, block: &RawArray) -> Result<RawArray> {
    let tables =
        RawArray::of_arrays(kernel::table_slots(), block).context("cannot create the map of tables")?;
    point(&tables, block)?;
    kept::forget_all(pins)?;
    // A pin is the only way to hand aya a map. Earlier programs keep theirs without one.
    pins.remove(TABLES.1)?;
    MapData::from_fd(tables.fd.try_clone()?)?.pin(pins.path(TABLES.1))?;
    // Programs that were switched off stay so.
    if are_off(pins)? {
        pins.remove(IS_OFF.1)?;
    }
    Ok(tables)
}

/// Makes the programs on all hooks pass everything, in one step and whichever agents loaded them. They are
/// detached one by one, and either direction's program would drop answers without the other's.
pub fn switch_off(pins: &Pins) -> Result<()> {
    pins.open_word(IS_OFF.1)?
        .map_or(Ok(()), |mut switch| switch.set(0, 1, 0).context("cannot switch the programs off"))
}

pub fn exist(pins: &Pins) -> bool {
    pins.path(TABLES.1).exists()
}

pub fn are_off(pins: &Pins) -> Result<bool> {
    Ok(pins
        .open_word(IS_OFF.1)?
        .map(|switch| switch.get(&0, 0))
        .transpose()?
        .is_some_and(|is_off| is_off != 0))
}

fn digest(block: &[u64]) -> u64 {
    xxhash_rust::xxh3::xxh3_64(bytemuck::cast_slice(block))
}

fn log_effort(program: &ProgramInfo) {
    tracing::debug!(
        program = program.name_as_str(),
        steps = program.verified_instruction_count(),
        "verified"
    );
}

fn upload(block: Vec<u64>, capacity: usize) -> Result<RawArray> {
    let array = kernel::block_map(bytemuck::cast_slice(&block), capacity);
    array.with_context(|| format!("cannot create a table of {} KiB; {NEEDS}", capacity >> 10))
}

/// Points each slot of `tables` at a block. Each store returns once the packets that began
/// before it are done.
fn point(tables: &RawArray, at: &RawArray) -> Result<()> {
    let store = |slot| tables.store(slot, &at.fd.as_raw_fd().to_ne_bytes());
    (0..kernel::table_slots()).try_for_each(store).context("cannot switch to the new tables")
}

/// The verifier's log is long, and only its end says what was wrong.
fn refusal(error: ProgramError) -> anyhow::Error {
    let ProgramError::LoadError { io_error, verifier_log } = error else { return error.into() };
    let log = verifier_log.to_string();
    tracing::debug!("the verifier's log:\n{log}");
    let cause = log.lines().rfind(|line| {
        !["processed", "verification", "stack depth", "subprog"].iter().any(|s| line.starts_with(s))
    });
    let cause = cause.map(|cause| format!(" ({cause})")).unwrap_or_default();
    access::explain_refusal(
        anyhow!(io_error).context(format!("the kernel refused the program{cause}; {NEEDS}")),
    )
}
