//! What a build does with an overlaybd image: recognising it, and finding and checking the parts of its layers.

use std::{
    io,
    ops::Range,
    sync::atomic::{AtomicU64, Ordering},
};

use bytes::Bytes;
use futures_util::future::try_join_all;

use super::{
    AT_ONCE, Descriptor, field,
    layer::{Layer, PIECE, Pin},
    lsmt::{self, Extent, Map, SECTOR, Trailer},
    malformed,
    zfile::{self, ZFile},
};
use crate::oci::{Error, Part, Remote, Sink, quote};

const ANNOTATIONS: &str = "containerd.io/snapshot/overlaybd/";
/// Room for a tar's headers, and for the magic of the file after them.
const HEAD: u64 = 4096;
/// The indexes and the tables of all layers together, which an open disk may hold in memory.
const MAX_INDEX_BYTES: u64 = 32 << 20;
const MAX_TABLE_BYTES: u64 = 128 << 20;
/// The layers that are read whole together. Their pins are part of the descriptor.
const MAX_VERIFIED_BYTES: u64 = 64 << 30;
const SUPERBLOCK: u64 = 1024;
const EXT4_MAGIC: u64 = 0xef53;

fn annotation<'a>(part: &'a Part, name: &str) -> Option<&'a str> {
    part.annotations.get(&format!("{ANNOTATIONS}{name}")).map(String::as_str)
}

/// The layers that make up the disk, if the image is overlaybd's.
pub(crate) fn layers_of(parts: &[Part]) -> Result<Option<Vec<&Part>>, Error> {
    let is_turbo = |part: &Part| {
        ["turbo-oci/target-digest", "fastoci/target-digest"].iter().any(|name| annotation(part, name).is_some())
            || annotation(part, "version").is_some_and(|it| it.contains("turbo") || it.contains("fastoci"))
    };
    let is_native = |part: &&Part| {
        annotation(part, "blob-digest").is_some()
            || part.media_type.split(['.', '/', '+']).any(|word| matches!(word, "overlaybd" | "zfile"))
    };
    if parts.iter().any(is_turbo) {
        return Err(malformed("it is a turboOCI image, which is not supported; name the image that it was made from"));
    }
    // Such a layer holds a trace for overlaybd's prefetcher, and nothing of the disk.
    let layers: Vec<_> = parts.iter().filter(|part| annotation(part, "acceleration-layer") != Some("yes")).collect();
    let mut filesystems = layers.iter().filter_map(|part| annotation(part, "blob-fs-type"));
    if !layers.iter().any(is_native) {
        Ok(None)
    } else if !layers.iter().all(is_native) {
        Err(malformed("it has both overlaybd layers and ordinary ones; convert all of it"))
    } else if let Some(other) = filesystems.find(|name| !matches!(name.split(',').next(), Some("" | "ext4"))) {
        Err(malformed(format!("its overlaybd layers hold {}, and only ext4 is supported", quote(other))))
    } else {
        Ok(Some(layers))
    }
}

/// Reads the layers' indexes and the disk's superblock, past the cache: the client has to show that it may.
pub(crate) async fn describe(remote: &Remote, parts: &[&Part]) -> Result<Descriptor, Error> {
    let budgets = Budgets::default();
    let mut probed = Vec::new();
    for batch in parts.chunks(AT_ONCE) {
        let probes: Vec<_> = batch.iter().map(|part| Probe::named(remote, part, &budgets)).collect();
        probed.extend(try_join_all(probes).await?);
    }
    let size = probed.iter().rev().map(|probe| probe.disk_size).find(|&size| size != 0).unwrap_or(0);
    let size = size.checked_next_multiple_of(1 << 20).ok_or_else(|| malformed("its disk has an impossible size"))?;
    let map = Map::merge(probed.iter_mut().map(|probe| std::mem::take(&mut probe.extents)).collect());
    let first = map.runs(SUPERBLOCK..SUPERBLOCK + SECTOR).next().filter(|_| size != 0);
    let superblock = match first {
        Some(run) => probed[run.layer].read(remote, run.file..run.file + SECTOR, |it| Ok(it.to_vec())).await?,
        None => Vec::new(),
    };
    if field::<2>(&superblock, 56) != EXT4_MAGIC {
        return Err(malformed("its overlaybd layers hold no ext4 filesystem, and no other is supported"));
    }
    Ok(Descriptor {
        size,
        reference: remote.reference.clone(),
        credentials: remote.credentials.clone(),
        trusted: remote.trusted,
        layers: probed.into_iter().map(|probe| probe.layer).collect(),
    })
}

/// What the layers of one image have used so far.
#[derive(Default)]
struct Budgets {
    indexes: AtomicU64,
    tables: AtomicU64,
    verified: AtomicU64,
}

fn spend(used: &AtomicU64, range: &Range<u64>, most: u64, what: &str) -> Result<(), Error> {
    let bytes = range.end - range.start;
    if used.fetch_add(bytes, Ordering::Relaxed) + bytes > most {
        return Err(malformed(format!("the image's {what} take more than {} MiB", most >> 20)));
    }
    Ok(())
}

/// A layer while it is being looked at.
#[derive(Default)]
struct Probe {
    layer: Layer,
    /// Its ZFile's whole table.
    pages: Vec<Bytes>,
    extents: Vec<Extent>,
    disk_size: u64,
}

impl Probe {
    async fn named(remote: &Remote, part: &Part, budgets: &Budgets) -> Result<Self, Error> {
        Self::new(remote, part, budgets).await.map_err(|error| error.about(format!("overlaybd layer {}", part.name)))
    }

