//! One suite for both backends. S3 is SeaweedFS, which `scripts/fixture-seaweedfs` installs.

mod cache;
mod collection;
mod peers;

use std::{
    fs,
    io::{BufRead, BufReader},
    path::PathBuf,
    process::{Child, Command, Stdio},
    sync::{Arc, LazyLock},
};

use hotbed_protocol::{LayerId, NodeId, SnapshotId, node::Resources};
use parking_lot::Mutex;

use super::*;
use crate::{
    layer::{CHUNK, Cache, LayerDir, Stack},
    oci::Registries,
    snapshot::{DiskLayers, DiskShape, Manifest, Platform, Purpose},
};

/// Runs each of these functions against a new repository of each backend.
macro_rules! on_both {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            #[test]
            fn in_a_folder() {
                super::$name(&super::Rig::new(super::Backend::PosixFs));
            }

            #[test]
            fn in_a_bucket() {
                super::$name(&super::Rig::new(super::Backend::S3));
            }
        }
    )*};
}
use on_both;

/// It ends with its standard input, and so with this process.
static SEAWEED: LazyLock<(String, Child)> = LazyLock::new(|| {
    // Cargo runs tests in their crate. A path fixed at compile time would outlive its clone in a shared `target`.
    let mut script = Command::new("../scripts/seaweedfs");
    let (mut server, mut port) = (script.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap(), String::new());
    assert!(BufReader::new(server.stdout.take().unwrap()).read_line(&mut port).unwrap() > 0, "no SeaweedFS");
    (format!("http://127.0.0.1:{}", port.trim()), server)
});

/// Sees each call's verb and key before it is made, and may say that it goes wrong.
type Hook = Arc<dyn Fn(&str, &str) -> Option<Mishap> + Send + Sync>;

enum Mishap {
    Down,
    Flip,
}

#[derive(Clone)]
struct Watched(Arc<dyn Objects>, Arc<Mutex<Option<Hook>>>);

impl fmt::Debug for Watched {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Watched {
    /// Whether to flip a bit.
    fn ask(&self, verb: &str, key: &str) -> Result<bool, Fault> {
        let hook = self.1.lock().clone();
        match hook.and_then(|hook| hook(verb, key)) {
            Some(Mishap::Down) => Err(Fault::Passing("it is down".into())),
            mishap => Ok(mishap.is_some()),
        }
    }
}

impl Objects for Watched {
    fn put(&self, key: &str, bytes: &Bytes) -> Result<(), Fault> {
        self.ask("put", key).and_then(|_| self.0.put(key, bytes))
    }

    fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Option<Bytes>, Fault> {
        let flip = u8::from(self.ask("get", key)?);
        let flipped = |bytes: Bytes| {
            let mut bytes = bytes.to_vec();
            let middle = bytes.len() / 2;
            bytes[middle] ^= flip;
            bytes.into()
        };
        Ok(self.0.get(key, range)?.map(flipped))
    }

    fn list(&self, folder: &str) -> Result<Vec<Listed>, Fault> {
        self.ask("list", folder).and_then(|_| self.0.list(folder))
    }

    fn delete(&self, key: &str) -> Result<(), Fault> {
        self.ask("delete", key).and_then(|_| self.0.delete(key))
    }
}

struct Rig {
    repository: Arc<Repository>,
    settings: RepositorySettings,
    hook: Arc<Mutex<Option<Hook>>>,
    dir: tempfile::TempDir,
}

/// The layers of one node, as its runner and as its store see them.
struct Node {
    runner: LayerDir,
    store: Arc<LayerDir>,
    cache: Arc<Cache>,
    path: PathBuf,
}

impl Rig {
    fn new(backend: Backend) -> Self {
        let (dir, hook) = (tempfile::tempdir().unwrap(), Arc::default());
        let settings = match backend {
            Backend::PosixFs => RepositorySettings::default(),
            Backend::S3 => RepositorySettings {
                backend,
                bucket: Some("hotbed".into()),
                region: Some("us-east-1".into()),
                prefix: format!("/tests/{}", SnapshotId::random()),
                endpoint: Some(SEAWEED.0.clone()),
                path_style: true,
                access_key_id: Some("tester".into()),
                secret_access_key: Some("sesame".to_owned().into()),
                ..Default::default()
            },
        };
        let plain = Repository::open(&settings, dir.path()).unwrap();
        plain.objects.prepare().unwrap();
        let objects = Watched(plain.objects.into(), Arc::clone(&hook));
        Self {
            repository: Arc::new(Repository {
                objects: Box::new(objects),
                attempts: 3,
                data_dir: None,
                location: plain.location,
                secret_key: Some(hotbed_protocol::Secret::random()),
            }),
            settings,
            hook,
            dir,
        }
    }

    fn watch(&self, hook: impl Fn(&str, &str) -> Option<Mishap> + Send + Sync + 'static) {
        *self.hook.lock() = Some(Arc::new(hook));
    }

    /// Starts or restarts a node whose cache holds this many chunks.
    fn node(&self, name: &str, chunks: u64) -> Node {
        let path = self.dir.path().join(name);
        fs::create_dir_all(&path).unwrap();
        let (store, cache) = LayerDir::with_cache(path.clone(), path.with_extension("pieces")).unwrap();
        let runner = LayerDir::new(path.clone());
        [&runner, &store].iter().for_each(|dir| dir.set_repository(self.repository.clone()));
        cache.configure(chunks * CHUNK, Registries::new(&Default::default()).unwrap());
        cache.tidy().unwrap();
        Node { runner, store, cache, path }
    }

