//! What the flows of one running guest share: its rules, its limits and what DNS has told it.

use std::{
    io,
    net::{Ipv4Addr, UdpSocket},
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use hotbed_protocol::network::Egress;
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore, watch};

use super::{
    Uplink, dns,
    link::Link,
    names::Names,
    pace::Pace,
    policy::{Pass, Target},
};

/// How many flows a guest can have however many the node has.
const ASSURED_FLOWS: usize = 16;
/// How many of a guest's connections may have as large a receive window as the host's kernel gives.
const WIDE_FLOWS: usize = 16;
/// The packets and reads that a guest may cost the runner in a second, which bounds its share of the CPU.
const STEPS_PER_S: u64 = 20_000;
const NAMES_OF_A_GUEST: usize = 7000;
const TRAFFIC_BURST: Duration = Duration::from_millis(100);
const FLOW_BURST: Duration = Duration::from_secs(5);
const LOOKUP_INTERVAL: Duration = Duration::from_secs(30);

/// One version of a sandbox's rules.
pub(super) struct Rules {
    pub(super) egress: Egress,
    /// When the runner last looked its names up by itself.
    looked_up: Mutex<Option<Instant>>,
}

impl Rules {
    pub(super) fn new(egress: &Egress) -> Arc<Self> {
        Arc::new(Self { egress: egress.clone(), looked_up: Mutex::default() })
    }
}

pub(super) struct Exit {
    pub(super) uplink: Arc<Uplink>,
    pub(super) link: Arc<Link>,
    pub(super) names: Names,
    pub(super) upload: Pace,
    pub(super) download: Pace,
    pub(super) steps: Pace,
    pub(super) new_flows: Pace,
    pub(super) queries: Pace,
    pub(super) wide_flows: Semaphore,
    flows: Arc<Semaphore>,
    rules: watch::Receiver<Arc<Rules>>,
}

/// A flow's place among those of its guest and its node.
pub(super) struct Seat {
    _own: OwnedSemaphorePermit,
    _shared: Option<OwnedSemaphorePermit>,
}

/// A flow's permission, which a change of the rules can take back.
pub(super) struct Ticket {
    pub(super) pass: Pass,
    /// Those that gave it.
    pub(super) rules: Arc<Rules>,
    target: Target,
    changes: watch::Receiver<Arc<Rules>>,
}

impl Exit {
    pub(super) fn new(uplink: Arc<Uplink>, link: Arc<Link>, rules: watch::Receiver<Arc<Rules>>) -> Arc<Self> {
        let (settings, bytes) = (&uplink.settings, |mbit| Pace::new(u64::from(mbit) * 125_000, TRAFFIC_BURST));
        Arc::new(Self {
            names: Names::new(NAMES_OF_A_GUEST),
            upload: bytes(settings.upload_mbit),
            download: bytes(settings.download_mbit),
            steps: Pace::new(STEPS_PER_S, TRAFFIC_BURST),
            new_flows: Pace::new(settings.flows_per_s.into(), FLOW_BURST),
            queries: Pace::new(settings.dns_queries_per_s.into(), FLOW_BURST),
            wide_flows: Semaphore::new(WIDE_FLOWS),
            flows: Arc::new(Semaphore::new(settings.max_flows as usize)),
            uplink,
            link,
            rules,
        })
    }

    pub(super) fn rules(&self) -> Arc<Rules> {
        self.rules.borrow().clone()
    }

    /// None if the guest or the node has all the flows that it may.
    pub(super) fn seat(&self) -> Option<Seat> {
        let own = self.flows.clone().try_acquire_owned().ok()?;
        let shared = match self.uplink.settings.max_flows as usize - self.flows.available_permits() {
            ..=ASSURED_FLOWS => None,
            _ => Some(self.uplink.flows.clone().try_acquire_owned().ok()?),
        };
        Some(Seat { _own: own, _shared: shared })
    }

    /// Waits until the guest may move this much more in one `direction`.
    pub(super) async fn pay(&self, direction: &Pace, bytes: usize) {
        self.steps.take(1).await;
        direction.take(bytes).await;
    }

    /// The decision as far as it does not depend on what DNS has said.
    pub(super) fn decide(&self, rules: &Rules, target: Target) -> Option<Pass> {
        self.uplink.policy.decide(&rules.egress, target, is_host)
    }

    /// None if the guest may not reach `target`.
    pub(super) async fn ticket(&self, target: Target) -> Option<Ticket> {
        let mut changes = self.rules.clone();
        let rules = changes.borrow_and_update().clone();
        let pass = self.decide(&rules, target)?;
        let is_admitted = pass != Pass::Named || self.has_allowed_name(&rules, target.address).await;
        is_admitted.then_some(Ticket { pass, rules, target, changes })
    }

    /// Runs a flow until it ends, or until new rules give it no ticket or one that `suffices` rejects. It stands still
    /// while they are applied.
    pub(super) async fn while_allowed<T>(
        &self,
        mut ticket: Ticket,
        suffices: impl Fn(&Ticket) -> bool,
        flow: impl Future<Output = T>,
    ) -> Option<T> {
        let mut flow = pin!(flow);
        loop {
            tokio::select! {
                biased;
                changed = ticket.changes.changed() => changed.ok()?,
                outcome = &mut flow => return Some(outcome),
            }
            ticket = self.ticket(ticket.target).await.filter(&suffices)?;
        }
    }

    async fn has_allowed_name(&self, rules: &Rules, address: Ipv4Addr) -> bool {
        let is_known = || {
            [&self.names, &self.uplink.names].iter().any(|it| it.admit(address, &rules.egress.allow, Instant::now()))
        };
        if is_known() {
            return true;
        }
        // The guest may have the address from a life under another runner, or from its hosts file.
        let mut looked_up = rules.looked_up.lock().await;
        if looked_up.is_none_or(|at| at.elapsed() > LOOKUP_INTERVAL) {
            dns::look_up_allowed(self, &rules.egress).await;
            *looked_up = Some(Instant::now());
        }
        is_known()
    }
}

/// Whether the host has this address now, or cannot tell. Nothing is sent.
fn is_host(address: Ipv4Addr) -> bool {
    // A host may let anybody bind to any address, but it routes only from its own.
    match UdpSocket::bind((address, 0)).and_then(|socket| socket.connect((address, 9))) {
        Ok(()) => true,
        Err(error) => !matches!(error.kind(), io::ErrorKind::AddrNotAvailable | io::ErrorKind::NetworkUnreachable),
    }
}
