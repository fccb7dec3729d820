//! Fetching chunks from other nodes over iroh, before the repository is asked.
//!
//! Each pack has one member as its tracker. A node that lacks chunks tells the tracker so, and learns who came before it.
//! It asks those, and reads the repository only for what is left. So of nodes that miss together one reads, and since
//! each waits only for those with a lower ticket, none wait in a circle. Nothing that a peer says is believed unchecked.

mod members;
mod serve;
mod tracker;

use std::{
    collections::HashMap,
    io,
    net::SocketAddr,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use bytes::Bytes;
use hotbed_protocol::{LayerId, Secret};
use iroh::{
    Endpoint, EndpointAddr, RelayMode,
    endpoint::{Connection, presets},
};
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};

use self::{members::Members, tracker::Tracker};
use crate::{Context, Error, layer::CHUNK, parallel::Background};

const ALPN: &[u8] = b"hotbed/chunks/1";
/// For how long a peer that was slow, dead or wrong is left alone.
const SHUNNED_FOR: Duration = Duration::from_secs(30);
/// How many trackers, and how many holders, one miss asks.
const MAX_ASKED: usize = 3;
const MAX_HOLDERS_LEN: usize = 4096;

/// The `[peers]` settings.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PeerSettings {
    /// Whether this node fetches from other nodes, and serves them.
    pub enabled: bool,
    /// How long a peer may take to answer, in milliseconds.
    pub timeout_ms: u32,
}

impl Default for PeerSettings {
    fn default() -> Self {
        Self { enabled: false, timeout_ms: 3000 }
    }
}

impl PeerSettings {
    /// Says what is wrong, if a value is out of range.
    pub fn check(&self) -> Result<(), String> {
        let is_fit = (10..=60_000).contains(&self.timeout_ms);
        if is_fit { Ok(()) } else { Err("peers.timeout_ms must be from 10 to 60000".into()) }
    }
}

/// With whom a store shares, and how.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Sharing {
    /// Its own UDP address.
    pub address: SocketAddr,
    /// What each member's key is made from.
    pub cluster_token: Secret,
    /// How long a peer may take.
    pub timeout: Duration,
    /// The only ones who may connect.
    pub members: Vec<SocketAddr>,
}

/// Some chunks of one pack, with a bit for each.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Span {
    pub(crate) layer: LayerId,
    pub(crate) pack: usize,
    pub(crate) bits: u64,
}

/// JSON, on a stream of its own.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Request {
    /// The sender has these, or is about to. The answer is [`Claimed`], in JSON.
    Claim(Span),
    /// The answer is the bits of those that follow, in 8 bytes, and then each of them whole.
    Get(Span, Ticket),
}

/// Puts the claims at one tracker in order.
pub(crate) type Ticket = u64;

#[derive(Debug, Default, Serialize, Deserialize)]
struct Claimed {
    ticket: Ticket,
    /// Those who came before, each with the bits that it claimed.
    holders: Vec<(SocketAddr, u64)>,
}

/// Gives those of a span's chunks that this node has, or gets by a deadline, in order, with their bits. It blocks.
pub(crate) type Supply = Box<dyn Fn(&Span, Ticket, Instant) -> (u64, Vec<Bytes>) + Send + Sync>;

/// This node's end. Its calls block.
pub(crate) struct Peers {
    swarm: Arc<Swarm>,
    threads: Background,
}

struct Swarm {
    endpoint: Endpoint,
    members: RwLock<Members>,
    connections: Mutex<HashMap<SocketAddr, Arc<tokio::sync::Mutex<Option<Connection>>>>>,
    shunned: Mutex<HashMap<SocketAddr, Instant>>,
    tracker: Mutex<Tracker>,
    supply: Supply,
}

impl Peers {
    pub(crate) fn start(sharing: &Sharing, supply: Supply) -> Result<Self, Error> {
        let (threads, members) = (Background::new("peers")?, Members::new(sharing));
        let bind = async {
            // No relay, no lookup and no port mapping: it talks only to the addresses that it is given.
            let builder = Endpoint::builder(presets::Minimal).relay_mode(RelayMode::Disabled).clear_address_lookup();
            let builder = builder.clear_ip_transports().bind_addr(sharing.address).map_err(io::Error::other)?;
            let builder = builder.secret_key(members.key_of(sharing.address)).alpns(vec![ALPN.into()]);
            builder.bind().await.map_err(io::Error::other)
        };
        let endpoint = threads.handle().block_on(bind).context("listen for peers on", sharing.address.to_string())?;
        let (connections, shunned, tracker) = Default::default();
        let swarm = Arc::new(Swarm { endpoint, members: members.into(), connections, shunned, tracker, supply });
        threads.handle().spawn(swarm.clone().serve());
        Ok(Self { swarm, threads })
    }

    /// Takes new members. False if it has another address or key than `sharing` needs.
    pub(crate) fn follow(&self, sharing: &Sharing) -> bool {
        let members = Members::new(sharing);
        let is_same = members.key_of(sharing.address).public() == self.swarm.endpoint.id();
        if is_same {
            self.swarm.connections.lock().retain(|address, _| sharing.members.contains(address));
            *self.swarm.members.write() = members;
        }
        is_same
    }

