//! Snapshots on a node's disk: a manifest, and the VMM's state beside it.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
};

use hotbed_protocol::{LayerId, SnapshotId, function::Program, guest::Mount, node::Resources};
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
    /// The BLAKE3 hash of the VMM's state.
    pub state_blake3: String,
    /// The layers of its memory, the lowest first. Without any, its guest boots from its disk.
    pub memory: Vec<LayerId>,
    /// Its disks, the root first.
    pub disks: Vec<DiskLayers>,
    /// What it is for.
    pub purpose: Purpose,
}

/// Why a snapshot is kept.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    /// The node made it by itself, and can make it again.
    Builtin {
        /// A hash of all that went into it.
        recipe: String,
    },
    /// A client took it of a sandbox.
    Taken {
        /// That sandbox's variables.
        env: BTreeMap<String, String>,
        /// Whether its guest had written out all its files, so that its disks are whole without its memory.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        synced: bool,
    },
    /// It is a build of a template.
    Built {
        /// The variables of every command in its sandboxes.
        env: BTreeMap<String, String>,
        /// Those of its start command, and of the steps of a build that starts from it.
        build_env: BTreeMap<String, String>,
        /// The command that it has running.
        start: Option<String>,
        /// The command that says when that is ready.
        ready: Option<String>,
        /// The program that it has running instead, if it is a version of a function.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        program: Option<Program>,
    },
    /// It is a disk as a step of a build left it, and can be made again. Its `disk_mib` is the size of the filesystem.
    Step {
        /// How many MiB are free in it.
        free_mib: u32,
    },
    /// It is a paused sandbox, and this is the runner's record of that.
    Pause(serde_json::Value),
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
    /// The major and minor version of the host's kernel, where the VMM's state depends on it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host_kernel: Option<String>,
}

/// One disk of a snapshot.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct DiskLayers {
    /// All but its bytes.
    #[serde(flatten)]
    pub shape: DiskShape,
    /// Its layers, the lowest first.
    pub layers: Vec<LayerId>,
}

/// What a disk is, whatever has been written to it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct DiskShape {
    /// Its size in bytes.
    pub size: u64,
    /// How many of its lowest layers came from a build. Others have them too, so they are never merged.
    #[serde(default = "one")]
    pub shared: usize,
    /// Where the guest sees it, unless it is the root.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mount: Option<Mount>,
}

fn one() -> usize {
    1
}

impl DiskShape {
    /// A root disk on one shared layer.
    pub fn root(mib: u32) -> Self {
        Self { size: u64::from(mib) << 20, shared: one(), mount: None }
    }
}

impl Purpose {
    /// The program that it has running, if it is a version of a function.
    pub fn program(&self) -> Option<&Program> {
        if let Self::Built { program, .. } = self { program.as_ref() } else { None }
    }

    /// The variables that its sandboxes start with.
    pub fn env(&self) -> BTreeMap<String, String> {
        match self {
            Self::Taken { env, .. } | Self::Built { env, .. } => env.clone(),
            Self::Builtin { .. } | Self::Step { .. } | Self::Pause(_) => BTreeMap::new(),
        }
    }
}

impl Manifest {
    /// Whether its guest was given secrets.
    pub fn has_secrets(&self) -> bool {
        self.purpose.program().is_some_and(|program| program.has_secrets)
    }

    /// Whether one of its layers may hold those: its memory, and what was written to its disks since the boot.
    pub fn is_secret(&self, layer: &LayerId) -> bool {
        let is_shared = |disk: &DiskLayers| disk.layers.iter().take(disk.shape.shared).any(|shared| shared == layer);
        self.has_secrets() && !self.disks.iter().any(is_shared)
    }

    /// Every layer that the snapshot refers to.
    pub fn layers(&self) -> impl Iterator<Item = &LayerId> {
        self.memory.iter().chain(self.disks.iter().flat_map(|disk| &disk.layers))
    }

    /// As it is stored: one line.
    pub fn encode(&self) -> Result<Vec<u8>, Error> {
        let body = serde_json::value::to_raw_value(self).context("encode", MANIFEST)?;
        let envelope = Envelope { version: VERSION, manifest_blake3: hash(body.get()), manifest: &body };
        serde_json::to_vec(&envelope).context("encode", MANIFEST)
    }

