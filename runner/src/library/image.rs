//! A capture that VMs can start from.

use std::sync::Arc;

use hotbed_images::snapshot::{DiskLayers, DiskShape, Manifest, Platform, Purpose, hash};
use hotbed_protocol::node::Resources;

use super::{Layers, Lease, ids, shorten};

/// A guest at one moment. Its layers stay for as long as it does.
#[derive(Clone)]
pub(crate) struct Image {
    pub(crate) platform: Platform,
    pub(crate) control_version: u32,
    pub(crate) resources: Resources,
    /// Empty if the guest is to boot from its disk.
    pub(crate) memory: Vec<Lease>,
    /// The root first.
    pub(crate) disks: Vec<Disk>,
    /// The state of its vCPUs and devices.
    pub(crate) state: Arc<[u8]>,
}

/// One disk at one moment.
#[derive(Clone)]
pub(crate) struct Disk {
    pub(crate) shape: DiskShape,
    pub(crate) layers: Vec<Lease>,
}

impl Disk {
    pub(super) fn lease(listed: &DiskLayers, layers: &Layers) -> Self {
        Self { shape: listed.shape.clone(), layers: layers.lease_all(&listed.layers) }
    }

    pub(super) fn listed(&self) -> DiskLayers {
        DiskLayers { shape: self.shape.clone(), layers: ids(&self.layers) }
    }

    pub(crate) fn shortened(&self) -> Self {
        Self { shape: self.shape.clone(), layers: shorten(&self.layers) }
    }

    /// Its own layers, after the topmost of those that it shares.
    pub(crate) fn upper(&self) -> &[Lease] {
        &self.layers[self.shape.shared.min(self.layers.len()).saturating_sub(1)..]
    }
}

impl Image {
    /// The same disks, to be booted from.
    pub(crate) fn without_memory(self) -> Self {
        Self { memory: Vec::new(), state: Arc::default(), ..self }
    }

    pub(crate) fn layers(&self) -> impl Iterator<Item = &Lease> {
        self.memory.iter().chain(self.disks.iter().flat_map(|disk| &disk.layers))
    }

    pub(super) fn manifest(&self, purpose: Purpose) -> Manifest {
        Manifest {
            platform: self.platform.clone(),
            control_version: self.control_version,
            resources: self.resources,
            state_blake3: hash(&self.state),
            memory: ids(&self.memory),
            disks: self.disks.iter().map(Disk::listed).collect(),
            purpose,
        }
    }
}
