//! The store, through its socket and a real FUSE mount. These need root.

use std::{
    fs::{self, File, OpenOptions},
    os::unix::fs::FileExt,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use hotbed_protocol::LayerId;
use rustix::fs::{FallocateFlags, fallocate};

use super::*;

const SIZE: u64 = 1 << 20;
const PUNCH: FallocateFlags = FallocateFlags::PUNCH_HOLE.union(FallocateFlags::KEEP_SIZE);

struct Fixture {
    client: Client,
    layout: Layout,
    /// A committed layer of sevens.
    base: LayerId,
    server: Option<JoinHandle<()>>,
    _dir: tempfile::TempDir,
}

impl Fixture {
    fn start() -> Self {
        // Longer than the address of a Unix socket can be.
        let dir = tempfile::TempDir::with_prefix("x".repeat(120)).unwrap();
        let layout = Layout::new(dir.path());
        let server = thread::spawn({
            let layout = layout.clone();
            move || serve(&layout, None).unwrap()
        });
        let deadline = Instant::now() + Duration::from_secs(30);
        let client = Client::new(&layout);
        while let Err(error) = client.process() {
            assert!(Instant::now() < deadline && !server.is_finished(), "{error}");
            thread::sleep(Duration::from_millis(5));
        }
        let layers = LayerDir::new(layout.layers.clone());
        let file = layers.scratch_file().unwrap();
        fs::write(&file, vec![7; SIZE as usize]).unwrap();
        let base = layers.import(file.as_file()).unwrap();
        layers.commit(&base).unwrap();
        Self { client, layout, base, server: Some(server), _dir: dir }
    }

    fn disk(&self) -> Export {
        self.client.open_disk(std::slice::from_ref(&self.base), SIZE, Transport::Fuse).unwrap()
    }
}

impl Drop for Fixture {
    fn drop(&mut self) {
        self.client.stop().unwrap();
        self.server.take().unwrap().join().unwrap();
    }
}

fn open(path: &Path) -> File {
    OpenOptions::new().read(true).write(true).open(path).unwrap()
}

#[test]
fn a_disk_keeps_its_writes_to_itself_until_they_are_sealed() {
    let store = Fixture::start();
    let (disk, sibling) = (store.disk(), store.disk());
    let mut expected = vec![7; SIZE as usize];
    open(disk.path()).write_all_at(b"hello", 4094).unwrap();
    expected[4094..4099].copy_from_slice(b"hello");
    fallocate(open(disk.path()), PUNCH, 10_000, 20_000).unwrap();
    expected[10_000..30_000].fill(0);
    assert!(fs::read(disk.path()).unwrap() == expected);
    assert!(fs::read(sibling.path()).unwrap() == vec![7; SIZE as usize]);

    disk.cut().unwrap();
    open(disk.path()).write_all_at(b"later", 0).unwrap();
    let layers = disk.seal().unwrap();
    let child = store.client.open_disk(&layers, SIZE, Transport::Fuse).unwrap();
    assert!(fs::read(child.path()).unwrap() == expected);
}

#[test]
fn a_closed_disk_leaves_no_file() {
    let store = Fixture::start();
    let before = files::entries(&store.layout.layers).unwrap().len();
    let disk = store.disk();
    let path = disk.path().to_owned();
    open(&path).write_all_at(b"gone", 0).unwrap();
    drop(disk);
    assert!(!path.exists());
    // The thread that answered the write may hold the disk a moment longer.
    let deadline = Instant::now() + Duration::from_secs(30);
    while files::entries(&store.layout.layers).unwrap().len() != before {
        assert!(Instant::now() < deadline, "the disk's file stays");
        thread::sleep(Duration::from_millis(5));
    }
}

#[test]
fn memory_refuses_writes_and_is_unharmed_by_a_punch() {
    let store = Fixture::start();
    let memory = store.client.open_memory(std::slice::from_ref(&store.base), SIZE).unwrap();
    let file = open(memory.path());
    assert_eq!(file.write_all_at(b"no", 0).unwrap_err().raw_os_error(), Some(libc::EROFS));
    fallocate(&file, PUNCH, 0, SIZE).unwrap();
    assert!(fs::read(memory.path()).unwrap() == vec![7; SIZE as usize]);
}

#[test]
fn a_later_client_takes_over_the_exports_that_it_names_and_closes_the_rest() {
    let store = Fixture::start();
    let (kept, other) = (std::mem::ManuallyDrop::new(store.disk()), std::mem::ManuallyDrop::new(store.disk()));
    open(kept.path()).write_all_at(b"kept", 0).unwrap();
    let later = Client::new(&store.layout);
    later.close_all_but([kept.name()]).unwrap();
    assert!(!other.path().exists());
    assert!(fs::read(later.adopt(kept.name().clone()).path()).unwrap().starts_with(b"kept"));
}

#[test]
fn a_missing_layer_is_named() {
    let (store, missing) = (Fixture::start(), LayerId::random());
    let error = store.client.open_disk(std::slice::from_ref(&missing), SIZE, Transport::Fuse).unwrap_err();
    assert!(error.to_string().contains(missing.as_str()), "{error}");
}
