//! Reads layers that another implementation wrote.
//!
//! The files in `samples` were written by the `overlaybd` crate 0.1.0 of kvcache-ai/AgentENV (commit e3dcc6a), each
//! from the writes and discards that [`SAMPLES`] lists, on a disk of 2 MiB.

use std::{
    collections::HashMap,
    ops::Range,
    sync::atomic::{AtomicBool, AtomicU64, Ordering},
};

use bytes::Bytes;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use super::*;
use crate::oci::mock::{Content, Reply, Server, assert_says, registries};

const SIZE: usize = 2 << 20;
const NOTE: &str = "containerd.io/snapshot/overlaybd";

/// A layer, the sectors that were written to it, and those that were discarded.
type Sample = (&'static [u8], &'static [(usize, usize)], &'static [(usize, usize)]);

const SAMPLES: [Sample; 5] = [
    (include_bytes!("samples/0-lz4-crc.tar"), &[(0, 640)], &[]),
    (include_bytes!("samples/1-zstd"), &[(8, 11), (500, 530), (3000, 3008)], &[(16, 32)]),
    (include_bytes!("samples/2-zstd-crc"), &[(20, 24), (636, 650)], &[]),
    (include_bytes!("samples/3-lz4"), &[(4090, 4096)], &[(3002, 3004)]),
    (include_bytes!("samples/4-plain"), &[(10, 12)], &[(505, 507)]),
];

fn blobs() -> [&'static [u8]; 5] {
    SAMPLES.map(|(blob, ..)| blob)
}

/// The disk that the first `count` samples make.
fn expected(count: usize) -> Vec<u8> {
    let mut disk = vec![0; SIZE];
    for (layer, (_, writes, discards)) in SAMPLES[..count].iter().enumerate() {
        for sector in writes.iter().flat_map(|&(start, end)| start..end) {
            disk[sector * 512..][..512].copy_from_slice(&format!("{layer}:{sector} ").repeat(128).as_bytes()[..512]);
        }
        discards.iter().for_each(|&(start, end)| disk[start * 512..end * 512].fill(0));
    }
    disk[1080..1082].copy_from_slice(&[0x53, 0xef]);
    disk
}

#[derive(Debug, Default)]
struct Memory(Mutex<HashMap<[u8; 32], Bytes>>);

impl PieceCache for Memory {
    fn get(&self, key: [u8; 32], fetch: &mut dyn FnMut() -> Result<Vec<u8>, Error>) -> Result<Bytes, Error> {
        let kept = self.0.lock().get(&key).cloned();
        let bytes = kept.map_or_else(|| fetch().map(Bytes::from), Ok)?;
        Ok(self.0.lock().entry(key).or_insert(bytes).clone())
    }
}

fn image(blobs: &[&[u8]], change: impl FnOnce(&mut Content, &mut Vec<Value>)) -> Content {
    let mut content = Content::default();
    let mut layers: Vec<_> = blobs.iter().map(|&blob| content.layer(blob)).collect();
    layers.iter_mut().for_each(|it| it["annotations"] = json!({ format!("{NOTE}/blob-digest"): it["digest"] }));
    change(&mut content, &mut layers);
    content.image("", "amd64", &layers);
    content
}

struct Rig {
    runtime: Runtime,
    registries: Registries,
    cache: Arc<Memory>,
}

impl Rig {
    fn new(attempts: u32, verify: bool) -> Self {
        let registries = registries(|it| (it.attempts, it.verify_overlaybd) = (attempts, verify));
        Self { runtime: Runtime::new().unwrap(), registries, cache: Arc::default() }
    }

    fn describe(&self, server: &Server) -> Result<Descriptor, oci::Error> {
        let image = self.runtime.block_on(self.registries.open(&server.reference(), None, true))?;
        let descriptor = self.runtime.block_on(image.overlaybd())?.unwrap();
        Ok(serde_json::from_value(json!(descriptor)).unwrap())
    }

    fn open(&self, descriptor: &Descriptor) -> Result<Disk, Error> {
        Disk::open(descriptor, &self.registries, self.cache.clone(), self.runtime.handle().clone())
    }
}

fn read(disk: &Disk, range: Range<usize>) -> Result<Vec<u8>, Error> {
    let mut bytes = vec![0xaa; range.len()];
    disk.read_at(&mut bytes, range.start as u64).map(|()| bytes)
}

#[test]
fn every_kind_of_layer_reads_as_it_was_written() {
    for (count, verify) in [(1, false), (2, false), (3, false), (4, false), (5, false), (5, true)] {
        let (rig, wanted) = (Rig::new(1, verify), expected(count));
        let descriptor = rig.describe(&Server::of(image(&blobs()[..count], |_, _| ()))).unwrap();
        assert_eq!(descriptor.size, SIZE as u64);
        let disk = rig.open(&descriptor).unwrap();
        assert!(read(&disk, 0..SIZE).unwrap() == wanted, "{count} layers");
        for start in (1..SIZE - 9000).step_by(7777) {
            assert!(read(&disk, start..start + 9000).unwrap() == wanted[start..start + 9000], "at {start}");
        }
        assert!(matches!(read(&disk, SIZE - 1..SIZE + 1), Err(Error::OutOfRange { .. })));
    }
}

#[test]
fn a_disk_opens_with_two_requests_a_layer_at_most_and_fetches_nothing_twice() {
    let (rig, server) = (Rig::new(1, false), Server::of(image(&blobs(), |_, _| ())));
    let descriptor = rig.describe(&server).unwrap();
    server.take_requests();
    let disk = rig.open(&descriptor).unwrap();
    assert_eq!(server.take_requests().len(), 4 * 2 + 1);
    read(&disk, 0..4096).unwrap();
    read(&disk, 1 << 20..(1 << 20) + 4096).unwrap();
    read(&rig.open(&descriptor).unwrap(), 100_000..200_000).unwrap();
    assert_eq!(server.take_requests().len(), 1);

    // Another registry that claims the same digests gets no say in what this one's layers hold, and no sight of it.
    let other = Server::of(image(&blobs(), |_, _| ()));
    let descriptor = rig.describe(&other).unwrap();
    other.take_requests();
    rig.open(&descriptor).unwrap();
    assert_eq!(other.take_requests().len(), 4 * 2 + 1);
}

#[test]
fn damaged_bytes_are_never_returned_or_kept() {
    // Which layers are damaged, where on the disk that shows, and whether it takes a whole read by the build.
    for (layer, sector, verify) in [(0, 0, false), (2, 20, false), (1, 8, true), (3, 4090, true), (4, 10, true)] {
        let (content, damages) = (image(&blobs(), |_, _| ()), Arc::new(AtomicU64::new(0)));
        let (left, blob) = (damages.clone(), blobs()[layer]);
        let server = Server::new(move |request| {
            let mut reply = content.answer(request);
            let is_ours = content.0[request.path.rsplit('/').next().unwrap()] == blob;
            if is_ours && left.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |it| it.checked_sub(1)).is_ok() {
                let middle = reply.body.len() / 2;
                reply.body[middle] ^= 1;
            }
            reply
        });
        let (rig, range) = (Rig::new(2, verify), sector * 512..(sector + 1) * 512);
        let descriptor = rig.describe(&server).unwrap();
        damages.store(2, Ordering::Relaxed);
        assert_says(rig.open(&descriptor), "the registry sent damaged bytes");
        let disk = rig.open(&descriptor).unwrap();
        damages.store(3, Ordering::Relaxed);
        assert_says(read(&disk, range.clone()), "the registry sent damaged bytes");
        assert_eq!(read(&disk, range.clone()).unwrap(), expected(5)[range]);
        assert_eq!(damages.load(Ordering::Relaxed), 0);
    }
}

