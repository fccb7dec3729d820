//! Which runners serve a version, each with its part of the limits, and what they say that they have.

use std::{
    collections::{BTreeSet, HashMap},
    net::SocketAddr,
    sync::Arc,
    time::Instant,
};

use hotbed_protocol::{
    Error, ErrorKind, NodeId, SnapshotId,
    api::Isolate,
    function::{Address, FunctionRoute, Instances, Plan, VersionRoute},
    node::Report,
};

use super::Functions;
use crate::{
    Manager,
    catalog::{Function, OPERATOR, Version},
    placement::SILENCE,
    pools::Bounds,
    templates::Found,
};

/// What each node last reported, and when.
#[derive(Default)]
pub(super) struct Census(HashMap<NodeId, (Instant, HashMap<SnapshotId, Instances>)>);

impl Census {
    pub(super) fn of(&self, snapshot: &SnapshotId) -> Instances {
        let mut sum = Instances::default();
        self.reported().filter_map(|services| services.get(snapshot)).for_each(|more| sum += *more);
        sum
    }

    fn reported(&self) -> impl Iterator<Item = &HashMap<SnapshotId, Instances>> {
        self.0.values().filter(|(at, _)| at.elapsed() < SILENCE).map(|(_, services)| services)
    }
}

impl Functions {
    pub(crate) fn hear(&self, report: &Report) {
        let services = report.services.iter().map(|held| (held.snapshot.clone(), held.instances)).collect();
        let mut census = self.census.lock();
        match report.services.is_empty() {
            true => census.0.remove(&report.node),
            false => census.0.insert(report.node.clone(), (Instant::now(), services)),
        };
    }

    fn standing(&self) -> Vec<Arc<Function>> {
        let index = self.index.read();
        index.standing.iter().filter_map(|id| index.by_id.get(id).cloned()).collect()
    }
}

impl Function {
    /// A version's part of a minimum, by its traffic.
    fn part(&self, version: u32, whole: u32) -> u32 {
        (whole * self.traffic.get(&version).copied().unwrap_or(0)).div_ceil(100)
    }
}

impl Manager {
    pub(crate) fn function_route(&self, address: &Address) -> Result<FunctionRoute, Error> {
        let function = match address {
            Address::Label(label) => self.functions.index.read().by_label.get(label).cloned(),
            Address::Name { tenant, name } => self.functions.get(tenant.as_deref().unwrap_or(OPERATOR), name),
        };
        self.route_of(&*function.ok_or_else(|| Error::new(ErrorKind::NotFound, "there is no such function"))?)
    }

