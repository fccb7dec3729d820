//! How many bytes each pause takes, as the runners last reported. The catalog has those of snapshots.

use std::collections::HashMap;

use hotbed_protocol::{NodeId, SandboxId, node::Report};
use parking_lot::Mutex;

use crate::catalog::Placement;

/// A silent node keeps its figures, as it keeps its files.
#[derive(Default)]
pub(crate) struct StoredBytes(Mutex<HashMap<NodeId, OnNode>>);

#[derive(Default)]
struct OnNode {
    by_pause: HashMap<SandboxId, u64>,
    by_tenant: HashMap<String, u64>,
}

impl StoredBytes {
    pub(crate) fn hear(&self, report: &Report, placements: &[Placement]) {
        let owners: HashMap<_, _> = placements.iter().map(|placement| (&placement.id, &placement.tenant)).collect();
        let mut stored = OnNode::default();
        for held in report.sandboxes.iter().filter(|held| held.stored_bytes > 0) {
            if let Some(&tenant) = owners.get(&held.id) {
                stored.by_pause.insert(held.id.clone(), held.stored_bytes);
                *stored.by_tenant.entry(tenant.clone()).or_default() += held.stored_bytes;
            }
        }
        self.0.lock().insert(report.node.clone(), stored);
    }

    pub(crate) fn of(&self, tenant: &str) -> u64 {
        self.0.lock().values().filter_map(|stored| stored.by_tenant.get(tenant)).sum()
    }

    pub(crate) fn of_pause(&self, node: &NodeId, id: &SandboxId) -> Option<u64> {
        self.0.lock().get(node)?.by_pause.get(id).copied()
    }

    pub(crate) fn forget_node(&self, node: &NodeId) {
        self.0.lock().remove(node);
    }

    pub(crate) fn forget_tenant(&self, tenant: &str) {
        for stored in self.0.lock().values_mut() {
            stored.by_tenant.remove(tenant);
        }
    }
}