    /// Reads and checks the bytes that were stored at `path`.
    pub(crate) fn decode(text: &[u8], path: &Path) -> Result<Self, Error> {
        let Versioned { version } = parse(text, path)?;
        if version > VERSION {
            return Err(Error::TooNew { path: path.to_owned(), version });
        }
        let envelope: Envelope = parse(text, path)?;
        if hash(envelope.manifest.get()) != envelope.manifest_blake3 {
            return Err(Error::damaged(path, "its checksum does not match"));
        }
        parse(envelope.manifest.get().as_bytes(), path)
    }
}

/// The manifest as it is stored. The checksum covers the text of `manifest`, so that fields can be added to it.
#[derive(Serialize, Deserialize)]
struct Envelope<'a> {
    version: u32,
    manifest_blake3: String,
    #[serde(borrow)]
    manifest: &'a serde_json::value::RawValue,
}

#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

/// A folder with one folder for each snapshot.
#[derive(Debug, Clone)]
pub struct SnapshotDir(PathBuf);

impl SnapshotDir {
    /// The snapshots in the folder at `path`.
    pub fn new(path: PathBuf) -> Self {
        Self(path)
    }

    /// Stores a snapshot, whose layers are on disk already. The manifest is written last, so a snapshot exists whole or
    /// not at all.
    pub fn save(&self, id: &SnapshotId, manifest: &Manifest, state: &[u8]) -> Result<(), Error> {
        let dir = self.0.join(id.as_str());
        files::create_private_dir(&dir)?;
        files::write_durably(&dir, STATE, state)?;
        self.rewrite(id, manifest)?;
        files::sync(&self.0)
    }

    /// Replaces a snapshot's manifest in one step.
    pub fn rewrite(&self, id: &SnapshotId, manifest: &Manifest) -> Result<(), Error> {
        files::write_durably(&self.0.join(id.as_str()), MANIFEST, &manifest.encode()?)
    }

    /// The file `name` beside a snapshot's manifest.
    pub fn file(&self, id: &SnapshotId, name: &str) -> PathBuf {
        self.0.join(id.as_str()).join(name)
    }

    /// The ids of all snapshots, finished or not.
    pub fn ids(&self) -> Result<Vec<SnapshotId>, Error> {
        Ok(files::entries(&self.0)?.iter().filter_map(|path| path.file_name()?.to_str()?.parse().ok()).collect())
    }

    /// Reads and checks a snapshot's manifest. One that was never finished has none.
    pub fn manifest(&self, id: &SnapshotId) -> Result<Option<Manifest>, Error> {
        let path = self.0.join(id.as_str()).join(MANIFEST);
        match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            text => Manifest::decode(&text.context("read", &path)?, &path).map(Some),
        }
    }

    /// Reads and checks the state of a snapshot's vCPUs and devices.
    pub fn state(&self, id: &SnapshotId, manifest: &Manifest) -> Result<Vec<u8>, Error> {
        let path = self.0.join(id.as_str()).join(STATE);
        let state = fs::read(&path).context("read", &path)?;
        if hash(&state) != manifest.state_blake3 {
            return Err(Error::damaged(&path, "it does not match its hash"));
        }
        Ok(state)
    }

    /// Removes a snapshot, and leaves its layers.
    pub fn remove(&self, id: &SnapshotId) -> Result<(), Error> {
        let dir = self.0.join(id.as_str());
        files::remove(&dir.join(MANIFEST))?;
        files::remove(&dir)
    }
}

/// How many characters of a platform's hash end the id of a recapture.
const PLATFORM_HASH_LEN: usize = 12;

/// The id of the cached step that holds a built snapshot as it was captured again for `platform`. No other step's id
/// begins with this letter.
pub fn recapture_id(snapshot: &SnapshotId, platform: &str) -> Option<SnapshotId> {
    format!("r{snapshot}{}", &hash(platform)[..PLATFORM_HASH_LEN]).parse().ok()
}

