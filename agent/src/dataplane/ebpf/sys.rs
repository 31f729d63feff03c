//! The few `bpf(2)` commands that aya lacks, or only offers with CAP_SYS_ADMIN.

#![expect(unsafe_code, reason = "a system call that takes pointers")]

use std::ffi::CString;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::AtomicU8;
use std::{io, mem, ptr};

use aya::maps::{MapData, MapType};
use aya_obj::generated::bpf_attach_type::{BPF_TCX_EGRESS, BPF_TCX_INGRESS};
use aya_obj::generated::bpf_map_type::{self, BPF_MAP_TYPE_ARRAY, BPF_MAP_TYPE_ARRAY_OF_MAPS};
use aya_obj::generated::{BPF_F_MMAPABLE, bpf_attr, bpf_cmd, bpf_link_info};
use bytemuck::Pod;

use super::hook::Side;
use crate::host::unless_missing;

const MAX_TCX_PROGRAMS: usize = 64;
const ENTRIES_IN_A_BATCH: usize = 256;

/// The kernel wants every field that a command does not use to be zero.
fn attributes() -> bpf_attr {
    // SAFETY: all the union's fields are numbers.
    unsafe { mem::zeroed() }
}

fn number(fd: BorrowedFd<'_>) -> u32 {
    fd.as_raw_fd() as u32
}

/// # Safety
/// Each address in `attributes` must lead to as much memory as `command` will use.
unsafe fn bpf(command: bpf_cmd, attributes: &mut bpf_attr) -> io::Result<i32> {
    // SAFETY: the size is that of `attributes`, and the caller vouches for the rest.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, command as u32, &raw mut *attributes, size_of::<bpf_attr>()) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) }
}

/// The start of an array map's values, in our own memory.
pub struct Mapping {
    start: *mut libc::c_void,
    length: usize,
}

impl Mapping {
    pub fn new(map: BorrowedFd<'_>, length: usize) -> io::Result<Self> {
        let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_POPULATE);
        // SAFETY: the kernel chooses the address, so no memory in use is affected.
        match unsafe { libc::mmap(ptr::null_mut(), length, access, flags, map.as_raw_fd(), 0) } {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            start => Ok(Self { start, length }),
        }
    }

    /// The bytes are atomic, as programs may write them meanwhile.
    pub fn bytes(&self) -> &[AtomicU8] {
        // SAFETY: the mapping is `length` bytes long, and lasts as long as `self`.
        unsafe { std::slice::from_raw_parts(self.start.cast(), self.length) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: nothing borrows the mapping any more.
        unsafe { libc::munmap(self.start, self.length) };
    }
}

/// An array map whose values' size is only known at run time.
pub struct RawArray {
    pub fd: OwnedFd,
    size: usize,
}

impl RawArray {
    /// Makes an array of `count` values of `size` bytes, which is a multiple of 8. The first
    /// values begin with `starts`, and the rest is zeros. They are written through a mapping,
    /// since `store` takes two more copies.
    pub fn of_values(count: u32, size: usize, starts: &[&[u8]]) -> io::Result<Self> {
        assert!(starts.len() <= count as usize && size.is_multiple_of(8));
        let array = Self::create(BPF_MAP_TYPE_ARRAY, count, size, BPF_F_MMAPABLE, 0)?;
        let Some((last, others)) = starts.split_last() else { return Ok(array) };
        let length = others.len() * size + last.len();
        let mapping = Mapping::new(array.fd.as_fd(), length)?;
        // SAFETY: the mapping is `length` bytes long, and no program uses the new map yet.
        let values = unsafe { std::slice::from_raw_parts_mut(mapping.start.cast::<u8>(), length) };
        for (value, start) in values.chunks_mut(size).zip(starts) {
            value[..start.len()].copy_from_slice(start);
        }
        Ok(array)
    }

    /// Makes an array that can hold `count` arrays of the same shape as `like`.
    pub fn of_arrays(count: u32, like: &Self) -> io::Result<Self> {
        Self::create(BPF_MAP_TYPE_ARRAY_OF_MAPS, count, size_of::<u32>(), 0, number(like.fd.as_fd()))
    }

    /// Opens a pinned array that [`Self::of_arrays`] has made.
    pub fn pinned_at(path: &Path) -> io::Result<Self> {
        Ok(Self { fd: open_pin(path)?, size: size_of::<u32>() })
    }

    fn create(kind: bpf_map_type, count: u32, size: usize, flags: u32, inner: u32) -> io::Result<Self> {
        let mut attributes = attributes();
        attributes.__bindgen_anon_1.map_type = kind as u32;
        attributes.__bindgen_anon_1.key_size = size_of::<u32>() as u32;
        attributes.__bindgen_anon_1.value_size = u32::try_from(size).map_err(io::Error::other)?;
        attributes.__bindgen_anon_1.max_entries = count;
        attributes.__bindgen_anon_1.map_flags = flags;
        attributes.__bindgen_anon_1.inner_map_fd = inner;
        // SAFETY: there are no addresses, and the result is a descriptor that nothing else owns.
        Ok(Self { fd: unsafe { OwnedFd::from_raw_fd(bpf(bpf_cmd::BPF_MAP_CREATE, &mut attributes)?) }, size })
    }

    pub fn store(&self, key: u32, value: &[u8]) -> io::Result<()> {
        assert_eq!(value.len(), self.size);
        let mut attributes = attributes();
        attributes.__bindgen_anon_2.map_fd = number(self.fd.as_fd());
        attributes.__bindgen_anon_2.key = &raw const key as u64;
        attributes.__bindgen_anon_2.__bindgen_anon_1.value = value.as_ptr() as u64;
        // SAFETY: the key and the value are of the sizes that the map was made with.
        unsafe { bpf(bpf_cmd::BPF_MAP_UPDATE_ELEM, &mut attributes) }.map(drop)
    }
}

