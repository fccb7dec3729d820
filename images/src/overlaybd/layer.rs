//! Reading one layer's LSMT file out of its blob, with every check that the layer allows.

use std::{
    ops::Range,
    sync::{Arc, OnceLock},
};

use bytes::Bytes;
use hotbed_protocol::image::Reference;
use serde::{Deserialize, Serialize};

use super::{
    ImageCopy, PieceCache,
    lsmt::{self, Extent},
    malformed,
    zfile::ZFile,
};
use crate::{
    Error,
    oci::{self, Failure, Remote},
};

/// How much is fetched and cached at a time. Descriptors hold a hash for each, so it cannot change.
pub(super) const PIECE: u64 = 256 << 10;

/// Plain bytes, or what is wrong with the stored ones.
type Decoded = Result<Vec<u8>, String>;

/// Half of a BLAKE3 hash, in hex. It holds bytes to what a build has seen, and a large layer has very many.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Pin(String);

impl Pin {
    pub(super) fn of(bytes: &[u8]) -> Self {
        Self(hex::encode(&blake3::hash(bytes).as_bytes()[..16]))
    }

    fn check(&self, bytes: &[u8]) -> Result<(), String> {
        (*self == Self::of(bytes)).then_some(()).ok_or_else(|| "they are not those that the build saw".into())
    }
}

/// What a build found out about a layer.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct Layer {
    pub(super) digest: String,
    /// The size of the blob.
    pub(super) size: u64,
    /// Where the file begins in the blob, after any tar headers.
    pub(super) start: u64,
    pub(super) zfile: Option<ZFile>,
    /// Where the index is in the LSMT file.
    pub(super) index: Range<u64>,
    pub(super) index_pin: Pin,
    /// One for each piece of the blob if the build has read it whole, and otherwise none.
    pub(super) pins: Vec<Pin>,
}

impl Layer {
    /// Gets a range of the blob until `check` accepts it.
    pub(super) async fn stored<T>(
        &self,
        remote: &Remote,
        range: Range<u64>,
        check: impl Fn(&[u8]) -> Result<T, String>,
    ) -> Result<T, oci::Error> {
        let wide = self.widen(&range)?;
        let checked = remote.range(&self.digest, wide.clone(), |bytes| {
            let pins = self.pins.iter().skip((wide.start / PIECE) as usize);
            pins.zip(bytes.chunks(PIECE as usize)).try_for_each(|(pin, it)| pin.check(it)).map_err(Failure::damaged)?;
            let wanted = (range.start - wide.start) as usize..(range.end - wide.start) as usize;
            check(&bytes[wanted]).map_err(Failure::damaged)
        });
        checked.await
    }

    /// What has to be read so that `range` can be checked.
    fn widen(&self, range: &Range<u64>) -> Result<Range<u64>, oci::Error> {
        if range.start > range.end || range.end > self.size {
            return Err(malformed("it is cut short"));
        }
        Ok(match self.pins[..] {
            [] => range.clone(),
            _ => range.start / PIECE * PIECE..range.end.next_multiple_of(PIECE).min(self.size),
        })
    }

    /// Gets a range of the LSMT file until `check` accepts it. A ZFile needs the `pages` of its table for that range.
    pub(super) async fn plain<T>(
        &self,
        remote: &Remote,
        range: Range<u64>,
        pages: &[Bytes],
        check: impl Fn(&[u8]) -> Result<T, String>,
    ) -> Result<T, oci::Error> {
        let (stored, decode) = self.locate(range, pages);
        self.stored(remote, stored, |bytes| check(&decode(bytes)?)).await
    }

    /// Where a range of the LSMT file is in the blob, and what turns those bytes into it.
    fn locate(&self, range: Range<u64>, pages: &[Bytes]) -> (Range<u64>, impl Fn(&[u8]) -> Decoded) {
        let zfile = self.zfile.as_ref().map(|zfile| (zfile, zfile.locate(&range, pages)));
        let stored = match &zfile {
            Some((_, blocks)) => blocks.stored.clone(),
            None => self.start + range.start..self.start + range.end,
        };
        let decode = move |bytes: &[u8]| match &zfile {
            Some((zfile, blocks)) => zfile.decode(blocks, bytes),
            None => Ok(bytes.to_vec()),
        };
        (stored, decode)
    }
}

/// Where an image's blobs are read from.
#[derive(Debug)]
pub(super) enum Blobs {
    Registry(Box<Remote>),
    Copy(ImageCopy),
}

