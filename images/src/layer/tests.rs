//! Layers against a plain array of bytes.

use std::{
    fs,
    os::unix::fs::{FileExt, MetadataExt},
    path::Path,
    sync::Arc,
};

use hotbed_protocol::LayerId;
use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};

use super::{index::Index, *};
use crate::Error;

const SIZE: u64 = 96 * BLOCK;

#[derive(Debug, Clone)]
enum Step {
    Write(u64, u64, u8),
    Zero(u64, u64),
    Cut,
    Seal,
    /// Seals, and merges the layers from one on into one.
    Compact(prop::sample::Index),
    /// Seals, commits all, and opens the layers anew from their files.
    Reopen,
}

fn step() -> impl Strategy<Value = Step> {
    let range = || {
        let blocks = (0..96u64, 0..48u64).prop_map(|(start, len)| (start * BLOCK, len * BLOCK));
        prop_oneof![(0..SIZE, 0..3 * BLOCK), blocks].prop_map(|(start, len)| (start, len.min(SIZE - start)))
    };
    prop_oneof![
        6 => (range(), any::<u8>()).prop_map(|((start, len), salt)| Step::Write(start, len, salt)),
        3 => range().prop_map(|(start, len)| Step::Zero(start, len)),
        1 => Just(Step::Cut),
        2 => Just(Step::Seal),
        1 => any::<prop::sample::Index>().prop_map(Step::Compact),
        1 => Just(Step::Reopen),
    ]
}

fn open(path: &Path, layers: &[LayerId]) -> (Arc<LayerDir>, Disk) {
    let dir = Arc::new(LayerDir::new(path.to_owned()));
    let disk = Disk::open(dir.clone(), Arc::new(dir.stack(layers, SIZE).unwrap())).unwrap();
    (dir, disk)
}

fn seal(disk: &Disk) -> Vec<LayerId> {
    disk.cut().unwrap();
    disk.seal().unwrap()
}

fn contents(disk: &Disk) -> Result<Vec<u8>, Error> {
    let mut bytes = vec![0xaa; SIZE as usize];
    // In pieces that line up with no block or chunk.
    bytes.chunks_mut(50_001).enumerate().try_for_each(|(n, piece)| disk.read_at(piece, n as u64 * 50_001))?;
    Ok(bytes)
}

proptest! {
    #![proptest_config(Config { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_disk_reads_as_an_array_that_took_the_same_steps(steps in prop::collection::vec(step(), 1..40)) {
        let temp = tempfile::tempdir().unwrap();
        let (mut model, mut layers, mut sealed) = (vec![0u8; SIZE as usize], Vec::new(), Vec::new());
        let (mut dir, mut disk) = open(temp.path(), &layers);
        for step in steps {
            match step {
                Step::Write(start, len, salt) => {
                    let bytes: Vec<u8> = (0..len).map(|n| (n % 251) as u8 ^ salt).collect();
                    disk.write_at(&bytes, start).unwrap();
                    model[start as usize..][..bytes.len()].copy_from_slice(&bytes);
                }
                Step::Zero(start, len) => {
                    disk.zero(start, len).unwrap();
                    model[start as usize..][..len as usize].fill(0);
                }
                Step::Cut => disk.cut().unwrap(),
                Step::Seal | Step::Compact(_) | Step::Reopen => {
                    layers = seal(&disk);
                    sealed.push((layers.clone(), model.clone()));
                    if let (Step::Compact(from), false) = (&step, layers.is_empty()) {
                        let run = layers.split_off(from.index(layers.len()));
                        layers.push(dir.merge(&run).unwrap());
                        disk.rebase(Arc::new(dir.stack(&layers, SIZE).unwrap())).unwrap();
                    }
                    if matches!(step, Step::Reopen) {
                        layers.iter().for_each(|layer| dir.commit(layer).unwrap());
                        (dir, disk) = open(temp.path(), &layers);
                    }
                }
            }
            prop_assert!(contents(&disk).unwrap() == model);
        }
        for (layers, model) in &sealed {
            prop_assert!(contents(&open(temp.path(), layers).1).unwrap() == *model);
        }
    }
}