    /// Lets the trackers know what this node has, without waiting for them.
    pub(crate) fn announce(&self, spans: Vec<Span>) {
        let swarm = self.swarm.clone();
        self.threads.handle().spawn(async move {
            for span in spans {
                swarm.claim(&span).await;
            }
        });
    }

    /// Gets what peers have of a span. `take` is given a chunk's place in the pack and an answer that begins with it. It
    /// removes the chunk from that, and says whether it was right.
    pub(crate) fn gather(
        &self,
        mut span: Span,
        own_ticket: &OnceLock<Ticket>,
        mut take: impl FnMut(usize, &mut Bytes) -> bool,
    ) {
        let (swarm, threads, mut asked) = (&self.swarm, self.threads.handle(), 0);
        let Claimed { ticket, holders } = threads.block_on(swarm.claim(&span));
        let _ = own_ticket.set(ticket);
        for (holder, bits) in holders {
            let bits = bits & span.bits;
            if bits == 0 || asked == MAX_ASKED || swarm.is_shunned(holder) {
                continue;
            }
            let (get, longest) =
                (Request::Get(Span { bits, ..span.clone() }, ticket), bits.count_ones() as usize * CHUNK as usize);
            let Some(answer) = threads.block_on(swarm.ask(holder, &get, 8 + longest)) else {
                asked += 1;
                continue;
            };
            let sent = answer.first_chunk().map(|head| u64::from_le_bytes(*head)).filter(|sent| sent & !bits == 0);
            let mut rest = answer.slice(answer.len().min(8)..);
            let right = places(sent.unwrap_or(0)).take_while(|&place| take(place, &mut rest));
            let right = right.fold(0, |right, place| right | 1 << place);
            if sent != Some(right) {
                swarm.shun(holder, "it sent wrong bytes");
            }
            (span.bits, asked) = (span.bits & !right, asked + usize::from(right == 0));
        }
    }
}

impl Drop for Peers {
    fn drop(&mut self) {
        let close = async { tokio::time::timeout(Duration::from_secs(1), self.swarm.endpoint.close()).await };
        let _ = self.threads.handle().block_on(close);
    }
}

impl std::fmt::Debug for Peers {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Peers").field(&self.swarm.members.read().own).finish()
    }
}

impl Swarm {
    async fn claim(&self, span: &Span) -> Claimed {
        let (own, trackers) = {
            let members = self.members.read();
            (members.own, Vec::from_iter(members.trackers(span).filter(|it| !self.is_shunned(*it)).take(MAX_ASKED)))
        };
        for tracker in trackers.into_iter().take_while(|tracker| *tracker != own) {
            if let Some(answer) = self.ask(tracker, &Request::Claim(span.clone()), MAX_HOLDERS_LEN).await {
                let mut claimed: Claimed = serde_json::from_slice(&answer).unwrap_or_default();
                claimed.holders.retain(|(holder, _)| *holder != own);
                return claimed;
            }
        }
        self.tracker.lock().claim(own, span)
    }

    /// Nothing if that is no member, or fails.
    async fn ask(&self, peer: SocketAddr, request: &Request, longest: usize) -> Option<Bytes> {
        let (id, timeout) = {
            let members = self.members.read();
            (members.id_of(peer)?, members.timeout)
        };
        let slot = self.connections.lock().entry(peer).or_default().clone();
        let ask = async {
            let mut slot = slot.lock().await;
            let connection = match slot.clone().filter(|connection| connection.close_reason().is_none()) {
                Some(connection) => connection,
                None => {
                    slot.insert(self.endpoint.connect(EndpointAddr::new(id).with_ip_addr(peer), ALPN).await?).clone()
                }
            };
            drop(slot);
            let (mut to, mut from) = connection.open_bi().await?;
            to.write_all(&serde_json::to_vec(request)?).await?;
            to.finish()?;
            Ok::<_, Box<dyn std::error::Error + Send + Sync>>(from.read_to_end(longest).await?)
        };
        let answer =
            tokio::time::timeout(timeout, ask).await.unwrap_or_else(|_| Err("it did not answer in time".into()));
        answer.inspect_err(|error| self.shun(peer, &error.to_string())).ok().map(Bytes::from)
    }

    fn is_shunned(&self, peer: SocketAddr) -> bool {
        self.shunned.lock().get(&peer).is_some_and(|since| since.elapsed() < SHUNNED_FOR)
    }

    fn shun(&self, peer: SocketAddr, why: &str) {
        self.connections.lock().remove(&peer);
        let mut shunned = self.shunned.lock();
        shunned.retain(|_, since| since.elapsed() < SHUNNED_FOR);
        if shunned.insert(peer, Instant::now()).is_none() {
            tracing::warn!("peer {peer} is left alone for {} s: {why}", SHUNNED_FOR.as_secs());
        }
    }
}

/// The places of the bits that are set.
pub(crate) fn places(bits: u64) -> impl Iterator<Item = usize> {
    (0..u64::BITS as usize).filter(move |place| bits & 1 << place != 0)
}
