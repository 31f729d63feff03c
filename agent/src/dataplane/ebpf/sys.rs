//! The few `bpf(2)` commands that aya lacks, or only offers with CAP_SYS_ADMIN.

#![expect(unsafe_code, reason = "a system call that takes pointers")]

use std::ffi::CString;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::{io, ptr};

use aya::maps::{MapData, MapType};
use bytemuck::Pod;

const MAP_CREATE: i32 = 0;
const MAP_UPDATE_ELEM: i32 = 2;
const OBJ_PIN: i32 = 6;
const OBJ_GET: i32 = 7;
const OBJ_GET_INFO_BY_FD: i32 = 15;
const PROG_QUERY: i32 = 16;
const MAP_LOOKUP_BATCH: i32 = 24;
const LINK_DETACH: i32 = 34;
const MAP_TYPE_ARRAY: u32 = 2;
const MAP_TYPE_ARRAY_OF_MAPS: u32 = 12;
const F_MMAPABLE: u32 = 1 << 10;
pub const TCX_INGRESS: u32 = 46;
pub const TCX_EGRESS: u32 = 47;
const MAX_TCX_PROGRAMS: usize = 64;
const ENTRIES_IN_A_BATCH: usize = 256;

/// `union bpf_attr`, as 64-bit words. The kernel writes results past the fields that it reads.
type Attributes = [u64; 12];

fn attributes(words: &[u64]) -> Attributes {
    std::array::from_fn(|index| words.get(index).copied().unwrap_or(0))
}

/// Two 32-bit fields that share a word.
fn pair(first: u32, second: u32) -> u64 {
    bytemuck::cast([first, second])
}

fn number(fd: BorrowedFd<'_>) -> u32 {
    fd.as_raw_fd() as u32
}

/// # Safety
/// Each address in `attributes` must lead to as much memory as `command` will use.
unsafe fn bpf(command: i32, attributes: &mut Attributes) -> io::Result<i32> {
    // SAFETY: the size is that of `attributes`, and the caller vouches for the rest.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, command, attributes.as_mut_ptr(), size_of::<Attributes>()) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) }
}

/// An array map whose values' size is only known at run time.
pub struct Cell {
    pub fd: OwnedFd,
    size: usize,
}

impl Cell {
    /// Makes an array of `count` values of `size` bytes, which is a multiple of 8. The first
    /// values begin with `starts`, and the rest is zeros. They are written through a mapping,
    /// since `store` takes two more copies.
    pub fn of_values(count: u32, size: usize, starts: &[&[u8]]) -> io::Result<Self> {
        assert!(starts.len() <= count as usize && size.is_multiple_of(8));
        let cell = Self::create(MAP_TYPE_ARRAY, count, size, F_MMAPABLE, 0)?;
        let Some((last, others)) = starts.split_last() else { return Ok(cell) };
        let length = others.len() * size + last.len();
        let (access, fd) = (libc::PROT_READ | libc::PROT_WRITE, cell.fd.as_raw_fd());
        // SAFETY: the mapping is new, is `length` bytes long, and is not used after it is removed.
        unsafe {
            let mapping =
                libc::mmap(ptr::null_mut(), length, access, libc::MAP_SHARED | libc::MAP_POPULATE, fd, 0);
            if mapping == libc::MAP_FAILED {
                return Err(io::Error::last_os_error());
            }
            let values = std::slice::from_raw_parts_mut(mapping.cast::<u8>(), length);
            for (value, start) in values.chunks_mut(size).zip(starts) {
                value[..start.len()].copy_from_slice(start);
            }
            libc::munmap(mapping, length);
        }
        Ok(cell)
    }

    /// Makes an array that can hold `count` cells of the same shape as `like`.
    pub fn of_cells(count: u32, like: &Self) -> io::Result<Self> {
        Self::create(MAP_TYPE_ARRAY_OF_MAPS, count, size_of::<u32>(), 0, like.fd.as_raw_fd() as u32)
    }