fn committed_layer(path: &Path) -> LayerId {
    let (dir, disk) = open(path, &[]);
    disk.write_at(&vec![9; SIZE as usize], 0).unwrap();
    let id = seal(&disk).remove(0);
    dir.commit(&id).unwrap();
    id
}

#[test]
fn an_imported_file_hides_what_is_below_its_zeros_but_not_below_its_holes() {
    let temp = tempfile::tempdir().unwrap();
    let (below, dir) = (committed_layer(temp.path()), LayerDir::new(temp.path().to_owned()));
    let mut expected = vec![9; SIZE as usize];
    expected[BLOCK as usize..65 * BLOCK as usize].fill(0);
    expected[70 * BLOCK as usize..71 * BLOCK as usize].fill(5);
    // One can be linked, and the other has to be copied.
    let beside = dir.scratch_file().unwrap();
    let in_memory = fs::File::from(rustix::fs::memfd_create("dump", rustix::fs::MemfdFlags::CLOEXEC).unwrap());
    for file in [beside.as_file(), &in_memory] {
        file.set_len(SIZE).unwrap();
        file.write_all_at(&[0; 64 * BLOCK as usize], BLOCK).unwrap();
        file.write_all_at(&[5; BLOCK as usize], 70 * BLOCK).unwrap();
        let top = dir.import(file).unwrap();
        let stored = fs::metadata(temp.path().join(format!("{top}.data"))).unwrap().blocks() * 512;
        assert!(contents(&open(temp.path(), &[below.clone(), top]).1).unwrap() == expected);
        assert!(stored < 8 * BLOCK, "zeros take {stored} bytes");
    }
}

#[test]
fn a_changed_byte_of_data_fails_the_reads_of_its_chunk_alone() {
    let temp = tempfile::tempdir().unwrap();
    let id = committed_layer(temp.path());
    let data = fs::OpenOptions::new().write(true).open(temp.path().join(format!("{id}.data"))).unwrap();
    data.write_all_at(&[8], SIZE - 1).unwrap();
    let (dir, disk) = open(temp.path(), std::slice::from_ref(&id));
    assert!(matches!(dir.verify(&id), Err(Error::Damaged { .. })));
    assert!(matches!(dir.merge(&[id]), Err(Error::Damaged { .. })));
    assert!(matches!(contents(&disk), Err(Error::Damaged { .. })));
    disk.read_at(&mut [0; 512], 0).unwrap();
}

#[test]
fn an_index_with_any_byte_changed_or_missing_is_refused() {
    let temp = tempfile::tempdir().unwrap();
    let path = temp.path().join(format!("{}.index", committed_layer(temp.path())));
    let good = fs::read(&path).unwrap();
    assert_eq!(Index::decode(&good, &path).unwrap().encode(), good);
    for at in 0..good.len() {
        let mut bad = good.clone();
        bad[at] ^= 1;
        assert!(matches!(Index::decode(&bad, &path), Err(Error::Damaged { .. })), "byte {at}");
        assert!(matches!(Index::decode(&good[..at], &path), Err(Error::Damaged { .. })), "length {at}");
    }
}

#[test]
fn a_request_past_the_end_is_refused() {
    let temp = tempfile::tempdir().unwrap();
    let (_, disk) = open(temp.path(), &[]);
    assert!(matches!(disk.write_at(&[1; 2], SIZE - 1), Err(Error::OutOfRange { .. })));
    assert!(matches!(disk.zero(1, u64::MAX), Err(Error::OutOfRange { .. })));
    assert!(matches!(disk.read_at(&mut [0], SIZE), Err(Error::OutOfRange { .. })));
}
