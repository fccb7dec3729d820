//! The requests that are timed.

use std::{
    fs::File,
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::Path,
    sync::atomic::{AtomicU64, Ordering},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use serde::Serialize;
use tokio_util::sync::CancellationToken;

use super::content::{BLOCK, Content, RUN, WRITTEN};
use crate::bench::INTERRUPTED;

const LARGE: usize = 1 << 20;
/// A prime above any number of blocks, so that its multiples visit each block once before any again.
const STRIDE: u64 = 2_654_435_761;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub(super) enum Load {
    /// 1 MiB at a time, in order
    Read,
    /// 4 KiB at a time, scattered
    RandomRead,
    /// 1 MiB at a time, in order, each for the first time
    Write,
    /// 4 KiB at a time, scattered, each for the first time
    RandomWrite,
}

impl Load {
    pub(super) fn request_bytes(self) -> usize {
        if matches!(self, Self::Read | Self::Write) { LARGE } else { BLOCK }
    }

    fn offset(self, number: u64, size: u64) -> u64 {
        let (bytes, stride) = (self.request_bytes() as u64, if self.request_bytes() == BLOCK { STRIDE } else { 1 });
        number % (size / bytes) * stride % (size / bytes) * bytes
    }
}

/// A server's file.
pub(super) struct Device<'a> {
    file: File,
    content: &'a Content,
    stop: &'a CancellationToken,
}

impl<'a> Device<'a> {
    pub(super) fn open(path: &Path, content: &'a Content, stop: &'a CancellationToken) -> anyhow::Result<Self> {
        let file = File::options().read(true).write(true).custom_flags(libc::O_DIRECT).open(path);
        Ok(Self { file: file.with_context(|| format!("cannot open {}", path.display()))?, content, stop })
    }

    pub(super) fn write_layer(&self, layer: u8) -> anyhow::Result<()> {
        let (content, mut room) = (self.content, Vec::new());
        let buffer = aligned(&mut room, RUN);
        for offset in (0..content.size).step_by(RUN).filter(|&at| layer == 0 || content.top_layer(at) == layer) {
            ensure!(!self.stop.is_cancelled(), INTERRUPTED);
            content.fill(buffer, offset, layer);
            self.file.write_all_at(buffer, offset)?;
        }
        Ok(())
    }

    /// In MiB a second. Every byte of the disk is checked apart from that: before reads, and after writes.
    pub(super) fn run(&self, load: Load, jobs: u8, length: Duration) -> anyhow::Result<f64> {
        let (content, bytes, writes) =
            (self.content, load.request_bytes(), matches!(load, Load::Write | Load::RandomWrite));
        let most = if writes { content.size / bytes as u64 } else { u64::MAX };
        if !writes {
            self.check(|offset| content.top_layer(offset))?;
        }
        let (next, start) = (AtomicU64::new(0), Instant::now());
        let job = || {
            let mut room = Vec::new();
            let buffer = aligned(&mut room, bytes);
            while let number = next.fetch_add(1, Ordering::Relaxed)
                && number < most
            {
                let offset = load.offset(number, content.size);
                if writes {
                    content.fill(buffer, offset, WRITTEN);
                    self.file.write_all_at(buffer, offset)?;
                } else {
                    self.file.read_exact_at(buffer, offset)?;
                    content.check(buffer, offset, false, |offset| content.top_layer(offset))?;
                }
                ensure!(!self.stop.is_cancelled(), INTERRUPTED);
                if start.elapsed() >= length {
                    break;
                }
            }
            Ok(())
        };
        thread::scope(|scope| {
            let threads: Vec<_> = (0..jobs).map(|_| scope.spawn(job)).collect();
            threads.into_iter().try_for_each(|thread| thread.join().ok().context("a job panicked")?)
        })?;
        let (elapsed, done) = (start.elapsed(), next.into_inner().min(most));
        if writes {
            let mut written = vec![false; most as usize];
            (0..done).for_each(|number| written[load.offset(number, content.size) as usize / bytes] = true);
            self.check(|offset| if written[offset as usize / bytes] { WRITTEN } else { content.top_layer(offset) })?;
        }
        Ok(done as f64 * bytes as f64 / LARGE as f64 / elapsed.as_secs_f64())
    }

    fn check(&self, layer_at: impl Fn(u64) -> u8) -> anyhow::Result<()> {
        let mut room = Vec::new();
        let buffer = aligned(&mut room, LARGE);
        (0..self.content.size).step_by(LARGE).try_for_each(|offset| {
            ensure!(!self.stop.is_cancelled(), INTERRUPTED);
            self.file.read_exact_at(buffer, offset)?;
            self.content.check(buffer, offset, true, &layer_at)
        })
    }
}

/// A buffer that starts on a page, so that the kernel need not split a request.
fn aligned(room: &mut Vec<u8>, len: usize) -> &mut [u8] {
    *room = vec![0; len + BLOCK];
    let start = room.as_ptr().align_offset(BLOCK);
    &mut room[start..][..len]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_pass_of_scattered_requests_covers_the_disk() {
        let mut offsets: Vec<_> = (0..768).map(|number| Load::RandomWrite.offset(number, 3 << 20)).collect();
        assert!(offsets.windows(2).all(|pair| pair[0].abs_diff(pair[1]) > RUN as u64));
        offsets.sort_unstable();
        assert_eq!(offsets, Vec::from_iter((0..3 << 20).step_by(BLOCK)));
    }
}