/// Where a disk gets its pieces.
#[derive(Debug)]
pub(super) struct Shelf {
    pub(super) blobs: Blobs,
    pub(super) reference: Reference,
    pub(super) cache: Arc<dyn PieceCache>,
    pub(super) runtime: tokio::runtime::Handle,
}

/// A layer that is read through the cache.
#[derive(Debug)]
pub(super) struct Reader {
    layer: Layer,
    /// What the keys of its pieces are made from.
    identity: [u8; 32],
    pages: Vec<OnceLock<Bytes>>,
}

impl Reader {
    pub(super) fn new(reference: &Reference, layer: &Layer) -> Self {
        // A range cannot be checked against the blob's digest, so any registry could claim any digest. Pieces are
        // shared only within one repository, and only if they were checked in the same way.
        let identity = serde_json::json!([reference.registry, reference.repository, layer]).to_string();
        let pages = layer.zfile.iter().flat_map(|zfile| &zfile.pages).map(|_| OnceLock::new()).collect();
        Self { layer: layer.clone(), identity: blake3::derive_key("overlaybd layer", identity.as_bytes()), pages }
    }

    /// What `decode` makes of a range of the blob, which the cache keeps under `name`.
    fn cached(
        &self,
        shelf: &Shelf,
        name: &str,
        range: Range<u64>,
        decode: impl Fn(&[u8]) -> Decoded,
    ) -> Result<Bytes, Error> {
        let about =
            |error: oci::Error| error.about(format!("cannot read layer {} of {}", self.layer.digest, shelf.reference));
        let mut fetch = || match &shelf.blobs {
            Blobs::Registry(remote) => {
                Ok(shelf.runtime.block_on(self.layer.stored(remote, range.clone(), &decode)).map_err(about)?)
            }
            Blobs::Copy(copy) => {
                let wide = self.layer.widen(&range).map_err(about)?;
                let bytes = copy.read(&self.layer.digest, wide.clone())?;
                let wanted = &bytes[(range.start - wide.start) as usize..(range.end - wide.start) as usize];
                Ok(decode(wanted).map_err(|problem| about(malformed(problem)))?)
            }
        };
        shelf.cache.get(blake3::keyed_hash(&self.identity, name.as_bytes()).into(), &mut fetch)
    }

    /// The pages of the table for a range. They are got beforehand, since a fetch must not call the cache again.
    fn pages(&self, shelf: &Shelf, range: &Range<u64>) -> Result<Vec<Bytes>, Error> {
        let Some(zfile) = &self.layer.zfile else { return Ok(Vec::new()) };
        let page = |number: u64| {
            let found = zfile.pages.get(number as usize).zip(self.pages.get(number as usize));
            let (page, kept) = found.ok_or_else(|| malformed("a block is outside its table"))?;
            if let Some(bytes) = kept.get() {
                return Ok(bytes.clone());
            }
            let check = |bytes: &[u8]| page.pin.check(bytes).map(|()| bytes.to_vec());
            let bytes = self.cached(shelf, &format!("page {number}"), zfile.page_range(number), check)?;
            Ok(kept.get_or_init(|| bytes).clone())
        };
        zfile.pages_of(range).map(page).collect()
    }

    pub(super) fn index(&self, shelf: &Shelf) -> Result<Vec<Extent>, Error> {
        let Layer { index, index_pin, .. } = &self.layer;
        if index.is_empty() {
            return Ok(Vec::new());
        }
        let pages = self.pages(shelf, index)?;
        let (stored, decode) = self.layer.locate(index.clone(), &pages);
        let check = |bytes: &[u8]| decode(bytes).and_then(|plain| index_pin.check(&plain).map(|()| plain));
        let bytes = self.cached(shelf, "index", stored, check)?;
        Ok(lsmt::extents(&bytes, index.start).map_err(malformed)?)
    }

    /// Where a byte of the LSMT file is among the pieces. Those of a plain layer are its blob's, as its pins are.
    pub(super) fn position(&self, in_file: u64) -> u64 {
        if self.layer.zfile.is_some() { in_file } else { self.layer.start + in_file }
    }

    pub(super) fn piece(&self, shelf: &Shelf, number: u64) -> Result<Bytes, Error> {
        let (layer, name) = (&self.layer, format!("piece {number}"));
        let within = |size: u64| size.min(number * PIECE)..size.min((number + 1) * PIECE);
        match &layer.zfile {
            Some(zfile) => {
                let pages = self.pages(shelf, &within(zfile.plain_size))?;
                let (stored, decode) = layer.locate(within(zfile.plain_size), &pages);
                self.cached(shelf, &name, stored, decode)
            }
            None => self.cached(shelf, &name, within(layer.size), |bytes| Ok(bytes.to_vec())),
        }
    }
}
