//! Sparse files: where their holes are, and making more.

use std::{fs::File, io, ops::Range, os::unix::fs::FileExt};

use rustix::fs::{FallocateFlags, SeekFrom, fallocate, seek};

use super::{BLOCK, extents::Extents, index::Kind};

const ZEROS: [u8; BLOCK as usize] = [0; BLOCK as usize];

/// Gives the space of a range of bytes back to the filesystem. Only the index says that they are zeros, so a
/// filesystem that cannot do it costs space and nothing else.
pub(super) fn release_space(file: &File, bytes: Range<u64>) {
    let _ =
        fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, bytes.start, bytes.end - bytes.start);
}

/// Sorts the blocks of a file that are not holes into data and zeros, and shows each run of data to `on_data`.
pub(super) fn scan(file: &File, mut on_data: impl FnMut(&[u8], u64) -> io::Result<()>) -> io::Result<Extents<Kind>> {
    let (mut extents, mut buf) = (Extents::default(), vec![[0; BLOCK as usize]; 256]);
    for range in written_ranges(file)? {
        let mut at = range.start;
        while at < range.end {
            let blocks = &mut buf[..((range.end - at) / BLOCK).min(256) as usize];
            file.read_exact_at(blocks.as_flattened_mut(), at)?;
            for run in blocks.chunk_by(|a, b| (*a == ZEROS) == (*b == ZEROS)) {
                // A hole means "as below", so a block of zeros has to be recorded as one.
                let (kind, bytes) = (if run[0] == ZEROS { Kind::Zeros } else { Kind::Data }, run.as_flattened());
                if kind == Kind::Data {
                    on_data(bytes, at)?;
                }
                extents.set(at..at + bytes.len() as u64, kind);
                at += bytes.len() as u64;
            }
        }
    }
    Ok(extents)
}

/// Whether the filesystem of this empty file tells, block by block, what was written from what was not. Those with
/// larger records do not, nor those that turn zeros into holes.
pub(super) fn has_exact_holes(file: &File) -> io::Result<bool> {
    let (data, zeros) = (65 * BLOCK..66 * BLOCK, 131 * BLOCK..132 * BLOCK);
    file.set_len(256 * BLOCK)?;
    file.write_all_at(&[1; BLOCK as usize], data.start)?;
    file.write_all_at(&ZEROS, zeros.start)?;
    let before = written_ranges(file)?;
    file.sync_all()?;
    Ok(before == [data, zeros] && written_ranges(file)? == before)
}

/// All are listed before any is read, since on some filesystems reading ahead fills a hole.
pub(super) fn written_ranges(file: &File) -> io::Result<Vec<Range<u64>>> {
    let (mut ranges, mut end) = (Vec::new(), 0);
    loop {
        let start = match seek(file, SeekFrom::Data(end)) {
            Err(rustix::io::Errno::NXIO) => return Ok(ranges),
            start => start?,
        };
        end = seek(file, SeekFrom::Hole(start))?.next_multiple_of(BLOCK);
        ranges.push(start / BLOCK * BLOCK..end);
    }
}
