//! Who the members are. A member's key follows from the cluster token and its address, so a list of addresses says all.

use std::{
    collections::{BTreeMap, HashMap},
    net::SocketAddr,
    time::Duration,
};

use hotbed_protocol::Secret;
use iroh::{EndpointId, SecretKey};

use super::{Sharing, Span};

pub(super) struct Members {
    pub(super) own: SocketAddr,
    pub(super) timeout: Duration,
    cluster_token: Secret,
    ids: HashMap<SocketAddr, EndpointId>,
    /// A pack's tracker is the first here after the pack's hash, so most keep theirs when a member comes or goes.
    ring: BTreeMap<[u8; 32], SocketAddr>,
}

impl Members {
    pub(super) fn new(Sharing { address, cluster_token, timeout, members }: &Sharing) -> Self {
        let (ids, ring) = Default::default();
        let mut new = Self { own: *address, timeout: *timeout, cluster_token: cluster_token.clone(), ids, ring };
        new.ids = members.iter().map(|&member| (member, new.key_of(member).public())).collect();
        new.ring = new.ids.iter().map(|(&member, id)| (*id.as_bytes(), member)).collect();
        new
    }

    pub(super) fn key_of(&self, member: SocketAddr) -> SecretKey {
        let material = format!("{member} {}", self.cluster_token.expose());
        SecretKey::from_bytes(&blake3::derive_key("hotbed peer key 1", material.as_bytes()))
    }

    pub(super) fn id_of(&self, member: SocketAddr) -> Option<EndpointId> {
        self.ids.get(&member).copied()
    }

    pub(super) fn address_of(&self, id: &EndpointId) -> Option<SocketAddr> {
        self.ring.get(id.as_bytes()).copied()
    }

    /// Every member, in the order in which they stand in for each other.
    pub(super) fn trackers(&self, span: &Span) -> impl Iterator<Item = SocketAddr> {
        let point: [u8; 32] = blake3::hash(format!("{} {}", span.layer, span.pack).as_bytes()).into();
        self.ring.range(point..).chain(self.ring.range(..point)).map(|(_, member)| *member)
    }
}