/// The snapshot that a step is a recapture of, if it is one.
pub fn recaptured_from(step: &str) -> Option<&str> {
    step.strip_prefix('r')?.get(..step.len().checked_sub(1 + PLATFORM_HASH_LEN)?)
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

    struct Saved {
        dir: SnapshotDir,
        id: SnapshotId,
        manifest: Manifest,
        temp: tempfile::TempDir,
    }

    fn saved() -> Saved {
        let (temp, id) = (tempfile::tempdir().unwrap(), SnapshotId::random());
        let dir = SnapshotDir::new(temp.path().to_owned());
        let manifest = Manifest {
            platform: Platform {
                host_kernel: None,
                vmm: "qemu".into(),
                vmm_version: "7.2.0".into(),
                devices: 1,
                cpu: "some CPU".into(),
                kernel: hash("kernel"),
            },
            control_version: 1,
            resources: Resources { vcpus: 2, memory_mib: 512, disk_mib: 1024 },
            memory: vec![LayerId::random()],
            disks: vec![DiskLayers {
                shape: DiskShape::root(1024),
                layers: vec![LayerId::random(), LayerId::random()],
            }],
            state_blake3: hash("device state"),
            purpose: Purpose::Taken { env: BTreeMap::new(), synced: false },
        };
        dir.save(&id, &manifest, b"device state").unwrap();
        Saved { dir, id, manifest, temp }
    }

    impl Saved {
        fn file(&self, name: &str) -> PathBuf {
            self.temp.path().join(self.id.as_str()).join(name)
        }

        fn edit(&self, name: &str, from: &str, to: &str) {
            fs::write(self.file(name), fs::read_to_string(self.file(name)).unwrap().replace(from, to)).unwrap();
        }
    }

    #[test]
    fn a_snapshot_loads_as_it_was_saved() {
        let Saved { dir, id, manifest, temp: _temp } = saved();
        assert_eq!(dir.ids().unwrap(), std::slice::from_ref(&id));
        assert_eq!(dir.state(&id, &manifest).unwrap(), b"device state");
        assert_eq!(dir.manifest(&id).unwrap(), Some(manifest));
    }

    #[test]
    fn a_snapshot_without_its_manifest_does_not_exist() {
        let it = saved();
        fs::remove_file(it.file(MANIFEST)).unwrap();
        assert_eq!(it.dir.manifest(&it.id).unwrap(), None);
    }

    #[test]
    fn a_changed_manifest_or_state_is_damaged() {
        let it = saved();
        it.edit(MANIFEST, "\"vcpus\":2", "\"vcpus\":3");
        assert!(matches!(it.dir.manifest(&it.id), Err(Error::Damaged { .. })));
        it.edit(STATE, "state", "stale");
        assert!(matches!(it.dir.state(&it.id, &it.manifest), Err(Error::Damaged { .. })));
    }

    #[test]
    fn a_manifest_from_a_later_release_is_told_from_a_damaged_one() {
        let it = saved();
        it.edit(MANIFEST, "{\"version\":1", "{\"version\":99");
        assert!(matches!(it.dir.manifest(&it.id), Err(Error::TooNew { version: 99, .. })));
    }

    #[test]
    fn fuzzed_manifests_are_refused_or_are_stored_again_without_loss() {
        let purposes = [
            r#"{"taken":{"env":{"A":"b"}}}"#,
            r#"{"built":{"env":{},"build_env":{},"start":"a","ready":null}}"#,
            r#"{"step":{"free_mib":7}}"#,
            r#"{"pause":{"a":[1,"b"]}}"#,
        ];
        let seeds = purposes.map(|purpose| {
            serde_json::to_vec(&Manifest { purpose: serde_json::from_str(purpose).unwrap(), ..saved().manifest })
                .unwrap()
        });
        hotbed_fuzz::fuzz(&seeds, |body| {
            let head = format!(r#"{{"version":1,"manifest_blake3":"{}","manifest":"#, hash(body));
            let Ok(manifest) = Manifest::decode(&[head.as_bytes(), body, b"}"].concat(), MANIFEST.as_ref()) else {
                return false;
            };
            assert!(manifest.layers().all(|layer| layer.as_str().bytes().all(|byte| !b"/.".contains(&byte))));
            let again = Manifest::decode(&manifest.encode().unwrap(), MANIFEST.as_ref()).unwrap();
            // A pause's record has no numbers but whole ones, and others need not keep their last digit.
            assert!(again == manifest || matches!(manifest.purpose, Purpose::Pause(_)));
            true
        });
    }
}
