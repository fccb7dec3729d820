//! Reading ahead of a restored guest. A failure here costs only speed.
//!
//! Each pause and each fork has a memory file of its own, of which nothing is cached, so its guest would wait for the
//! store some hundred times in turn. Guests with the same lowest layer have their kernel and envd in the same places. So
//! what one of them has read by the end of its claim is asked for all at once while the next one's VMM starts.

use std::{
    collections::HashMap,
    fs::File,
    io,
    num::NonZero,
    os::fd::AsRawFd,
    path::Path,
    sync::{Arc, Weak},
};

use hotbed_images::{layer::BLOCK, store::Export};
use hotbed_protocol::LayerId;
use parking_lot::Mutex;
use rustix::fs::{Advice, fadvise};

/// The most that the kernel reads ahead for one piece of advice.
const WINDOW: u64 = 128 << 10;
/// 64 MiB.
const MAX_WINDOWS: usize = 512;
/// Beyond this many, all are learned anew.
const MAX_FAMILIES: usize = 1024;

/// The offsets of the windows, by the lowest layer of memory.
#[derive(Default)]
pub(crate) struct FirstReads(Mutex<HashMap<LayerId, Arc<[u64]>>>);

/// A guest whose reads are to be remembered.
pub(super) struct Lesson {
    known: Arc<FirstReads>,
    family: LayerId,
    memory: Weak<Export>,
}

impl FirstReads {
    /// For a memory file that has just been opened. It returns at once.
    pub(super) fn anticipate(self: &Arc<Self>, family: &LayerId, memory: &Arc<Export>) -> Option<Lesson> {
        let Some(windows) = self.0.lock().get(family).cloned() else {
            return Some(Lesson { known: self.clone(), family: family.clone(), memory: Arc::downgrade(memory) });
        };
        let memory = memory.clone();
        // By way of a task, since a thread that the caller starts would inherit its namespaces.
        tokio::spawn(async { tokio::task::spawn_blocking(move || ask_for(memory.path(), &windows)).await });
        None
    }
}

impl Lesson {
    /// It returns at once.
    pub(super) fn finish(self) {
        tokio::task::spawn_blocking(move || {
            let windows = cached_windows(self.memory.upgrade()?.path()).ok()?;
            let mut known = self.known.0.lock();
            if known.len() >= MAX_FAMILIES {
                known.clear();
            }
            known.insert(self.family, windows.into())
        });
    }
}

fn ask_for(path: &Path, windows: &[u64]) -> io::Result<()> {
    let file = File::open(path)?;
    Ok(windows.iter().try_for_each(|&offset| fadvise(&file, offset, NonZero::new(WINDOW), Advice::WillNeed))?)
}

/// The windows of which at least half is in the page cache. A fault reads around itself, and so into a neighbour.
fn cached_windows(path: &Path) -> io::Result<Vec<u64>> {
    let file = File::open(path)?;
    let len = file.metadata()?.len() as usize;
    let mut pages = vec![0_u8; len.div_ceil(BLOCK as usize)];
    // SAFETY: the mapping is new, is never read, and is gone before this returns. `pages` has a byte for each page of it.
    unsafe {
        let mapping = libc::mmap(std::ptr::null_mut(), len, libc::PROT_NONE, libc::MAP_PRIVATE, file.as_raw_fd(), 0);
        if mapping == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        // After a failure no page counts as cached.
        libc::mincore(mapping, len, pages.as_mut_ptr());
        libc::munmap(mapping, len);
    }
    let is_cached = |pages: &[u8]| 2 * pages.iter().filter(|&page| page & 1 == 1).count() >= pages.len();
    let windows = pages.chunks((WINDOW / BLOCK) as usize).zip((0..).step_by(WINDOW as usize));
    Ok(windows.filter(|(pages, _)| is_cached(pages)).map(|(_, offset)| offset).take(MAX_WINDOWS).collect())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn the_windows_that_are_mostly_cached_are_found_up_to_a_bound() {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(1 << 30).unwrap();
        for (offset, len) in [(0, BLOCK), (8 * WINDOW, WINDOW), (1 << 29, 2 * WINDOW)] {
            file.as_file().write_all_at(&vec![1; len as usize], offset).unwrap();
        }
        assert_eq!(cached_windows(file.path()).unwrap(), [8 * WINDOW, 1 << 29, (1 << 29) + WINDOW]);
        file.as_file().write_all_at(&vec![1; 65 << 20], 0).unwrap();
        assert_eq!(cached_windows(file.path()).unwrap().len(), MAX_WINDOWS);
    }
}
