//! Snapshots on a node's disk: a manifest, and the VMM's state beside it.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use hotbed_protocol::{LayerId, SnapshotId, node::Resources};
use serde::{Deserialize, Serialize};

use crate::{Context, Error, files};

const VERSION: u32 = 1;
const MANIFEST: &str = "manifest.json";
const STATE: &str = "state";

/// All that is needed to start a VM where another one stopped.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    /// What can run it.
    pub platform: Platform,
    /// The version of the control channel that the envd inside it speaks.
    pub control_version: u32,
    /// The size of the guest.
    pub resources: Resources,
    /// The layers of its memory, the lowest first.
    pub memory: Vec<LayerId>,
    /// Its disks, the root first.
    pub disks: Vec<DiskLayers>,
    /// For a snapshot that the node made by itself, a hash of all that went into it.
    pub recipe: Option<String>,
}

/// What a snapshot depends on outside itself.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Platform {
    /// `firecracker` or `qemu`.
    pub vmm: String,
    /// The VMM's release.
    pub vmm_version: String,
    /// Which set of virtual devices the driver gave the guest.
    pub devices: u32,
    /// The host's CPU model.
    pub cpu: String,
    /// The BLAKE3 hash of the guest's kernel.
    pub kernel: String,
}

/// One disk of a snapshot.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct DiskLayers {
    /// Its size in bytes.
    pub size: u64,
    /// Its layers, the lowest first.
    pub layers: Vec<LayerId>,
}

impl Manifest {
    /// Every layer that the snapshot refers to.
    pub fn layers(&self) -> impl Iterator<Item = &LayerId> {
        self.memory.iter().chain(self.disks.iter().flat_map(|disk| &disk.layers))
    }
}

/// The manifest as it is stored. The checksum covers the text of `manifest`, so that fields can be added to it.
#[derive(Serialize, Deserialize)]
struct Envelope<'a> {
    version: u32,
    state_blake3: String,
    manifest_blake3: String,
    #[serde(borrow)]
    manifest: &'a serde_json::value::RawValue,
}

#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

/// A snapshot whose manifest and state have been checked.
#[derive(Debug, Clone)]
pub struct Snapshot {
    /// Its id.
    pub id: SnapshotId,
    /// What it consists of.
    pub manifest: Manifest,
    /// The state of the VMM: its vCPUs and devices.
    pub state: Vec<u8>,
}

/// A folder with one folder for each snapshot.
#[derive(Debug, Clone)]
pub struct SnapshotDir(PathBuf);

impl SnapshotDir {
    /// The snapshots in the folder at `path`.
    pub fn new(path: PathBuf) -> Self {
        Self(path)
    }

    /// Stores a new snapshot, whose layers are committed already. The manifest is written last, so a snapshot exists
    /// whole or not at all.
    pub fn save(&self, manifest: Manifest, state: Vec<u8>) -> Result<Snapshot, Error> {
        let id = SnapshotId::random();
        let dir = self.0.join(id.as_str());
        files::create_private_dir(&dir)?;
        files::write_durably(&dir, STATE, &state)?;
        let body = serde_json::value::to_raw_value(&manifest).context("write in", &dir)?;
        let envelope = Envelope {
            version: VERSION,
            state_blake3: hash(&state),
            manifest_blake3: hash(body.get()),
            manifest: &body,
        };
        files::write_durably(&dir, MANIFEST, &serde_json::to_vec(&envelope).context("write in", &dir)?)?;
        files::sync(&self.0)?;
        Ok(Snapshot { id, manifest, state })
    }

    /// The ids of all snapshots, finished or not.
    pub fn ids(&self) -> Result<Vec<SnapshotId>, Error> {
        Ok(files::entries(&self.0)?.iter().filter_map(|path| path.file_name()?.to_str()?.parse().ok()).collect())
    }

