//! Indexes whose checksums are right, and whose fields may be anything.

use std::{fs, path::Path};

use bytes::Bytes;
use hotbed_fuzz::fuzz;
use hotbed_protocol::LayerId;

use super::{
    BLOCK, CHUNK, LayerDir,
    extents::Extents,
    index::{Index, Kind},
    packs::{self, Pack, Packs},
};

const SIZE: u64 = 4 * CHUNK;

fn index(hashed: bool) -> Index {
    let mut extents = Extents::default();
    extents.set(0..BLOCK, Kind::Zeros);
    extents.set(2 * BLOCK..2 * BLOCK + CHUNK, Kind::Data);
    extents.set(SIZE - BLOCK..SIZE, Kind::Data);
    let hashes = [CHUNK, BLOCK].map(|len| blake3::hash(&vec![0; len as usize]).into());
    Index { hashes: hashed.then(|| hashes.into()), ..Index::new(SIZE, extents) }
}

fn unsummed(mut bytes: Vec<u8>) -> Vec<u8> {
    bytes.truncate(bytes.len() - 32);
    bytes
}

fn summed(body: &[u8]) -> Vec<u8> {
    [body, blake3::hash(body).as_bytes()].concat()
}

/// Reads the start and the end of each extent of a layer with this index, whose data file has [`SIZE`] bytes.
fn read_layer(folder: &Path, index: &[u8]) -> Result<(), crate::Error> {
    let id: LayerId = "layer".parse().unwrap();
    fs::write(folder.join("layer.index"), index).unwrap();
    fs::File::create(folder.join("layer.data")).unwrap().set_len(SIZE).unwrap();
    let Index { size, extents, .. } = Index::decode(index, folder)?;
    let stack = LayerDir::new(folder.into()).stack(&[id], size)?;
    let mut places = extents.iter().flat_map(|(range, _)| [range.start, range.end - 1]);
    places.try_for_each(|at| stack.read_at(&mut [0], at))
}

#[test]
fn fuzzed_layer_indexes_are_refused_or_can_be_read() {
    let folder = tempfile::tempdir().unwrap();
    let foreign = Index { overlaybd: Some("{}".into()), ..Index::new(SIZE, Extents::default()) };
    fuzz(&[index(false), index(true), foreign].map(|index| unsummed(index.encode())), |body| {
        let Ok(index) = Index::decode(&summed(body), folder.path()) else { return false };
        assert_eq!(Index::decode(&index.encode(), folder.path()).unwrap(), index);
        read_layer(folder.path(), &summed(body)).is_ok()
    });
}

#[test]
fn an_index_that_claims_more_data_than_its_file_has_is_damaged() {
    let (folder, mut extents) = (tempfile::tempdir().unwrap(), Extents::default());
    extents.set(0..1 << 56, Kind::Data);
    let outcome = read_layer(folder.path(), &Index::new(1 << 56, extents).encode());
    assert!(matches!(outcome, Err(crate::Error::Damaged { .. })), "{outcome:?}");
}

#[test]
fn fuzzed_pack_indexes_are_refused_or_place_every_chunk() {
    let (id, path): (LayerId, _) = ("layer".parse().unwrap(), Path::new("index"));
    let chunks = [CHUNK, BLOCK].map(|len| Ok(Bytes::from(vec![0; len as usize])));
    let (pack, stored) = Pack::make(chunks.into_iter(), None, path).unwrap();
    let seed = Packs { all: vec![pack], is_encrypted: false }.encode(&id, &index(true));
    fuzz(&[unsummed(seed)], |body| {
        let mut bytes = body.to_vec();
        // The layer's own index, within, has a checksum too.
        let len = bytes.get(12..20).map_or(0, |len| u64::from_le_bytes(len.try_into().unwrap()) as usize);
        if let Some((inner, sum)) = bytes.get_mut(20..len.saturating_add(20)).and_then(|it| it.split_last_chunk_mut()) {
            *sum = blake3::hash(inner).into();
        }
        bytes.extend(packs::checksum(&id, &bytes));
        let Ok((index, packs)) = Packs::decode(&id, &bytes, path) else { return false };
        (0..index.data_len().div_ceil(CHUNK) as usize).all(|chunk| {
            let place = packs.all[chunk / packs::PACK].place(chunk);
            assert!(!place.is_empty() && place.end <= packs.len());
            let packed = stored.get(place.start as usize..place.end as usize).unwrap_or_default();
            packs::unpack(Bytes::copy_from_slice(packed), CHUNK, None).is_some()
        })
    });
}
