//! The LSMT format: a header, sectors, an index of them and a trailer. And several indexes merged into one.

use std::ops::Range;

use super::field;

pub(super) const SECTOR: u64 = 512;
/// The size of the header, and of the trailer.
pub(super) const TRAILER: u64 = 4096;
pub(super) const RECORD: u64 = 16;
/// The most records in one layer. overlaybd's own reader takes no more.
const MAX_RECORDS: u64 = 1_000_000;
const MAGIC: &[u8] = b"LSMT\0\x01\x02\0\x65\x7e\x63\xd2\x94\x44\x08\x4c\xa2\xd2\xc8\xec\x4f\xcf\xae\x8a";
/// Of the flags for a header, a data file and a sealed file, a trailer has the last two.
const KIND_FLAGS: u64 = 0b111;
const TRAILER_KIND: u64 = 0b110;
/// A record with this offset is padding.
const NO_OFFSET: u64 = (1 << 50) - 1;

pub(super) fn starts(bytes: &[u8]) -> bool {
    bytes.starts_with(MAGIC)
}

pub(super) struct Trailer {
    /// The bytes of the file that are its index.
    pub(super) index: Range<u64>,
    pub(super) disk_size: u64,
}

impl Trailer {
    /// Reads the trailer that is at `offset` of its file.
    pub(super) fn parse(bytes: &[u8], offset: u64) -> Result<Self, String> {
        if !starts(bytes) || field::<4>(bytes, 28) & KIND_FLAGS != TRAILER_KIND {
            return Err("it does not end as a sealed LSMT file does".into());
        }
        let (start, records) = (field::<8>(bytes, 32), field::<8>(bytes, 40));
        if records > MAX_RECORDS {
            return Err(format!("its index has {records} records, and the most is {MAX_RECORDS}"));
        }
        match start.checked_add(records * RECORD) {
            Some(end) if start >= TRAILER && end <= offset => {
                Ok(Self { index: start..end, disk_size: field::<8>(bytes, 48) })
            }
            _ => Err("its index is outside its file".into()),
        }
    }
}

/// Bytes of the disk that one layer has in a row.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Extent {
    pub(super) disk: Range<u64>,
    /// Where they start in the layer's file. Zeros are not stored.
    pub(super) file: Option<u64>,
}

impl Extent {
    fn cut(&self, disk: Range<u64>) -> Self {
        Self { file: self.file.map(|file| file + (disk.start - self.disk.start)), disk }
    }
}

/// Reads an index, whose data must end by `data_end`. The extents are in order and apart.
pub(super) fn extents(index: &[u8], data_end: u64) -> Result<Vec<Extent>, String> {
    let mut extents = Vec::<Extent>::with_capacity(index.len() / RECORD as usize);
    for record in index.chunks_exact(RECORD as usize) {
        let (place, source) = (field::<8>(record, 0), field::<8>(record, 8));
        let (offset, length) = (place & NO_OFFSET, (place >> 50) * SECTOR);
        if offset == NO_OFFSET || length == 0 {
            continue;
        }
        let disk = offset * SECTOR..offset * SECTOR + length;
        let file = (source >> 55 & 1 == 0).then_some((source & ((1 << 55) - 1)) * SECTOR);
        if extents.last().is_some_and(|last| last.disk.end > disk.start) {
            return Err("its index is out of order".into());
        } else if file.is_some_and(|file| file < TRAILER || file.saturating_add(length) > data_end) {
            return Err("its index points outside its data".into());
        }
        extents.push(Extent { disk, file });
    }
    Ok(extents)
}

/// Stored bytes of the disk.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Run {
    pub(super) disk: Range<u64>,
    pub(super) layer: usize,
    pub(super) file: u64,
}

/// Which layer has each byte of the disk. What none has is zeros.
#[derive(Debug)]
pub(super) struct Map(Vec<Run>);

impl Map {
    /// The lowest index comes first.
    pub(super) fn merge(indexes: Vec<Vec<Extent>>) -> Self {
        let tag = |(layer, extents): (usize, Vec<Extent>)| extents.into_iter().map(|it| (layer, it)).collect();
        let mut stacks: Vec<Vec<_>> = indexes.into_iter().enumerate().map(tag).collect();
        // In pairs, so that a large index at the bottom is not copied once for each layer above it.
        while stacks.len() > 1 {
            let mut rest = stacks.into_iter();
            stacks = std::iter::from_fn(|| Some(overlay(rest.next()?, rest.next().unwrap_or_default()))).collect();
        }
        let stored = |(layer, Extent { disk, file })| Some(Run { disk, layer, file: file? });
        Self(stacks.into_iter().flatten().filter_map(stored).collect())
    }

    /// What is stored within `range`, in order.
    pub(super) fn runs(&self, range: Range<u64>) -> impl Iterator<Item = Run> {
        let first = self.0.partition_point(|run| run.disk.end <= range.start);
        self.0[first..].iter().take_while(move |run| run.disk.start < range.end).map(move |run| {
            let disk = run.disk.start.max(range.start)..run.disk.end.min(range.end);
            Run { file: run.file + (disk.start - run.disk.start), disk, layer: run.layer }
        })
    }
}

fn overlay(lower: Vec<(usize, Extent)>, upper: Vec<(usize, Extent)>) -> Vec<(usize, Extent)> {
    let mut merged = Vec::with_capacity(lower.len() + upper.len());
    let mut upper = upper.into_iter().peekable();
    // All before this is settled.
    let mut done = 0;
    for (layer, below) in lower {
        while done < below.disk.end {
            let start = below.disk.start.max(done);
            if let Some(above) = upper.next_if(|(_, above)| above.disk.start <= start) {
                done = above.1.disk.end;
                merged.push(above);
            } else {
                done = upper.peek().map_or(below.disk.end, |(_, above)| above.disk.start.min(below.disk.end));
                merged.push((layer, below.cut(start..done)));
            }
        }
    }
    merged.extend(upper);
    merged
}

#[cfg(test)]
mod tests {
    use proptest::{
        collection::vec,
        prelude::*,
        test_runner::{Config, RngSeed},
    };

    use super::*;

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..Config::default() })]

        #[test]
        fn each_byte_comes_from_the_highest_layer_that_has_it(
            layers in vec(vec((0..6u64, 1..12u64, any::<bool>()), 0..8), 0..7),
            (from, to) in (0..70u64, 70..140u64),
        ) {
            let (mut indexes, mut expected) = (Vec::new(), [None; 140]);
            for (layer, records) in layers.iter().enumerate() {
                let (mut index, mut end) = (Vec::new(), 0);
                for &(gap, length, is_stored) in records {
                    let disk = end + gap..end + gap + length;
                    disk.clone().for_each(|at| expected[at as usize] = is_stored.then_some((layer, at + 1000)));
                    end = disk.end;
                    index.push(Extent { file: is_stored.then_some(disk.start + 1000), disk });
                }
                indexes.push(index);
            }
            let mut found = [None; 140];
            for run in Map::merge(indexes).runs(from..to) {
                for (at, file) in run.disk.zip(run.file..) {
                    prop_assert!((from..to).contains(&at) && found[at as usize].replace((run.layer, file)).is_none());
                }
            }
            prop_assert_eq!(&found[from as usize..to as usize], &expected[from as usize..to as usize]);
        }
    }
}