    async fn new(remote: &Remote, part: &Part, budgets: &Budgets) -> Result<Self, Error> {
        let mut probe = Self::default();
        (probe.layer.digest, probe.layer.size) = (part.name.clone(), part.size);
        let (mut within, mut zfile) = probe.outline(remote).await?;
        if remote.verifies_overlaybd() && !zfile.as_ref().is_some_and(|(zfile, _)| zfile.checksums) {
            spend(&budgets.verified, &(0..part.size), MAX_VERIFIED_BYTES, "layers without checksums")?;
            let mut pinner = Pinner::default();
            remote.download(part, &mut pinner, &|_| ()).await?;
            probe.layer.pins = pinner.finish();
            // What was read before could not be checked.
            (within, zfile) = probe.outline(remote).await?;
        }
        probe.layer.start = within.start;
        let mut file_size = within.end - within.start;
        if let Some((mut zfile, checksum)) = zfile {
            spend(&budgets.tables, &zfile.table, MAX_TABLE_BYTES, "ZFile tables")?;
            let paginate = |it: &[u8]| Ok((zfile.paginate(it, checksum, within.start)?, Bytes::copy_from_slice(it)));
            let (pages, table) = probe.layer.stored(remote, zfile.table.clone(), paginate).await?;
            let relative = |at| (at - zfile.table.start) as usize;
            let ranges = (0..pages.len() as u64).map(|page| zfile.page_range(page));
            probe.pages = ranges.map(|range| table.slice(relative(range.start)..relative(range.end))).collect();
            (zfile.pages, file_size) = (pages, zfile.plain_size);
            probe.layer.zfile = Some(zfile);
        }
        let at = file_size.checked_sub(lsmt::TRAILER).ok_or_else(|| malformed("it is too short for an LSMT file"))?;
        let Trailer { index, disk_size } = probe.read(remote, at..file_size, |it| Trailer::parse(it, at)).await?;
        spend(&budgets.indexes, &index, MAX_INDEX_BYTES, "overlaybd indexes")?;
        let parse = |bytes: &[u8]| Ok((lsmt::extents(bytes, index.start)?, Pin::of(bytes)));
        (probe.extents, probe.layer.index_pin) = probe.read(remote, index.clone(), parse).await?;
        (probe.layer.index, probe.disk_size) = (index, disk_size);
        Ok(probe)
    }

    /// Where the file is in the blob, and what its trailer says if it is a ZFile.
    async fn outline(&self, remote: &Remote) -> Result<(Range<u64>, Option<(ZFile, Option<u32>)>), Error> {
        let (layer, size) = (&self.layer, self.layer.size);
        let (within, is_zfile) = layer.stored(remote, 0..size.min(HEAD), |head| unwrap(head, size)).await?;
        if !is_zfile {
            return Ok((within, None));
        }
        let trailer = within.end.saturating_sub(zfile::TRAILER)..within.end;
        // What is wrong with a trailer that has its checksum is no damage, and another attempt would find it again.
        let parse = |trailer: &[u8]| {
            let parsed = ZFile::parse(trailer, &within);
            if ZFile::check_trailer(trailer)? { Ok(parsed) } else { parsed.map(Ok) }
        };
        let zfile = layer.stored(remote, trailer, parse).await?.map_err(malformed)?;
        Ok((within, Some(zfile)))
    }

    async fn read<T>(
        &self,
        remote: &Remote,
        range: Range<u64>,
        check: impl Fn(&[u8]) -> Result<T, String>,
    ) -> Result<T, Error> {
        let pages = self.layer.zfile.as_ref().map_or(0..0, |zfile| zfile.pages_of(&range));
        let pages = self.pages.get(pages.start as usize..pages.end as usize).unwrap_or_default();
        self.layer.plain(remote, range, pages, check).await
    }
}

/// Where the file is in a blob of `size` bytes that begins with `head`, and whether it is a ZFile.
pub(super) fn unwrap(head: &[u8], size: u64) -> Result<(Range<u64>, bool), String> {
    let member = || {
        let mut archive = tar::Archive::new(head);
        let entry = archive.entries().ok()?.next()?.ok()?;
        let start = entry.raw_file_position();
        Some(start..start.checked_add(entry.size()).filter(|&end| end <= size)?)
    };
    let is_known = |bytes| zfile::starts(bytes) || lsmt::starts(bytes);
    let within = if is_known(head) { Some(0..size) } else { member() };
    let found = within.and_then(|within| Some((head.get(within.start as usize..).filter(|&it| is_known(it))?, within)));
    let (file, within) = found.ok_or("it is neither an LSMT file nor a ZFile, by itself or in a plain tar")?;
    Ok((within, zfile::starts(file)))
}

/// Keeps a pin for each piece of a download, and none of its bytes.
#[derive(Default)]
struct Pinner {
    pins: Vec<Pin>,
    piece: Vec<u8>,
}

impl Pinner {
    fn finish(mut self) -> Vec<Pin> {
        self.pins.extend((!self.piece.is_empty()).then(|| Pin::of(&self.piece)));
        self.pins
    }
}

impl Sink for Pinner {
    async fn append(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while let Some(rest_of_piece) = bytes.split_off(..PIECE as usize - self.piece.len()) {
            self.piece.extend_from_slice(rest_of_piece);
            self.pins.push(Pin::of(&self.piece));
            self.piece.clear();
        }
        self.piece.extend_from_slice(bytes);
        Ok(())
    }

    async fn restart(&mut self) -> io::Result<()> {
        *self = Self::default();
        Ok(())
    }
}