#[test]
fn blob_storage_is_asked_directly_until_its_url_expires() {
    let (content, expired) = (image(&blobs()[..1], |_, _| ()), Arc::new(AtomicBool::new(false)));
    let (stored, now) = (content.clone(), expired.clone());
    let storage = Server::new(move |request| match request.path.starts_with(&format!("/{now:?}/")) {
        true => stored.answer(request),
        false => Reply::new(403, ""),
    });
    let (host, now) = (storage.host.clone(), expired.clone());
    let server = Server::new(move |request| match request.path.contains("/blobs/") {
        true => Reply::new(307, "").with("Location", format!("http://{host}/{now:?}{}", request.path)),
        false => content.answer(request),
    });
    let rig = Rig::new(1, false);
    let disk = rig.open(&rig.describe(&server).unwrap()).unwrap();
    server.take_requests();
    read(&disk, 0..512).unwrap();
    assert_eq!(server.take_requests().len(), 0);
    expired.store(true, Ordering::Relaxed);
    assert!(read(&disk, 0..SIZE).unwrap() == expected(1));
    assert_eq!(server.take_requests().len(), 1);
}

#[test]
fn other_kinds_of_image_are_refused_by_name() {
    let rig = Rig::new(1, false);
    let noted = |name: &str, value: &str| {
        let note =
            |_: &mut _, layers: &mut Vec<Value>| layers[1]["annotations"][format!("{NOTE}/{name}")] = value.into();
        rig.describe(&Server::of(image(&blobs()[..2], note)))
    };
    assert_says(noted("version", "0.1.0-turbo.ociv1"), "a turboOCI image");
    assert_says(noted("blob-fs-type", "erofs"), "hold erofs, and only ext4");
    assert_eq!(noted("acceleration-layer", "yes").unwrap().layers.len(), 1);
    let mixed = image(&blobs(), |content, layers| layers.push(content.layer("tar")));
    assert_says(rig.describe(&Server::of(mixed)), "both overlaybd layers and ordinary ones");
    assert_says(rig.describe(&Server::of(image(&blobs()[1..], |_, _| ()))), "hold no ext4 filesystem");
    assert_says(rig.describe(&Server::of(image(&[b"text"], |_, _| ()))), "neither an LSMT file nor a ZFile");
    let content = image(&blobs(), |_, _| ());
    let whole = Server::new(move |it| Reply::new(200, content.0[it.path.rsplit('/').next().unwrap()].clone()));
    assert_says(rig.describe(&whole), "does not answer range requests");
}