    /// Opens a pinned array that [`Self::of_cells`] has made.
    pub fn pinned_at(path: &Path) -> io::Result<Self> {
        Ok(Self { fd: open_pin(path)?, size: size_of::<u32>() })
    }

    fn create(kind: u32, count: u32, size: usize, flags: u32, inner: u32) -> io::Result<Self> {
        let value_size = u32::try_from(size).map_err(io::Error::other)?;
        let mut attributes = attributes(&[pair(kind, 4), pair(value_size, count), pair(flags, inner)]);
        // SAFETY: there are no addresses, and the result is a descriptor that nothing else owns.
        Ok(Self { fd: unsafe { OwnedFd::from_raw_fd(bpf(MAP_CREATE, &mut attributes)?) }, size })
    }

    pub fn store(&self, key: u32, value: &[u8]) -> io::Result<()> {
        assert_eq!(value.len(), self.size);
        let words = [pair(self.fd.as_raw_fd() as u32, 0), &raw const key as u64, value.as_ptr() as u64];
        // SAFETY: the key and the value are of the sizes that the map was made with.
        unsafe { bpf(MAP_UPDATE_ELEM, &mut attributes(&words)) }.map(drop)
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
        let mut attributes = attributes(&[
            if visited == 0 { 0 } else { position },
            position,
            keys.as_mut_ptr() as u64,
            values.as_mut_ptr() as u64,
            pair(ENTRIES_IN_A_BATCH as u32, number(map.fd().as_fd())),
        ]);
        // SAFETY: there is room for as many entries as we say, and both kinds of map have 32-bit positions.
        let is_last = unless_missing(unsafe { bpf(MAP_LOOKUP_BATCH, &mut attributes) })?.is_none();
        let [count, _]: [u32; 2] = bytemuck::cast(attributes[4]);
        keys.iter()
            .zip(values.chunks(width))
            .take(count as usize)
            .for_each(|(&key, values)| visit(key, values));
        visited = if is_last { wanted } else { visited + count as usize };
    }
    Ok(())
}

pub fn open_pin(path: &Path) -> io::Result<OwnedFd> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the path ends in a zero, and the result is a descriptor that nothing else owns.
    unsafe { Ok(OwnedFd::from_raw_fd(bpf(OBJ_GET, &mut attributes(&[path.as_ptr() as u64]))?)) }
}

pub fn pin(object: BorrowedFd<'_>, path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the path ends in a zero.
    unsafe { bpf(OBJ_PIN, &mut attributes(&[path.as_ptr() as u64, pair(number(object), 0)])) }.map(drop)
}

/// The program of an XDP or tcx link, and the index of its interface, which is 0 once it is detached.
pub fn link_ends(link: BorrowedFd<'_>) -> io::Result<(u32, u32)> {
    let mut info = [0_u32; 6];
    let words = [pair(number(link), size_of_val(&info) as u32), info.as_mut_ptr() as u64];
    // SAFETY: `info` is of the size given.
    unsafe { bpf(OBJ_GET_INFO_BY_FD, &mut attributes(&words)) }?;
    let [_kind, _id, program, _padding, interface, _] = info;
    Ok((program, interface))
}

/// Detaches a link at once. Removing its pin detaches it too, but only some time later.
pub fn detach(link: BorrowedFd<'_>) -> io::Result<()> {
    // SAFETY: there are no addresses.
    unsafe { bpf(LINK_DETACH, &mut attributes(&[pair(number(link), 0)])) }.map(drop)
}

/// The ids of the programs on a tcx hook, in the order that they run.
pub fn tcx_programs(interface: u32, hook: u32) -> io::Result<Vec<u32>> {
    let mut ids = vec![0_u32; MAX_TCX_PROGRAMS];
    let mut attributes =
        attributes(&[pair(interface, hook), 0, ids.as_mut_ptr() as u64, pair(ids.len() as u32, 0)]);
    // SAFETY: `ids` has room for as many as we say.
    unsafe { bpf(PROG_QUERY, &mut attributes) }?;
    let [count, _]: [u32; 2] = bytemuck::cast(attributes[3]);
    ids.truncate(count as usize);
    Ok(ids)
}

pub fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}
