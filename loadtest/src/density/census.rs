//! The host memory that a node takes, as the kernel tells it.

use std::{
    collections::HashSet,
    fs::{self, File},
    io::{self, Seek, SeekFrom},
    os::{
        fd::AsRawFd,
        unix::fs::{FileTypeExt, MetadataExt},
    },
    path::{Path, PathBuf},
};

use anyhow::Context;
use hotbed_protocol::node::NodeMemory;
use serde::{Deserialize, Serialize};

const PAGE: usize = 4096;
const SYS_CACHESTAT: libc::c_long = 451;
/// What the kernel holds for itself and cannot drop. Its stacks are among what it has vmalloc'ed.
const KERNEL: [&str; 5] = ["SUnreclaim", "PageTables", "SecPageTables", "VmallocUsed", "Percpu"];

/// Sizes in MiB. No page is in two of them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Census {
    /// The VMMs' anonymous memory, which holds every page that their guests have written.
    pub(super) vmms: f64,
    /// The same for the runner's process, which under `hotbed up` has the other roles too, and for its egress proxies.
    pub(super) runner: f64,
    pub(super) store: f64,
    /// The page cache of the VMMs' programs, disks and memory files.
    pub(super) vm_cache: f64,
    /// The page cache of the layers, the writable ones included.
    pub(super) layer_cache: f64,
    /// Of the whole host, so only a difference on a quiet one means anything.
    pub(super) kernel: f64,
}

impl Census {
    /// It blocks.
    pub(super) fn take(node: &NodeMemory, data_dir: &Path) -> anyhow::Result<Self> {
        let mut seen = HashSet::new();
        let mut cached = |paths: Vec<PathBuf>| paths.iter().filter_map(|path| cached_mib(path, &mut seen).ok()).sum();
        let layer_cache = cached(entries(&data_dir.join("layers"))?);
        let mut open = Vec::new();
        for pid in &node.vmm_pids {
            open.extend(entries(format!("/proc/{pid}/fd").as_ref())?);
            open.push(format!("/proc/{pid}/exe").into());
        }
        Ok(Self {
            vmms: anonymous_mib(&node.vmm_pids)?,
            runner: anonymous_mib(&[node.runner_pid])? + anonymous_mib(&node.egress_pids)?,
            store: anonymous_mib(&[node.store_pid])?,
            vm_cache: cached(open),
            layer_cache,
            kernel: sum_mib("/proc/meminfo", &KERNEL)?,
        })
    }

    /// What each of `count` has added to `before`.
    pub(super) fn each_since(self, before: Self, count: u32) -> Self {
        let each = |part: fn(&Self) -> f64| (part(&self) - part(&before)) / f64::from(count);
        Self {
            vmms: each(|it| it.vmms),
            runner: each(|it| it.runner),
            store: each(|it| it.store),
            vm_cache: each(|it| it.vm_cache),
            layer_cache: each(|it| it.layer_cache),
            kernel: each(|it| it.kernel),
        }
    }

    pub(super) fn parts(self) -> [f64; 6] {
        [self.vmms, self.runner, self.store, self.vm_cache, self.layer_cache, self.kernel]
    }

    /// Something else on the host may have made a part shrink, which is no gain of the node's.
    pub(super) fn total(self) -> f64 {
        self.parts().iter().map(|part| part.max(0.0)).sum()
    }
}

pub(super) fn anonymous_mib(pids: &[u32]) -> anyhow::Result<f64> {
    pids.iter().map(|pid| sum_mib(&format!("/proc/{pid}/status"), &["RssAnon", "RssShmem", "VmSwap"])).sum()
}

fn sum_mib(path: &str, keys: &[&str]) -> anyhow::Result<f64> {
    let text = fs::read_to_string(path).with_context(|| format!("cannot read {path}"))?;
    let values = text.lines().filter_map(|line| line.split_once(':')).filter(|(key, _)| keys.contains(key));
    Ok(values.filter_map(|(_, value)| value.trim().strip_suffix(" kB")?.parse::<f64>().ok()).sum::<f64>() / 1024.0)
}

fn entries(dir: &Path) -> anyhow::Result<Vec<PathBuf>> {
    let listing = fs::read_dir(dir).and_then(|listing| listing.map(|entry| Ok(entry?.path())).collect());
    listing.with_context(|| format!("cannot list {}", dir.display()))
}

/// The page cache of a file or a block device that has not been `seen`.
fn cached_mib(path: &Path, seen: &mut HashSet<(u64, u64)>) -> io::Result<f64> {
    let about = fs::metadata(path)?;
    let has_cache = about.is_file() || about.file_type().is_block_device();
    if !has_cache || !seen.insert((about.dev(), about.ino())) {
        return Ok(0.0);
    }
    let file = File::open(path)?;
    let pages = pages_by_cachestat(&file).or_else(|_| pages_by_mincore(&file))?;
    Ok((pages * PAGE) as f64 / f64::from(1 << 20))
}

/// Needs Linux 6.5, and takes no longer for a large sparse file.
fn pages_by_cachestat(file: &File) -> io::Result<usize> {
    let (whole, mut counts) = ([0_u64; 2], [0_u64; 5]);
    // SAFETY: the call reads an offset and a length, and writes five counts.
    match unsafe { libc::syscall(SYS_CACHESTAT, file.as_raw_fd(), whole.as_ptr(), counts.as_mut_ptr(), 0) } {
        0 => Ok(counts[0] as usize),
        _ => Err(io::Error::last_os_error()),
    }
}

fn pages_by_mincore(mut file: &File) -> io::Result<usize> {
    let len = file.seek(SeekFrom::End(0))? as usize;
    let mut pages = vec![0_u8; len.div_ceil(PAGE)];
    // SAFETY: the mapping is new, is never read, and is gone before this returns. `pages` has a byte for each page of it.
    let outcome = unsafe {
        let mapping = libc::mmap(std::ptr::null_mut(), len, libc::PROT_NONE, libc::MAP_PRIVATE, file.as_raw_fd(), 0);
        if mapping == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        let outcome =
            if libc::mincore(mapping, len, pages.as_mut_ptr()) == 0 { Ok(()) } else { Err(io::Error::last_os_error()) };
        libc::munmap(mapping, len);
        outcome
    };
    outcome.map(|()| pages.iter().filter(|&page| page & 1 == 1).count())
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_file_counts_once_with_the_pages_that_it_has_in_memory() {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(&[1; 2 << 20]).unwrap();
        file.as_file().set_len(64 << 20).unwrap();
        let mut seen = HashSet::new();
        assert_eq!([(); 2].map(|()| cached_mib(file.path(), &mut seen).unwrap()), [2.0, 0.0]);
        assert_eq!(pages_by_mincore(file.as_file()).unwrap(), 512);
    }
}
