//! How much memory the node has left, and who has been promised some of it.

use std::{
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use hotbed_protocol::node::{MemoryUse, Pressure, Resources};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{Account, MemorySettings, ladder::Room, limits::Limit};
use crate::{Error, node::Node};

/// How long a refusal counts as a demand for room. A client that was told to retry is back by then.
const DEMAND_TIME: Duration = Duration::from_secs(5);
/// A reading that is no older than this is not repeated for a refusal.
const FRESH: Duration = Duration::from_millis(10);

/// What a VM is expected to take as it starts: the VMM's own needs, and the guest kernel's table of its pages.
pub(crate) fn start_mib(resources: Resources, emulated: bool) -> i64 {
    (if emulated { 64 } else { 16 }) + i64::from(resources.memory_mib) / 64
}

pub(crate) struct Ledger {
    pub(super) settings: MemorySettings,
    min_free_mib: u32,
    book: Mutex<Book>,
    /// One reading at a time, so that an older one never replaces a newer.
    reading: Mutex<()>,
    /// Woken when the watch should not wait for its next turn.
    pub(super) alarm: Notify,
}

#[derive(Default)]
struct Book {
    accounts: Vec<Weak<Account>>,
    /// As last read, with the promises since.
    room: Room,
    limit: String,
    capacity_mib: i64,
    read_at: Option<Instant>,
    /// The sum of all promises ever made.
    promised_ever: i64,
    refused: Option<(Instant, i64)>,
}

impl Ledger {
    pub(crate) fn new(settings: MemorySettings, min_free_mib: u32) -> Self {
        let (book, reading, alarm) = Default::default();
        Self { settings, min_free_mib, book, reading, alarm }
    }

    /// Promises a VM what it takes to start. The watch's last reading is enough to say yes, but not to say no.
    pub(crate) fn promise(&self, start_mib: i64, resumes: bool, node: &Node) -> Result<Arc<Account>, Error> {
        let mut book = self.book.lock();
        if book.room.spare(resumes) < start_mib && book.read_at.is_none_or(|at| at.elapsed() > FRESH) {
            drop(book);
            self.read(node);
            book = self.book.lock();
        }
        let (Room { available, promised, .. }, spare) = (book.room, book.room.spare(resumes));
        if spare < start_mib {
            book.refused = Some((Instant::now(), start_mib));
            self.alarm.notify_one();
            return Err(Error::Full(format!(
                "it has {} MiB of memory left {}, and needs {} MiB to start one more; try again in a few seconds",
                (available - promised).max(0),
                book.limit,
                available - promised - spare + start_mib,
            )));
        }
        Ok(self.open_in(&mut book, start_mib))
    }

    /// An account for a VM that runs already.
    pub(crate) fn open(&self, start_mib: i64) -> Arc<Account> {
        self.open_in(&mut self.book.lock(), start_mib)
    }

    /// How much warm VMs may take together.
    pub(crate) fn pool_budget_mib(&self) -> u32 {
        (self.book.lock().capacity_mib * i64::from(self.settings.pool_percent) / 100).try_into().unwrap_or(u32::MAX)
    }

    /// As of the last reading.
    pub(crate) fn last_use(&self) -> Option<MemoryUse> {
        let book = self.book.lock();
        let [capacity_mib, available_mib] =
            [book.capacity_mib, book.room.available].map(|mib| mib.max(0).unsigned_abs());
        book.read_at.map(|_| MemoryUse { capacity_mib, available_mib, pressure: book.room.pressure() })
    }

    /// Whether a guest that was stopped for lack of memory could go on.
    pub(crate) fn has_room(&self) -> bool {
        self.book.lock().room.spare(true) >= 0
    }

    fn open_in(&self, book: &mut Book, start_mib: i64) -> Arc<Account> {
        let account = Arc::new(Account::new(start_mib, self.settings.clone()));
        book.accounts.push(Arc::downgrade(&account));
        book.room.promised += start_mib;
        book.promised_ever += start_mib;
        account
    }

    /// Measures what is left. Returns it with the limit that binds, and the accounts.
    pub(super) fn read(&self, node: &Node) -> (Room, String, Vec<Arc<Account>>) {
        let _reading = self.reading.lock();
        let (accounts, promised_before, was_roomy) = {
            let mut book = self.book.lock();
            book.accounts.retain(|account| account.strong_count() > 0);
            let accounts: Vec<_> = book.accounts.iter().filter_map(Weak::upgrade).collect();
            (accounts, book.promised_ever, book.room.pressure() < Pressure::Refusing)
        };
        // The VMs come first. What one takes in between then counts twice, and not never.
        let exact = !was_roomy || self.settings.budget_mib.is_some();
        let (warm, mut promised) = node.pool.memory();
        let mut own = 0;
        for (held, more) in accounts.iter().map(|account| account.weigh(exact)) {
            (own, promised) = (own + held, promised + more);
        }
        let budget = self.settings.budget_mib.map(|budget| Limit {
            name: "of memory.budget_mib".into(),
            capacity: budget.into(),
            available: i64::from(budget) - own - warm.iter().map(|vmm| vmm.own_mib()).sum::<i64>(),
        });
        let outer = Limit::read(&node.launcher.confinement, self.min_free_mib);
        let Limit { name, capacity, available } = budget.into_iter().fold(outer, Limit::and);

        let mut book = self.book.lock();
        book.room = Room {
            available,
            promised: promised + book.promised_ever - promised_before,
            wanted: book.refused.filter(|(at, _)| at.elapsed() < DEMAND_TIME).map_or(0, |(_, mib)| mib),
            headroom: self.settings.headroom_in(capacity),
        };
        (book.limit, book.capacity_mib, book.read_at) = (name.clone(), capacity, Some(Instant::now()));
        (book.room, name, accounts)
    }
}
