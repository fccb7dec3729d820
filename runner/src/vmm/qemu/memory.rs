//! The pages that a QEMU guest has changed.
//!
//! Guest RAM is a private mapping of a file, so a page that was written is an anonymous one, and the process's page map
//! tells which those are.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::{FileExt, MetadataExt},
    path::Path,
};

use hotbed_images::layer::BLOCK as PAGE;
use rustix::process::Pid;

const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FROM_FILE: u64 = 1 << 61;
/// Few enough that the copy stays in the CPU's cache.
const PAGES_AT_ONCE: usize = 128;
const ENTRIES_AT_ONCE: u64 = 8192;

/// Writes each page that the process has changed in its mapping of `backing` to `out`, at the page's own offset.
pub(super) fn copy_changed_pages(pid: Pid, backing: &Path, size: u64, out: &File) -> io::Result<()> {
    let process = Path::new("/proc").join(pid.as_raw_nonzero().to_string());
    let maps = fs::read(process.join("maps"))?;
    let base = find_mapping(&String::from_utf8_lossy(&maps), fs::metadata(backing)?.ino(), size)
        .ok_or_else(|| io::Error::other("QEMU has no mapping of the guest's memory file"))?;
    let page_map = File::open(process.join("pagemap"))?;
    out.set_len(size)?;

    let (mut entries, mut pages) = (vec![[0; 8]; ENTRIES_AT_ONCE as usize], vec![0; PAGES_AT_ONCE * PAGE as usize]);
    for start in (0..size).step_by((ENTRIES_AT_ONCE * PAGE) as usize) {
        let entries = &mut entries[..ENTRIES_AT_ONCE.min((size - start) / PAGE) as usize];
        page_map.read_exact_at(entries.as_flattened_mut(), (base + start) / PAGE * 8)?;
        let mut offset = start;
        for run in entries.chunk_by(|a, b| is_changed(*a) == is_changed(*b)).flat_map(|run| run.chunks(PAGES_AT_ONCE)) {
            let pages = &mut pages[..run.len() * PAGE as usize];
            if is_changed(run[0]) {
                read_memory(pid, base + offset, pages)?;
                out.write_all_at(pages, offset)?;
            }
            offset += pages.len() as u64;
        }
    }
    Ok(())
}

/// Reading `/proc/PID/mem` would copy each page twice.
fn read_memory(pid: Pid, address: u64, buf: &mut [u8]) -> io::Result<()> {
    let ours = libc::iovec { iov_base: buf.as_mut_ptr().cast(), iov_len: buf.len() };
    let theirs = libc::iovec { iov_base: std::ptr::without_provenance_mut(address as usize), iov_len: buf.len() };
    // SAFETY: the call writes only to `buf`, within its length. The other address is never used in this process.
    let read = unsafe { libc::process_vm_readv(pid.as_raw_nonzero().get(), &ours, 1, &theirs, 1, 0) };
    match usize::try_from(read) {
        Ok(len) if len == buf.len() => Ok(()),
        Ok(_) => Err(io::ErrorKind::UnexpectedEof.into()),
        Err(_) => Err(io::Error::last_os_error()),
    }
}

fn is_changed(entry: [u8; 8]) -> bool {
    let entry = u64::from_ne_bytes(entry);
    entry & (PRESENT | SWAPPED) != 0 && entry & FROM_FILE == 0
}

/// The address of the writable private mapping of all `size` bytes of a file, from the text of `/proc/PID/maps`.
fn find_mapping(maps: &str, inode: u64, size: u64) -> Option<u64> {
    maps.lines().find_map(|line| {
        let [range, "rw-p", _offset, _device, mapped, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            return None;
        };
        let (start, end) = range.split_once('-')?;
        let (start, end) = (u64::from_str_radix(start, 16).ok()?, u64::from_str_radix(end, 16).ok()?);
        (mapped.parse() == Ok(inode) && end - start == size).then_some(start)
    })
}