    fn holds(&self) -> Holds {
        Holds::new(self.repository.clone(), &NodeId::random(), Default::default())
    }

    fn names(&self, folder: &str) -> Vec<String> {
        self.repository.list(folder).unwrap().into_iter().map(|listed| listed.name).collect()
    }
}

impl Node {
    /// Seals and hashes a layer.
    fn seal(&self, bytes: &[u8]) -> LayerId {
        let file = self.runner.scratch_file().unwrap();
        fs::write(&file, bytes).unwrap();
        let id = self.runner.import(file.as_file()).unwrap();
        self.runner.commit(&id).map(|()| id).unwrap()
    }

    fn upload(&self, bytes: &[u8]) -> LayerId {
        let id = self.seal(bytes);
        self.runner.upload(&id, None, &|| false).map(|()| id).unwrap()
    }

    fn open(&self, id: &LayerId, size: usize) -> Stack {
        assert!(self.runner.summon(id).unwrap());
        self.store.stack(std::slice::from_ref(id), size as u64).unwrap()
    }
}

fn noise(seed: u8, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    blake3::Hasher::new().update(&[seed]).finalize_xof().fill(&mut bytes);
    bytes
}

fn contents(stack: &Stack) -> Result<Vec<u8>, Error> {
    let mut bytes = vec![0xaa; stack.size() as usize];
    bytes.chunks_mut(200_001).enumerate().try_for_each(|(n, piece)| stack.read_at(piece, n as u64 * 200_001))?;
    Ok(bytes)
}

fn manifest(layers: &[LayerId]) -> Manifest {
    let text = String::new;
    Manifest {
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
        state_blake3: hash("state"),
        memory: Vec::new(),
        disks: vec![DiskLayers { shape: DiskShape::root(1), layers: layers.to_vec() }],
        purpose: Purpose::Taken { env: [("LINES".into(), "one\ntwo".into())].into(), synced: true },
    }
}

on_both!(an_entry_is_replaced_whole_checked_when_read_and_deleted_with_its_working_set);

fn an_entry_is_replaced_whole_checked_when_read_and_deleted_with_its_working_set(rig: &Rig) {
    let (repository, id, layer) = (&rig.repository, SnapshotId::random(), LayerId::random());
    assert_eq!(repository.entry(Shelf::Snapshots, &id).unwrap(), None);
    for manifest in [manifest(&[]), manifest(std::slice::from_ref(&layer))] {
        repository.put_entry(Shelf::Snapshots, &id, &manifest, b"state").unwrap();
        assert_eq!(repository.entry(Shelf::Snapshots, &id).unwrap(), Some((manifest, b"state".into())));
    }
    assert_eq!(repository.entry(Shelf::Steps, &id).unwrap(), None);
    let chunks = [(layer, [1, 5].into())].into();
    repository.put_working_set(&id, &chunks).unwrap();
    assert_eq!(repository.working_set(&id).unwrap(), chunks);

    rig.watch(|_, _| Some(Mishap::Flip));
    for error in [repository.entry(Shelf::Snapshots, &id).unwrap_err(), repository.working_set(&id).unwrap_err()] {
        assert!(error.to_string().contains("in 3 attempts: it is damaged"), "{error}");
    }
    (0..2).for_each(|_| repository.delete_entry(Shelf::Snapshots, &id).unwrap());
    assert!(rig.names("snapshots").is_empty() && rig.names(WORKING_SETS).is_empty());
}

#[test]
fn a_listing_of_a_bucket_goes_past_its_first_page() {
    let (rig, keys) = (Rig::new(Backend::S3), Vec::from_iter((0..1003).map(|n| format!("{LAYERS}/{n}"))));
    crate::parallel::each(&keys, 8, |key| rig.repository.put(key, "")).unwrap();
    assert_eq!(rig.names(LAYERS).len(), keys.len());
}

#[test]
fn a_wrong_bucket_or_key_or_a_folder_that_has_gone_is_not_taken_for_an_empty_repository() {
    let (rig, id) = (Rig::new(Backend::S3), SnapshotId::random());
    let settings = RepositorySettings { attempts: 2, ..rig.settings.clone() };
    for (settings, cause) in [
        (RepositorySettings { bucket: Some("other".into()), ..settings.clone() }, "NoSuchBucket"),
        (RepositorySettings { access_key_id: Some("stranger".into()), ..settings.clone() }, "403"),
        (RepositorySettings { endpoint: Some("http://127.0.0.1:1".into()), ..settings }, "refused"),
    ] {
        let error = Repository::open(&settings, rig.dir.path()).unwrap().entry(Shelf::Snapshots, &id).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
    let (dir, cluster) = (tempfile::tempdir().unwrap(), hotbed_protocol::ClusterId::random());
    let folder = Repository::open(&RepositorySettings::default(), dir.path()).unwrap();
    folder.initialize(&cluster).unwrap();
    folder.join(&cluster).unwrap();
    assert!(folder.entry(Shelf::Snapshots, &id).unwrap().is_none());
    fs::remove_dir_all(dir.path().join("repository")).unwrap();
    assert!(matches!(folder.entry(Shelf::Snapshots, &id), Err(Error::Repository(_))));
}
