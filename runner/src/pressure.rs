//! What the node does as its memory runs low, and how it gets memory back from guests that do not need it.

mod account;
mod bare;
mod ladder;
mod ledger;
mod limits;
mod probe;
mod routes;
mod settings;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use hotbed_protocol::node::Pressure;
pub use settings::MemorySettings;
use tokio_util::task::AbortOnDropHandle;

use self::ladder::{Pools, Room, Rules};
pub(crate) use self::{
    account::Account,
    ladder::Phase,
    ledger::{Ledger, start_mib},
    probe::Probe,
    routes::routes,
};
use crate::node::Node;

/// About as fast as one core can fault pages in for a guest.
const GROWTH_MIB_PER_S: u64 = 1024;
const SHORTEST_WAIT: Duration = Duration::from_millis(20);
const LONGEST_WAIT: Duration = Duration::from_secs(1);
/// How long the memory of a warm VM that was ended may take to show as free.
const SHEDDING: Duration = Duration::from_millis(250);

/// Keeps the node clear of the OOM killer. It never ends.
pub(crate) async fn keep_watch(node: &Arc<Node>) {
    let (node, mut watch) = (node.clone(), Watch::new(node));
    // In a task of its own, so that it neither waits for the node's listener nor holds it up.
    let task = tokio::spawn(async move {
        loop {
            let wait = watch.look(&node);
            tokio::time::sleep(SHORTEST_WAIT).await;
            let _ = tokio::time::timeout(wait - SHORTEST_WAIT, node.admission.memory.alarm.notified()).await;
        }
    });
    if let Err(error) = AbortOnDropHandle::new(task).await
        && let Ok(panic) = error.try_into_panic()
    {
        std::panic::resume_unwind(panic);
    }
}

pub(crate) fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

fn rules(settings: &MemorySettings) -> Rules {
    Rules { idle: Duration::from_secs(settings.idle_s.into()), at_once: (cores() / 2).max(1) }
}

struct Watch {
    rules: Rules,
    cores: u64,
    pools: Pools,
    shed_at: Option<Instant>,
    /// The MiB that captures may not be staged in just now.
    withheld: usize,
    pressure: Pressure,
}

impl Watch {
    fn new(node: &Node) -> Self {
        let (rules, cores) = (rules(&node.admission.memory.settings), cores() as u64);
        Self { rules, cores, pools: Pools::default(), shed_at: None, withheld: 0, pressure: Pressure::None }
    }

    /// Measures and acts. Returns how long the next look can wait.
    fn look(&mut self, node: &Node) -> Duration {
        let ((room, limit, accounts), now) = (node.admission.memory.read(node), Instant::now());
        let pressure = room.pressure();
        if std::mem::replace(&mut self.pressure, pressure) != pressure {
            tracing::debug!(?pressure, "{} MiB of memory are left {limit}", room.available);
        }
        self.limit_staging(node, room);
        let shedding = self.limit_pools(node, room, &limit, now);
        accounts.iter().for_each(|account| account.look(pressure == Pressure::Holding, now));

        // What the pools gave up may be enough.
        if !shedding || pressure == Pressure::Holding {
            let seen: Vec<_> = accounts.iter().map(|account| account.standing()).collect();
            let mut decided = seen.clone();
            ladder::decide(room, &mut decided, self.rules, Instant::now());
            for ((account, seen), decided) in accounts.iter().zip(seen).zip(decided) {
                if decided.phase != seen.phase {
                    account.tell(seen.phase, decided.phase);
                }
            }
        }
        // Were every core to fault pages in, half of what is left would be gone by then.
        let left = room.available.max(room.headroom / 4).unsigned_abs();
        Duration::from_millis(left * 500 / (self.cores * GROWTH_MIB_PER_S)).clamp(SHORTEST_WAIT, LONGEST_WAIT)
    }

    /// Sends captures to disk that would take memory which the node cannot spare.
    fn limit_staging(&mut self, node: &Node, room: Room) {
        let (staging, spare) = (&node.launcher.staging, usize::try_from(room.spare(false)).unwrap_or(0));
        let offered = staging.available_permits();
        let returned = spare.saturating_sub(offered).min(self.withheld);
        staging.add_permits(returned);
        self.withheld = self.withheld - returned + staging.forget_permits(offered.saturating_sub(spare));
    }

    /// Says whether memory is on its way back from the pools.
    fn limit_pools(&mut self, node: &Node, room: Room, limit: &str, now: Instant) -> bool {
        let was_closed = self.pools.closed;
        let lack = self.pools.follow(room, node.pool.dearest_mib(), now);
        if self.pools.closed != was_closed {
            node.pool.set_closed(self.pools.closed);
            let what = if was_closed { "the pools grow back" } else { "the pools shrink" };
            tracing::info!("{what}, with {} MiB of memory left {limit}", room.available - room.promised);
        }
        self.shed_at = self.shed_at.filter(|&at| now - at < SHEDDING).or_else(|| node.pool.shed(lack).then_some(now));
        self.shed_at.is_some()
    }
}