#[test]
fn no_value_of_any_field_brings_a_reader_down() {
    let served = Arc::new(Mutex::new(Content::default()));
    let (rig, content) = (Rig::new(1, false), served.clone());
    let server = Server::new(move |request| content.lock().answer(request));
    let (plain, zfile) = (blobs()[4], blobs()[3]);
    let (trailer, end) = (plain.len() - 4096, zfile.len() - 512);
    let index = field::<8>(plain, trailer + 32) as usize;
    let in_plain = [trailer + 32, trailer + 40, trailer + 48, index, index + 8, index + 16].map(|at| (plain, at));
    let in_zfile = [end - 8, end + 40, end + 48, end + 56, end + 72].map(|at| (zfile, at));
    let mut refusals = 0;
    for (blob, at) in in_plain.into_iter().chain(in_zfile) {
        for value in [0, 1, 4096, 1 << 32, (1 << 55) - 1, 1 << 63, u64::MAX - 511, u64::MAX] {
            let mut changed = blob.to_vec();
            if blob == zfile {
                // Without its checksums, so that the value is looked at.
                changed[end + 32] &= !(1 << 4);
            }
            changed[at..at + 8].copy_from_slice(&value.to_le_bytes());
            *served.lock() = image(&[blobs()[0], &changed], |_, _| ());
            let disk = rig.describe(&server).map_err(Error::from).and_then(|descriptor| rig.open(&descriptor));
            refusals += usize::from(disk.and_then(|disk| read(&disk, 0..SIZE)).is_err());
        }
    }
    assert!(refusals > 50, "{refusals}");
}

