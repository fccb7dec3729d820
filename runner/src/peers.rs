//! Keeps the store told of the runners that it may share chunks with.

use std::{net::SocketAddr, time::Duration};

use hotbed_images::peers::{PeerSettings, Sharing};
use hotbed_protocol::{Secret, node::Members};
use parking_lot::Mutex;

use crate::{
    error::{blocking, describe},
    store::Store,
};

pub(crate) struct Peers {
    /// With no members. `None` if this node does not share.
    sharing: Option<Sharing>,
    /// The generation of the store that was last told, and the digest of what it was told. That is 0 after a failure.
    told: Mutex<Option<(u64, u64)>>,
}

impl Peers {
    pub(crate) fn new(settings: &PeerSettings, address: SocketAddr, cluster_token: Secret) -> Self {
        let timeout = Duration::from_millis(settings.timeout_ms.into());
        let sharing = settings.enabled.then(|| Sharing { address, cluster_token, timeout, members: Vec::new() });
        Self { sharing, told: Mutex::default() }
    }

    /// For a report.
    pub(crate) fn digest(&self, store: &Store) -> Option<u64> {
        self.sharing.as_ref().map(|_| self.told(store).unwrap_or(0))
    }

    /// A store outlives its runner, so one that is not to share is told that too.
    pub(crate) async fn obey(&self, store: &Store, members: Option<&Members>) {
        let (generation, told, client) = (store.generation(), self.told(store), store.client.clone());
        let sharing = match (self.sharing.clone(), members) {
            (Some(sharing), Some(members)) => Some(Sharing { members: members.addresses.clone(), ..sharing }),
            (None, _) if told.is_none() => None,
            _ => return,
        };
        let outcome = blocking(move || client.share(sharing)).await;
        if let Some(error) = outcome.as_ref().err().filter(|_| self.sharing.is_some() && told != Some(0)) {
            tracing::warn!("cannot share with peers, and will keep trying: {}", describe(error));
        }
        *self.told.lock() = Some((generation, outcome.ok().and(members).map_or(0, |members| members.digest)));
    }

    fn told(&self, store: &Store) -> Option<u64> {
        self.told.lock().filter(|(generation, _)| *generation == store.generation()).map(|(_, digest)| digest)
    }
}