pub fn cores() -> io::Result<usize> {
    aya::util::nr_cpus().map_err(|(_, error)| error)
}

/// Visits at least the first `wanted` entries of a hash map or of an array, which has them in order. Each
/// has one value, or one for each core.
pub fn read_entries<K: Pod, V: Pod>(
    map: &MapData,
    wanted: usize,
    mut visit: impl FnMut(K, &[V]),
) -> io::Result<()> {
    let info = map.info().map_err(io::Error::other)?;
    let width = match info.map_type().map_err(io::Error::other)? {
        MapType::Hash => Some(1),
        MapType::PerCpuArray if size_of::<V>().is_multiple_of(8) => Some(cores()?),
        _ => None,
    };
    let fits = [info.key_size(), info.value_size()] == [size_of::<K>() as u32, size_of::<V>() as u32];
    let width = width.filter(|_| fits).ok_or(io::ErrorKind::InvalidInput)?;
    let (mut keys, mut values) =
        (vec![K::zeroed(); ENTRIES_IN_A_BATCH], vec![V::zeroed(); ENTRIES_IN_A_BATCH * width]);
    let (mut position, mut visited) = (0_u32, 0);
    while visited < wanted {
        let position = &raw mut position as u64;
        let mut attributes = attributes();
        attributes.batch.in_batch = if visited == 0 { 0 } else { position };
        attributes.batch.out_batch = position;
        attributes.batch.keys = keys.as_mut_ptr() as u64;
        attributes.batch.values = values.as_mut_ptr() as u64;
        attributes.batch.count = ENTRIES_IN_A_BATCH as u32;
        attributes.batch.map_fd = number(map.fd().as_fd());
        // SAFETY: there is room for as many entries as we say, and both kinds of map have 32-bit positions.
        let (result, count) =
            unsafe { (bpf(bpf_cmd::BPF_MAP_LOOKUP_BATCH, &mut attributes), attributes.batch.count) };
        let is_last = unless_missing(result)?.is_none();
        keys.iter()
            .zip(values.chunks(width))
            .take(count as usize)
            .for_each(|(&key, values)| visit(key, values));
        visited = if is_last { wanted } else { visited + count as usize };
    }
    Ok(())
}

pub fn open_pin(path: &Path) -> io::Result<OwnedFd> {
    let (path, mut attributes) = (CString::new(path.as_os_str().as_bytes())?, attributes());
    attributes.__bindgen_anon_4.pathname = path.as_ptr() as u64;
    // SAFETY: the path ends in a zero, and the result is a descriptor that nothing else owns.
    unsafe { Ok(OwnedFd::from_raw_fd(bpf(bpf_cmd::BPF_OBJ_GET, &mut attributes)?)) }
}

pub fn pin(object: BorrowedFd<'_>, path: &Path) -> io::Result<()> {
    let (path, mut attributes) = (CString::new(path.as_os_str().as_bytes())?, attributes());
    attributes.__bindgen_anon_4.pathname = path.as_ptr() as u64;
    attributes.__bindgen_anon_4.bpf_fd = number(object);
    // SAFETY: the path ends in a zero.
    unsafe { bpf(bpf_cmd::BPF_OBJ_PIN, &mut attributes) }.map(drop)
}

/// The program of an XDP or tcx link, and the index of its interface, which is 0 once it is detached.
pub fn link_ends(link: BorrowedFd<'_>) -> io::Result<(u32, u32)> {
    let mut attributes = attributes();
    attributes.info.bpf_fd = number(link);
    attributes.info.info_len = size_of::<bpf_link_info>() as u32;
    // SAFETY: `info` is all numbers and of the size given. Both kinds of link have the index in the same place.
    unsafe {
        let mut info: bpf_link_info = mem::zeroed();
        attributes.info.info = &raw mut info as u64;
        bpf(bpf_cmd::BPF_OBJ_GET_INFO_BY_FD, &mut attributes)?;
        Ok((info.prog_id, info.__bindgen_anon_1.xdp.ifindex))
    }
}

/// Detaches a link at once. Removing its pin detaches it too, but only some time later.
pub fn detach(link: BorrowedFd<'_>) -> io::Result<()> {
    let mut attributes = attributes();
    attributes.link_detach.link_fd = number(link);
    // SAFETY: there are no addresses.
    unsafe { bpf(bpf_cmd::BPF_LINK_DETACH, &mut attributes) }.map(drop)
}

/// The ids of the programs on a tcx hook, in the order that they run.
pub fn tcx_programs(interface: u32, side: Side) -> io::Result<Vec<u32>> {
    let (mut ids, mut attributes) = (vec![0_u32; MAX_TCX_PROGRAMS], attributes());
    attributes.query.__bindgen_anon_1.target_ifindex = interface;
    attributes.query.attach_type =
        if side == Side::Ingress { BPF_TCX_INGRESS } else { BPF_TCX_EGRESS } as u32;
    attributes.query.prog_ids = ids.as_mut_ptr() as u64;
    attributes.query.__bindgen_anon_2.count = ids.len() as u32;
    // SAFETY: `ids` has room for as many as we say.
    unsafe {
        bpf(bpf_cmd::BPF_PROG_QUERY, &mut attributes)?;
        ids.truncate(attributes.query.__bindgen_anon_2.count as usize);
    }
    Ok(ids)
}
