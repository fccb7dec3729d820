//! Saving, compacting and collecting, on real files.

mod remote;

use std::{collections::BTreeMap, fs, os::unix::fs::FileExt};

use hotbed_images::{
    layer::BLOCK,
    snapshot::{DiskShape, Platform},
};
use hotbed_protocol::node::Resources;

use super::*;

const SIZE: u64 = 1 << 20;

pub(crate) fn open(dir: &tempfile::TempDir) -> Arc<Library> {
    Arc::new(open_with(dir, &RepositorySettings::default(), &CacheSettings::default()).unwrap())
}

fn open_with(
    dir: &tempfile::TempDir,
    repository: &RepositorySettings,
    cache: &CacheSettings,
) -> Result<Library, Error> {
    let node = hotbed_images::snapshot::hash(dir.path().to_str().unwrap())[..20].parse().unwrap();
    let (bare, cluster) = (Repository::open(repository, dir.path()).unwrap(), "cluster".parse().unwrap());
    if bare.joined().unwrap().is_none() {
        bare.initialize(&cluster).unwrap();
        bare.join(&cluster).unwrap();
    }
    Library::open(Plan { data_dir: dir.path().to_owned(), node, max_layers: 4, repository, cache, secret_key: None })
}

/// A layer with `number` in its block `number`, and in block 0.
fn layer(library: &Library, number: u8) -> Lease {
    let file = library.layers.dir.scratch_file().unwrap();
    file.as_file().set_len(SIZE).unwrap();
    for block in [0, u64::from(number)] {
        file.as_file().write_all_at(&[number; BLOCK as usize], block * BLOCK).unwrap();
    }
    library.layers.lease(&library.layers.dir.import(file.as_file()).unwrap())
}

pub(crate) async fn keep(library: &Library, disk: &[Lease]) -> Key {
    keep_as(library, disk, Purpose::Taken { env: BTreeMap::new(), synced: true }).await
}

async fn keep_as(library: &Library, disk: &[Lease], purpose: Purpose) -> Key {
    let text = String::new;
    let image = Image {
        platform: Platform {
            vmm: text(),
            vmm_version: text(),
            devices: 1,
            cpu: text(),
            kernel: text(),
            host_kernel: None,
        },
        control_version: 1,
        resources: Resources { vcpus: 1, memory_mib: 1, disk_mib: 1 },
        memory: Vec::new(),
        disks: vec![Disk { shape: DiskShape::root(1), layers: disk.to_vec() }],
        state: Arc::default(),
    };
    let key = Key::Snapshot(SnapshotId::random());
    let stored = library.keep(key.clone(), image, purpose);
    stored.reach(if stored.is_builtin() { Durability::Local } else { Durability::Committed }).await.unwrap();
    key
}

/// The first byte of each of the first `blocks` blocks.
fn read(library: &Library, key: &Key, blocks: u64) -> Vec<u8> {
    let stack = library.layers.dir.stack(&ids(&library.get(key).unwrap().disk_image().disks[0].layers), SIZE).unwrap();
    let first_byte = |block| {
        let mut byte = [0];
        stack.read_at(&mut byte, block * BLOCK).map(|()| byte[0]).unwrap()
    };
    (0..blocks).map(first_byte).collect()
}

fn layers_after_a_sweep(library: &Library) -> usize {
    library.layers.sweep().unwrap();
    library.layers.dir.ids().unwrap().len()
}

#[tokio::test]
async fn a_layer_stays_while_a_snapshot_or_a_vm_has_it_and_no_longer() {
    let dir = tempfile::tempdir().unwrap();
    let library = open(&dir);
    let (shared, _unused) = (layer(&library, 1), layer(&library, 2).id.clone());
    let key = keep(&library, &[shared.clone(), layer(&library, 3)]).await;
    assert_eq!(layers_after_a_sweep(&library), 2);
    library.discard(key).await.unwrap();
    assert_eq!(layers_after_a_sweep(&library), 1);
    drop(shared);
    assert_eq!(layers_after_a_sweep(&library), 0);
}

#[tokio::test]
async fn every_generation_reads_the_same_after_compaction_and_a_restart() {
    let dir = tempfile::tempdir().unwrap();
    let (library, mut stack, mut keys) = (open(&dir), Vec::new(), Vec::new());
    for number in 1..=24 {
        stack = shorten(&stack);
        stack.push(layer(&library, number));
        keys.push(keep(&library, &stack).await);
        library.compact(&stack).unwrap();
        library.layers.sweep().unwrap();
    }
    drop((library, stack));

    let library = open(&dir);
    library.layers.sweep().unwrap();
    for (newest, key) in (1..).zip(&keys) {
        let expected: Vec<u8> = [newest].into_iter().chain((1..=24).map(|n| if n <= newest { n } else { 0 })).collect();
        assert_eq!(read(&library, key, 25), expected);
        assert!(library.get(key).unwrap().disk_image().disks[0].layers.len() <= 4);
    }
}

#[tokio::test]
async fn an_unreadable_manifest_keeps_every_layer_until_it_is_deleted() {
    let dir = tempfile::tempdir().unwrap();
    let first = open(&dir);
    let key = keep(&first, &[layer(&first, 1)]).await;
    let folder = dir.path().join("snapshots").join(first.get(&key).unwrap().id.as_str());
    fs::write(folder.join("manifest.json"), "{").unwrap();

    let second = open(&dir);
    assert!(second.damage(&key).unwrap().contains("damaged"));
    assert_eq!(layers_after_a_sweep(&second), 1);
    second.discard(key).await.unwrap();
    assert_eq!(layers_after_a_sweep(&second), 0);
}

#[tokio::test]
async fn stored_bytes_count_each_layer_once_and_leave_out_the_shared_base() {
    let dir = tempfile::tempdir().unwrap();
    let library = open(&dir);
    let [root, booted, common, own] = [1, 2, 3, 4].map(|number| layer(&library, number));
    let base = keep_as(&library, &[root.clone(), booted.clone()], Purpose::Builtin { recipe: String::new() }).await;
    let first = keep(&library, &[root.clone(), booted.clone(), common.clone()]).await;
    let second = keep(&library, &[root, booted, common, own]).await;
    let blocks = |library: &Library| {
        library.tidy().unwrap();
        [&base, &first, &second].map(|key| library.stored_bytes(key) / BLOCK)
    };
    assert_eq!(blocks(&library), [0, 1, 3]);
    library.discard(first.clone()).await.unwrap();
    assert_eq!(blocks(&library), [0, 0, 4]);
    assert_eq!(blocks(&open(&dir)), [0, 0, 4]);
}