    pub(super) fn route_of(&self, function: &Function) -> Result<FunctionRoute, Error> {
        let (mut versions, seats) = (Vec::new(), self.sandbox_quota(&function.tenant));
        for version in function.versions.values().filter(|version| version.rollout.is_none()) {
            let Some(build) = self.build_of(function, version) else { continue };
            let hosts = Vec::from_iter(
                self.hosts(function, version, &build, seats).into_iter().map(|(_, at, plan)| (at, plan)),
            );
            let weight = function.traffic.get(&version.number).copied().unwrap_or(0);
            versions.push(VersionRoute { version: version.number, weight, hosts });
        }
        // A version that has no host fails only its own requests.
        if !versions.is_empty() && versions.iter().all(|version| version.hosts.is_empty()) {
            let message = "no runner is reporting, or all that could serve it are cordoned";
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        let Function { tenant, name, settings, .. } = function;
        Ok(FunctionRoute { tenant: tenant.clone(), name: name.clone(), public: settings.public, versions })
    }

    /// The plans of the versions that the node serves, or must.
    pub(crate) async fn plans_for(&self, report: &Report) -> sqlx::Result<Vec<Plan>> {
        let reported = BTreeSet::from_iter(report.services.iter().map(|held| held.snapshot.clone()));
        let mut snapshots = reported.clone();
        snapshots.extend(self.standing_pools().into_iter().map(|pool| pool.build.snapshot.clone()));
        snapshots.extend(self.functions.heating.lock().keys().cloned());
        let (mut plans, mut seats) = (Vec::new(), HashMap::new());
        for snapshot in snapshots {
            let Some((build, function, number)) = self.version_with(&snapshot) else { continue };
            if !seats.contains_key(&function.tenant) {
                seats.insert(function.tenant.clone(), self.spare_seats(&function.tenant).await?);
            }
            let hosts = self.hosts(&function, &function.versions[&number], &build, seats[&function.tenant]);
            let plan = match hosts.into_iter().find(|(node, ..)| *node == report.node) {
                Some((.., plan)) => plan,
                // It finishes the requests that it has. With no plan, it would drop them.
                None => {
                    let whole = plan(&function, &function.versions[&number], &snapshot, seats[&function.tenant]);
                    let drop_after_s = if self.fleet.takes_more(&report.node) { whole.drop_after_s } else { 1 };
                    Plan { max: 1, drop_after_s, ..whole }
                }
            };
            plans.extend((plan.min > 0 || reported.contains(&snapshot)).then_some(plan));
        }
        Ok(plans)
    }

    /// The builds that have the traffic of functions with a minimum.
    pub(crate) fn standing_pools(&self) -> Vec<Found> {
        let of = |function: Arc<Function>| {
            Vec::from_iter(function.traffic.keys().filter_map(|&it| self.ready_version(&function, it).ok()))
        };
        self.functions.standing().into_iter().flat_map(of).collect()
    }

    /// Gives nothing for a pool that is no version's. One with no traffic has no warm VMs.
    pub(crate) fn function_pool_bounds(&self, pool: &Found) -> Option<Bounds> {
        let (_, function, number) = self.version_with(&pool.build.snapshot)?;
        let most = if function.traffic.contains_key(&number) { function.settings.max_warm } else { 0 };
        Some(Bounds { least: function.part(number, function.settings.min_warm), most })
    }

    pub(super) fn instances(&self, function: &Function) -> Instances {
        let (mut sum, template) = (Instances::default(), self.templates.shelf().get(&function.id));
        let census = self.functions.census.lock();
        template.iter().flat_map(|template| &template.builds).for_each(|build| sum += census.of(&build.snapshot));
        sum
    }

    pub(crate) fn instances_of_tenant(&self, tenant: &str) -> u32 {
        let is_its =
            |snapshot| self.templates.shelf().holding(snapshot).is_some_and(|found| found.template.tenant == tenant);
        let census = self.functions.census.lock();
        census
            .reported()
            .flatten()
            .filter(|(snapshot, _)| is_its(snapshot))
            .map(|(_, instances)| instances.total())
            .sum()
    }

    /// The build that a snapshot is, its function, and its number there.
    pub(super) fn version_with(&self, snapshot: &SnapshotId) -> Option<(Found, Arc<Function>, u32)> {
        let build = self.templates.shelf().holding(snapshot)?;
        let function = self.functions.with_id(&build.template.id)?;
        let number = function.versions.values().find(|version| version.build_id == build.build.id)?.number;
        Some((build, function, number))
    }

    /// A version keeps its order of the nodes as others come and go, and each version has another.
    fn hosts(
        &self,
        function: &Function,
        version: &Version,
        build: &Found,
        seats: Option<u32>,
    ) -> Vec<(NodeId, SocketAddr, Plan)> {
        let (settings, snapshot) = (&function.settings, &build.build.snapshot);
        let mut nodes = self.fleet.able(build.wanted(), self.fleet.attainable(build.needs()));
        let seats = seats.map(|seats| seats.div_ceil(nodes.len().max(1) as u32));
        nodes.sort_by_cached_key(|(node, _)| *blake3::hash(format!("{snapshot} {node}").as_bytes()).as_bytes());
        nodes.truncate(settings.max_instances as usize);
        let heating = self.functions.heating.lock().get(snapshot).copied().unwrap_or(0);
        let (count, min) = (nodes.len() as u32, function.part(version.number, settings.min_instances).max(heating));
        let host = |(rank, (node, address)): (u32, _)| {
            let share = |whole: u32| whole / count + u32::from(rank < whole % count);
            let (max, queue) = (share(settings.max_instances), settings.queue.div_ceil(count));
            (node, address, Plan { min: share(min), max, queue, ..plan(function, version, snapshot, seats) })
        };
        (0..).zip(nodes).map(host).collect()
    }
}

/// A version's plan with all of its limits, and no minimum.
fn plan(function: &Function, version: &Version, snapshot: &SnapshotId, seats: Option<u32>) -> Plan {
    let (settings, program) = (&function.settings, &version.program);
    Plan {
        tenant: function.tenant.clone(),
        version: version.number,
        snapshot: snapshot.clone(),
        concurrency: program.concurrency.unwrap_or(1),
        isolate: program.isolate == Some(Isolate::Request),
        timeout_s: program.timeout.unwrap_or(1),
        min: 0,
        max: settings.max_instances,
        seats,
        queue: settings.queue,
        queue_timeout_s: settings.queue_timeout,
        pause_after_s: settings.pause_after,
        drop_after_s: settings.drop_after,
    }
}
