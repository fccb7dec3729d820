//! What a layer gets from peers, and what it gives them.

use std::{
    ops::Range,
    sync::{Arc, OnceLock, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use bytes::Bytes;

use super::{Cache, fetch::Fetched, packs::PACK, sealed::Layer};
use crate::{
    Error,
    peers::{Peers, Sharing, Span, Ticket, places},
};

const POLL: Duration = Duration::from_millis(1);

impl Cache {
    /// Begins, changes or ends the sharing.
    pub(crate) fn share(&self, sharing: Option<&Sharing>) -> Result<(), Error> {
        let _alone = self.changing_peers.lock();
        if self.peers().zip(sharing).is_some_and(|(peers, sharing)| peers.follow(sharing)) {
            return Ok(());
        }
        let old = self.peers.write().take();
        drop(old);
        if let Some(sharing) = sharing {
            let this = self.this.clone();
            let supply = move |span: &Span, ticket, deadline| {
                let layer = this.upgrade().and_then(|cache| cache.dir().ok()?.layer(&span.layer).ok());
                layer.map(|layer| layer.supply(span, ticket, deadline)).unwrap_or_default()
            };
            *self.peers.write() = Some(Arc::new(Peers::start(sharing, Box::new(supply))?));
        }
        Ok(())
    }

    fn peers(&self) -> Option<Arc<Peers>> {
        self.peers.read().clone()
    }

    /// Offers the chunks that a layer has as it joins the cache, which are all of them on the node that made it.
    pub(super) fn announce(&self, layer: &Layer) {
        let Some(peers) = self.peers() else { return };
        let held = Vec::from_iter((0..layer.chunk_count()).filter(|&chunk| layer.may_have(chunk)));
        peers.announce(held.chunk_by(|a, b| a / PACK == b / PACK).map(|chunks| layer.span(chunks)).collect());
    }
}

impl Layer {
    /// Gets chunks of one pack: from peers, and what they do not give from the repository.
    pub(super) fn obtain(&self, cache: &Cache, run: Range<usize>, ticket: &OnceLock<Ticket>) -> Result<Fetched, Error> {
        let Some(peers) = cache.peers().filter(|_| self.packs.get().is_some()) else { return self.download(run) };
        let (wanted, mut got) = (Vec::from_iter(run.clone()), vec![None; run.len()]);
        peers.gather(self.span(&wanted), ticket, |place, answer| {
            let chunk = run.start / PACK * PACK + place;
            let bytes = answer.split_to(answer.len().min(self.chunk_len(chunk) as usize));
            let right = self.check(chunk, &bytes).ok().map(|()| bytes);
            cache.from_peers.fetch_add(right.as_ref().map_or(0, |bytes| bytes.len() as u64), Relaxed);
            got[chunk - run.start] = right;
            got[chunk - run.start].is_some()
        });
        let mut chunks = Vec::new();
        for part in got.chunk_by(|a, b| a.is_some() == b.is_some()) {
            let first = run.start + chunks.len();
            match part[0] {
                Some(_) => chunks.extend(part.iter().flatten().cloned()),
                None => chunks.extend(self.download(first..first + part.len())?.chunks),
            }
        }
        Ok(Fetched { first: run.start, chunks })
    }

    /// Only what the repository has is given away. A chunk that is on its way here is waited for, if it was claimed first.
    fn supply(&self, span: &Span, ticket: Ticket, deadline: Instant) -> (u64, Vec<Bytes>) {
        let supply = |place: usize| {
            let chunk = span.pack.checked_mul(PACK)?.checked_add(place).filter(|&chunk| chunk < self.chunk_count())?;
            self.packs.get()?;
            let bytes = match self.flight(chunk) {
                Some(flight) => {
                    let is_ahead = || flight.ticket.get().is_none_or(|&own| own < ticket);
                    while flight.outcome.get().is_none() && is_ahead() && Instant::now() < deadline {
                        std::thread::sleep(POLL);
                    }
                    flight.outcome.get()?.as_ref().ok()?.get(chunk)?.clone()
                }
                None if self.may_have(chunk) => self.checked_chunk(chunk).ok()?.into(),
                None => return None,
            };
            Some((place, bytes))
        };
        let (places, chunks): (Vec<_>, Vec<Bytes>) = places(span.bits).filter_map(supply).unzip();
        (bits(&places), chunks)
    }

    fn span(&self, chunks: &[usize]) -> Span {
        Span { layer: self.id.clone(), pack: chunks[0] / PACK, bits: bits(chunks) }
    }
}

fn bits(chunks: &[usize]) -> u64 {
    chunks.iter().fold(0, |bits, chunk| bits | 1 << (chunk % PACK))
}