    /// Reads and checks a snapshot. One that was never finished is `None`.
    pub fn load(&self, id: &SnapshotId) -> Result<Option<Snapshot>, Error> {
        let dir = self.0.join(id.as_str());
        let (path, state_path) = (dir.join(MANIFEST), dir.join(STATE));
        let text = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            text => text.context("read", &path)?,
        };
        let Versioned { version } = parse(&text, &path)?;
        if version > VERSION {
            return Err(Error::TooNew { path, version });
        }
        let envelope: Envelope = parse(&text, &path)?;
        if hash(envelope.manifest.get()) != envelope.manifest_blake3 {
            return Err(Error::damaged(&path, "its checksum does not match"));
        }
        let state = fs::read(&state_path).context("read", &state_path)?;
        if hash(&state) != envelope.state_blake3 {
            return Err(Error::damaged(&state_path, "it does not match its hash"));
        }
        Ok(Some(Snapshot { id: id.clone(), manifest: parse(envelope.manifest.get().as_bytes(), &path)?, state }))
    }

    /// Removes a snapshot, and leaves its layers.
    pub fn remove(&self, id: &SnapshotId) -> Result<(), Error> {
        let dir = self.0.join(id.as_str());
        files::remove(&dir.join(MANIFEST))?;
        files::remove(&dir)
    }
}

/// The BLAKE3 hash of `bytes`, in hex.
pub fn hash(bytes: impl AsRef<[u8]>) -> String {
    blake3::hash(bytes.as_ref()).to_string()
}

fn parse<'a, T: Deserialize<'a>>(text: &'a [u8], path: &Path) -> Result<T, Error> {
    serde_json::from_slice(text).map_err(|error| Error::damaged(path, error))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn saved() -> (tempfile::TempDir, SnapshotDir, Snapshot) {
        let temp = tempfile::tempdir().unwrap();
        let dir = SnapshotDir::new(temp.path().to_owned());
        let manifest = Manifest {
            platform: Platform {
                vmm: "qemu".into(),
                vmm_version: "7.2.0".into(),
                devices: 1,
                cpu: "some CPU".into(),
                kernel: hash("kernel"),
            },
            control_version: 1,
            resources: Resources { vcpus: 2, memory_mib: 512, disk_mib: 1024 },
            memory: vec![LayerId::random()],
            disks: vec![DiskLayers { size: 1 << 30, layers: vec![LayerId::random(), LayerId::random()] }],
            recipe: None,
        };
        let snapshot = dir.save(manifest, b"device state".to_vec()).unwrap();
        (temp, dir, snapshot)
    }

    fn file(dir: &SnapshotDir, snapshot: &Snapshot, name: &str) -> PathBuf {
        dir.0.join(snapshot.id.as_str()).join(name)
    }

    fn edit(dir: &SnapshotDir, snapshot: &Snapshot, from: &str, to: &str) {
        let path = file(dir, snapshot, MANIFEST);
        fs::write(&path, fs::read_to_string(&path).unwrap().replace(from, to)).unwrap();
    }

    #[test]
    fn a_snapshot_loads_as_it_was_saved() {
        let (_temp, dir, snapshot) = saved();
        assert_eq!(dir.ids().unwrap(), std::slice::from_ref(&snapshot.id));
        let loaded = dir.load(&snapshot.id).unwrap().unwrap();
        assert_eq!(loaded.manifest, snapshot.manifest);
        assert_eq!(loaded.state, b"device state");
    }

    #[test]
    fn a_snapshot_without_its_manifest_does_not_exist() {
        let (_temp, dir, snapshot) = saved();
        fs::remove_file(file(&dir, &snapshot, MANIFEST)).unwrap();
        assert!(dir.load(&snapshot.id).unwrap().is_none());
    }

    #[test]
    fn a_changed_manifest_or_state_is_damaged() {
        let (_temp, dir, snapshot) = saved();
        edit(&dir, &snapshot, "\"vcpus\":2", "\"vcpus\":3");
        assert!(matches!(dir.load(&snapshot.id), Err(Error::Damaged { path, .. }) if path.ends_with(MANIFEST)));
        edit(&dir, &snapshot, "\"vcpus\":3", "\"vcpus\":2");
        fs::write(file(&dir, &snapshot, STATE), b"device stale").unwrap();
        assert!(matches!(dir.load(&snapshot.id), Err(Error::Damaged { path, .. }) if path.ends_with(STATE)));
    }

    #[test]
    fn a_manifest_from_a_later_release_is_told_from_a_damaged_one() {
        let (_temp, dir, snapshot) = saved();
        edit(&dir, &snapshot, "{\"version\":1", "{\"version\":99");
        assert!(matches!(dir.load(&snapshot.id), Err(Error::TooNew { version: 99, .. })));
    }
}
