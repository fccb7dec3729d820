//! Telling edges what to look up again, so that they can remember routes and keys for as long as those hold.

use std::{
    collections::{HashMap, VecDeque},
    time::{Duration, Instant},
};

use hotbed_protocol::{
    function::{Changes, Watch},
    random_bytes,
};
use tokio::{sync::watch, time::timeout};
use tokio_util::sync::CancellationToken;

/// How long an edge's call stays open with nothing to tell.
const QUIET: Duration = Duration::from_secs(15);
/// How long a change waits for the edges, and how long one that has left is expected back.
const PATIENCE: Duration = Duration::from_secs(2);
/// An edge that has missed more changes than this forgets everything.
const REMEMBERED: usize = 1024;

pub(crate) struct Feed {
    log: watch::Sender<Log>,
    /// The cursor that each edge has confirmed, and until when it counts as there.
    edges: watch::Sender<HashMap<u64, (Option<u64>, Instant)>>,
}

struct Log {
    cursor: u64,
    /// The tenant of each of the latest changes. Without one, it was to all.
    recent: VecDeque<Option<String>>,
}

/// Notes that an edge's call has ended, however it did.
struct Visit<'a>(&'a Feed, u64);

impl Drop for Visit<'_> {
    fn drop(&mut self) {
        self.0.edges.send_modify(|edges| {
            edges.get_mut(&self.1).into_iter().for_each(|edge| edge.1 = Instant::now() + PATIENCE)
        });
    }
}

impl Default for Feed {
    /// The cursors of two runs have nothing in common.
    fn default() -> Self {
        let log = Log { cursor: u64::from_le_bytes(random_bytes()) >> 1, recent: VecDeque::new() };
        Self { log: watch::Sender::new(log), edges: watch::Sender::default() }
    }
}

impl Feed {
    pub(crate) fn note(&self, tenant: Option<&str>) {
        self.log.send_modify(|Log { cursor, recent }| {
            *cursor += 1;
            recent.push_front(tenant.map(Into::into));
            recent.truncate(REMEMBERED);
        });
    }

    /// Notes a change, and waits until the edges have heard of it. One that is slow hears later.
    pub(crate) async fn announce(&self, tenant: &str) {
        self.note(Some(tenant));
        let (cursor, began, mut edges) = (self.log.borrow().cursor, Instant::now(), self.edges.subscribe());
        let has_heard = |(confirmed, until): &(Option<u64>, Instant)| *confirmed >= Some(cursor) || *until < began;
        let _ = timeout(PATIENCE, edges.wait_for(|edges| edges.values().all(has_heard))).await;
    }

    pub(crate) async fn watch(&self, Watch { edge, after }: Watch, stopping: &CancellationToken) -> Changes {
        let (now, mut log) = (Instant::now(), self.log.subscribe());
        let confirmed = after.filter(|&after| log.borrow().since(Some(after)).is_some());
        self.edges.send_modify(|edges| {
            edges.retain(|_, (_, until)| now < *until);
            edges.insert(edge, (confirmed, now + QUIET + PATIENCE));
        });
        let _visit = Visit(self, edge);
        let news = async { log.wait_for(|log| Some(log.cursor) != after).await.is_ok() };
        stopping.run_until_cancelled(timeout(QUIET, news)).await;
        let log = self.log.borrow();
        Changes { cursor: log.cursor, tenants: log.since(after).and_then(|changes| changes.cloned().collect()) }
    }
}

impl Log {
    fn since(&self, after: Option<u64>) -> Option<impl Iterator<Item = &Option<String>>> {
        let missed = usize::try_from(self.cursor.checked_sub(after?)?).ok()?;
        (missed <= self.recent.len()).then(|| self.recent.iter().take(missed))
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_change_returns_once_the_edge_has_confirmed_it_and_an_edge_that_missed_too_much_forgets_all() {
        let (feed, stopping) = (Feed::default(), CancellationToken::new());
        let watch = |after| Box::pin(feed.watch(Watch { edge: 1, after }, &stopping));
        let first = watch(None).await;
        let (mut waiting, mut change) = (watch(Some(first.cursor)), Box::pin(feed.announce("ann")));
        assert_eq!((first.tenants, (&mut waiting).now_or_never(), (&mut change).now_or_never()), (None, None, None));
        let told = waiting.await;
        assert_eq!((told.tenants, (&mut change).now_or_never()), (Some(vec!["ann".into()]), None));
        assert_eq!((watch(Some(told.cursor)).now_or_never(), change.now_or_never()), (None, Some(())));

        (0..=REMEMBERED).for_each(|_| feed.note(Some("bob")));
        assert_eq!(watch(Some(told.cursor)).await.tenants, None);
        assert_eq!(watch(Some(told.cursor + 1)).await.tenants.unwrap().len(), REMEMBERED);
    }
}
