//! A capture that VMs can start from.

use std::sync::Arc;

use hotbed_images::snapshot::{DiskLayers, Manifest, Platform, Purpose, hash};
use hotbed_protocol::node::Resources;

use super::{Lease, ids};

/// A guest at one moment. Its layers stay for as long as it does.
#[derive(Clone)]
pub(crate) struct Image {
    pub(crate) platform: Platform,
    pub(crate) control_version: u32,
    pub(crate) resources: Resources,
    /// Empty if the guest is to boot from its disk.
    pub(crate) memory: Vec<Lease>,
    pub(crate) disk: Vec<Lease>,
    /// The state of its vCPUs and devices.
    pub(crate) state: Arc<[u8]>,
}

impl Image {
    /// The same disk, to be booted from.
    pub(crate) fn without_memory(self) -> Self {
        Self { memory: Vec::new(), state: Arc::default(), ..self }
    }

    pub(crate) fn layers(&self) -> impl Iterator<Item = &Lease> {
        self.memory.iter().chain(&self.disk)
    }

    pub(super) fn manifest(&self, purpose: Purpose) -> Manifest {
        Manifest {
            platform: self.platform.clone(),
            control_version: self.control_version,
            resources: self.resources,
            state_blake3: hash(&self.state),
            memory: ids(&self.memory),
            disks: vec![DiskLayers { size: u64::from(self.resources.disk_mib) << 20, layers: ids(&self.disk) }],
            purpose,
        }
    }
}
