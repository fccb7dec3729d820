//! Which runners share chunks with each other. The list is sent only to those that lack it.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    time::{Duration, Instant},
};

use hotbed_protocol::node::{Members, Report};

use crate::placement::SILENCE;

/// How old the list may be. Making it costs as much as there are runners.
const FRESH: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(crate) struct Peers {
    heard_at: BTreeMap<SocketAddr, Instant>,
    members: Members,
    listed_at: Option<Instant>,
}

impl Peers {
    pub(crate) fn hear(&mut self, report: &Report, now: Instant) -> Option<Members> {
        let known = report.peers?;
        self.heard_at.insert(report.address, now);
        if self.listed_at.is_none_or(|then| now.saturating_duration_since(then) >= FRESH) {
            self.heard_at.retain(|_, then| now.saturating_duration_since(*then) < SILENCE);
            (self.members, self.listed_at) = (Members::at(self.heard_at.keys().copied().collect()), Some(now));
        }
        (known != self.members.digest).then(|| self.members.clone())
    }
}