#[test]
fn blocks_are_found_across_the_pages_of_a_table() {
    // Blocks of 512 bytes that hold their own number, so that three pages are small.
    let count = 2 * zfile::PAGE as u32 + 10;
    let block = |number: u32| number.to_le_bytes().repeat(128);
    let (mut blob, mut table) = (vec![0; 512], Vec::new());
    for number in 0..count {
        let stored = if (number + 2) % zfile::PAGE as u32 <= 4 { lz4_flex::compress(&block(number)) } else { vec![0] };
        table.extend((stored.len() as u32).to_le_bytes());
        blob.extend(stored);
    }
    let mut trailer = blobs()[3].last_chunk::<512>().unwrap().to_vec();
    for (at, value) in [(32, 6), (40, blob.len() as u64), (48, count.into()), (56, u64::from(count) * 512)] {
        trailer[at..at + 8].copy_from_slice(&value.to_le_bytes());
    }
    trailer[72..76].copy_from_slice(&512u32.to_le_bytes());
    blob.extend([&table[..], &trailer].concat());
    let (mut file, _) = zfile::ZFile::parse(&trailer, &(0..blob.len() as u64)).unwrap();
    file.pages = file.paginate(&table, None, 0).unwrap();
    let slice = |range: Range<u64>| &blob[range.start as usize..range.end as usize];
    for first in [zfile::PAGE - 2, zfile::PAGE - 1, zfile::PAGE, 2 * zfile::PAGE - 1, 2 * zfile::PAGE + 1] {
        let plain = first * 512 + 4..(first + 2) * 512 - 4;
        let pages: Vec<_> = file.pages_of(&plain).map(|page| slice(file.page_range(page))).collect();
        let blocks = file.locate(&plain, &pages);
        let wanted = [block(first as u32), block(first as u32 + 1)].concat();
        assert_eq!(file.decode(&blocks, slice(blocks.stored.clone())).unwrap(), wanted[4..1020]);
    }
}

/// The file within a ZFile, up to 1 MiB of it, in pieces that line up with no block.
fn decompress(blob: &[u8], within: &Range<u64>) -> Option<Vec<u8>> {
    let slice = |range: &Range<u64>| blob.get(range.start as usize..range.end as usize);
    let mut trailer = slice(&(within.end.saturating_sub(zfile::TRAILER)..within.end))?.to_vec();
    // Without its checksums, so that the values are looked at.
    *trailer.get_mut(32)? &= !(1 << 4);
    let (mut file, _) = zfile::ZFile::parse(&trailer, within).ok()?;
    file.pages = file.paginate(slice(&file.table)?, None, within.start).ok()?;
    let pieces = (0..file.plain_size.min(1 << 20)).step_by(50_001).map(|start| {
        let plain = start..file.plain_size.min(start + 50_001);
        let pages: Vec<_> = file.pages_of(&plain).map(|page| slice(&file.page_range(page)).unwrap()).collect();
        let blocks = file.locate(&plain, &pages);
        let piece = file.decode(&blocks, slice(&blocks.stored).unwrap()).ok()?;
        assert_eq!(piece.len() as u64, plain.end - plain.start);
        Some(piece)
    });
    Some(pieces.collect::<Option<Vec<_>>>()?.concat())
}

#[test]
fn fuzzed_overlaybd_blobs_are_refused_or_map_only_their_own_bytes() {
    let map = |blob: &[u8]| {
        let (within, is_zfile) = probe::unwrap(&blob[..blob.len().min(4096)], blob.len() as u64).ok()?;
        let file =
            if is_zfile { decompress(blob, &within)? } else { blob[within.start as usize..within.end as usize].into() };
        let at = file.len().checked_sub(lsmt::TRAILER as usize)?;
        let index = lsmt::Trailer::parse(&file[at..], at as u64).ok()?.index;
        let extents = lsmt::extents(&file[index.start as usize..index.end as usize], index.start).ok()?;
        let mut last = 0;
        for run in Map::merge(vec![extents.clone(), extents]).runs(0..u64::MAX) {
            assert!(last <= run.disk.start && run.file + (run.disk.end - run.disk.start) <= index.start);
            last = run.disk.end;
        }
        Some(())
    };
    hotbed_fuzz::fuzz(&blobs(), |blob| map(blob).is_some());
}
