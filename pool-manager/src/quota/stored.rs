//! How many bytes each tenant's pauses take, as the runners last reported. The catalog has those of its snapshots.

use std::collections::HashMap;

use hotbed_protocol::{NodeId, node::Report};
use parking_lot::Mutex;

use crate::catalog::Placement;

/// By node, and then by tenant. A silent node keeps its figures, as it keeps its files.
#[derive(Default)]
pub(crate) struct StoredBytes(Mutex<HashMap<NodeId, HashMap<String, u64>>>);

impl StoredBytes {
    pub(crate) fn hear(&self, report: &Report, placements: &[Placement]) {
        let owners: HashMap<_, _> = placements.iter().map(|placement| (&placement.id, &placement.tenant)).collect();
        let pauses = report.sandboxes.iter().filter_map(|held| Some((*owners.get(&held.id)?, held.stored_bytes)));
        let mut sums = HashMap::<String, u64>::new();
        for (tenant, bytes) in pauses.filter(|&(_, bytes)| bytes > 0) {
            *sums.entry(tenant.clone()).or_default() += bytes;
        }
        self.0.lock().insert(report.node.clone(), sums);
    }

    pub(crate) fn of(&self, tenant: &str) -> u64 {
        self.0.lock().values().filter_map(|sums| sums.get(tenant)).sum()
    }

    pub(crate) fn forget_node(&self, node: &NodeId) {
        self.0.lock().remove(node);
    }

    pub(crate) fn forget_tenant(&self, tenant: &str) {
        for sums in self.0.lock().values_mut() {
            sums.remove(tenant);
        }
    }
}
