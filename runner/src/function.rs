//! The functions that this node serves.
//!
//! ```text
//! gate or call ──► the version's service ──► a slot on an instance ──► exchange with its program
//!                     │ queue
//!                     └─► starts instances: from the pool, or else by a restore
//! ```
//!
//! An instance is a VM with a seat, as a sandbox's is. It has no record and no durable state, and ends with its runner.

mod exchange;
mod gate;
mod instance;
mod link;
mod logbook;
mod revived;
mod roster;
mod service;

use std::{collections::HashMap, sync::Arc};

use hotbed_protocol::{
    SnapshotId,
    function::{HeldService, Plan},
};
use parking_lot::Mutex;

use self::service::Service;
pub(crate) use self::{gate::routes, link::Link, logbook::Logbook, revived::Revived};
use crate::node::Node;

/// What envd knows a function's program by.
pub(crate) const PROGRAM_TAG: &str = "hotbed-function";

#[derive(Default)]
pub(crate) struct Functions {
    services: Mutex<HashMap<SnapshotId, Arc<Service>>>,
    /// How many instances each tenant has.
    seated: Mutex<HashMap<String, u32>>,
    pub(crate) logbook: Arc<Logbook>,
}

impl Functions {
    /// An edge's plan may be old, so it serves only until the pool manager's comes.
    fn service(&self, node: &Arc<Node>, plan: &Plan) -> Arc<Service> {
        let mut services = self.services.lock();
        if let Some(service) = services.get(&plan.snapshot) {
            return service.clone();
        }
        let service = Service::new(node, plan.clone());
        services.insert(plan.snapshot.clone(), service.clone());
        node.news.notify_one();
        service
    }

    pub(crate) fn held(&self) -> Vec<HeldService> {
        let mut services = self.services.lock();
        // Each instance and each request holds its service.
        services.retain(|_, service| Arc::strong_count(service) > 1 || service.has_minimum());
        let held = |(id, service): (&SnapshotId, &Arc<Service>)| HeldService {
            snapshot: id.clone(),
            instances: service.census(),
        };
        services.iter().map(held).collect()
    }

    /// Follows the plans that answer a report, and ends the reported services that have none.
    pub(crate) fn obey(&self, node: &Arc<Node>, reported: &[HeldService], plans: &[Plan]) {
        let mut plans: HashMap<_, _> = plans.iter().map(|plan| (&plan.snapshot, plan)).collect();
        for HeldService { snapshot, .. } in reported {
            let service = self.services.lock().get(snapshot).cloned();
            match (service, plans.remove(snapshot)) {
                (Some(service), Some(plan)) => service.follow(plan),
                (Some(service), None) => service.close(),
                (None, _) => {}
            }
        }
        plans.into_values().for_each(|plan| self.service(node, plan).follow(plan));
    }
}
