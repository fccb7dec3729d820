//! Getting a layer's chunks from the repository: once each, neighbours together, and ahead of their readers.

use std::{
    collections::{HashMap, VecDeque},
    fs::File,
    ops::Range,
    os::unix::fs::FileExt,
    sync::{Arc, OnceLock, atomic::Ordering},
};

use bytes::Bytes;
use parking_lot::RwLock;

use super::{
    CHUNK, Cache,
    packs::{PACK, index_key, unpack},
    sealed::Layer,
};
use crate::{Context, Error, peers::Ticket, repository::Repository};

/// The most chunks of one request, which is also the furthest that one step reads ahead.
pub(super) const MAX_RUN: usize = 32;
/// How many sequential readers of one layer are told apart.
const STREAMS: usize = 16;
/// How many chunks make a neighbourhood, all of which a miss fetches. Files that are used together were mostly written
/// together, and a request costs more than its bytes.
const NEIGHBOURHOOD: usize = 16;

/// Where the layers of a folder get what they lack.
#[derive(Debug, Default)]
pub(super) struct Source {
    pub(super) repository: RwLock<Option<Arc<Repository>>>,
    pub(super) cache: Option<Arc<Cache>>,
}

impl Source {
    pub(super) fn repository(&self) -> Result<Arc<Repository>, Error> {
        self.repository.read().clone().ok_or_else(|| Error::Repository("this process has not been given one".into()))
    }
}

/// Neighbouring chunks that have matched their hashes.
#[derive(Debug, Clone, Default)]
pub(super) struct Fetched {
    pub(super) first: usize,
    pub(super) chunks: Vec<Bytes>,
}

impl Fetched {
    /// Fills `buf` from `packed` on, within one chunk, and says whether it had that chunk.
    pub(super) fn copy_to(&self, buf: &mut [u8], packed: u64) -> bool {
        let chunk = self.get((packed / CHUNK) as usize);
        chunk.map(|chunk| buf.copy_from_slice(&chunk[(packed % CHUNK) as usize..][..buf.len()])).is_some()
    }

    pub(super) fn get(&self, chunk: usize) -> Option<&Bytes> {
        self.chunks.get(chunk.checked_sub(self.first)?)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (usize, &Bytes)> {
        (self.first..).zip(&self.chunks)
    }
}

/// A request that is under way, and in the end what came of it.
#[derive(Debug, Default)]
pub(super) struct Flight {
    pub(super) outcome: OnceLock<Result<Fetched, Error>>,
    /// Its place among the peers' requests for the same chunks.
    pub(super) ticket: OnceLock<Ticket>,
}

#[derive(Debug, Default)]
pub(super) struct Fetching {
    flights: HashMap<usize, Arc<Flight>>,
    /// For each recent reader, the chunks that were last asked for on its behalf.
    streams: VecDeque<Range<usize>>,
}

impl Fetching {
    /// What to fetch ahead after a miss. A reader that follows its last request gets twice as much as the last time.
    fn ahead_of(&mut self, missed: &Range<usize>, most: usize) -> Range<usize> {
        let follows = |last: &Range<usize>| last.start < missed.end && missed.start <= last.end;
        let Some(last) = self.streams.iter_mut().find(|last| follows(last)) else {
            if self.asked_until(missed.start).is_none() {
                self.streams.truncate(STREAMS - 1);
                self.streams.push_front(missed.end..missed.end);
            }
            return 0..0;
        };
        let start = last.end.max(missed.end);
        *last = start..start + (2 * last.len()).clamp(1, most);
        last.clone()
    }

    /// Where a reader's request before its last one ends, if `chunk` was in that.
    fn asked_until(&self, chunk: usize) -> Option<usize> {
        let was_asked = |last: &&Range<usize>| (last.start.saturating_sub(last.len())..last.start).contains(&chunk);
        self.streams.iter().find(was_asked).map(|last| last.start)
    }
}

impl Layer {
    /// False if the chunk is known to be missing from the data file.
    pub(super) fn may_have(&self, chunk: usize) -> bool {
        self.cached.get().is_none_or(|cached| cached.has(chunk))
    }

    /// Says how far the caller's own request should reach, since it may be quicker than one that was made for it.
    pub(super) fn read_ahead(self: &Arc<Self>, cache: &Cache, missed: Range<usize>) -> usize {
        let (most, mut fetching) = ((cache.bound() / CHUNK / 16).clamp(1, MAX_RUN as u64), self.fetching.lock());
        let ahead = fetching.ahead_of(&missed, most as usize);
        let until = fetching.asked_until(missed.end - 1).unwrap_or(missed.end).min(self.chunk_count());
        drop(fetching);
        // In a small cache, the neighbours would push out what is in use.
        let span = if most == MAX_RUN as u64 { NEIGHBOURHOOD } else { 1 };
        let first = missed.start - missed.start % span;
        for chunks in [missed.end..first + span, ahead, first..missed.start] {
            let chunks = chunks.start..chunks.end.min(self.chunk_count());
            if chunks.clone().any(|chunk| !self.may_have(chunk)) {
                let layer = self.clone();
                // Whoever needs these chunks will hear of a failure.
                cache.in_background(move |cache| drop(layer.fill(cache, chunks, false)));
            }
        }
        until
    }

    /// Brings chunks into the cache. With `check`, also those that it has but that do not match their hashes.
    pub(super) fn fill(&self, cache: &Cache, chunks: Range<usize>, check: bool) -> Result<(), Error> {
        let mut fetched = Fetched::default();
        for chunk in chunks.clone().filter(|&chunk| check || !self.may_have(chunk)) {
            if fetched.get(chunk).is_none() && !self.read_local(&mut [], 0, chunk..chunk + 1)? {
                fetched = self.fetch(cache, chunk..chunks.end)?;
            }
        }
        Ok(())
    }

    /// Gets the first of `wanted`, and with it those after it that are missing too. It gives nothing if that chunk has
    /// just come into the cache.
    pub(super) fn fetch(&self, cache: &Cache, wanted: Range<usize>) -> Result<Fetched, Error> {
        let mut fetching = self.fetching.lock();
        if let Some(flight) = fetching.flights.get(&wanted.start).cloned() {
            drop(fetching);
            return flight.outcome.wait().as_ref().cloned().map_err(Error::duplicate);
        }
        if self.checked[wanted.start].load(Ordering::Acquire) {
            return Ok(Fetched::default());
        }
        let is_needed = |chunk: &usize| !self.may_have(*chunk) && !fetching.flights.contains_key(chunk);
        let more = self.one_request(wanted.clone()).skip(1).take_while(is_needed).count();
        let (run, flight) = (wanted.start..wanted.start + 1 + more, Arc::<Flight>::default());
        fetching.flights.extend(run.clone().map(|chunk| (chunk, flight.clone())));
        drop(fetching);

        let outcome = self.obtain(cache, run.clone(), &flight.ticket).inspect(|fetched| cache.keep(self, fetched));
        self.fetching.lock().flights.retain(|chunk, _| !run.contains(chunk));
        let _ = flight.outcome.set(outcome.as_ref().cloned().map_err(Error::duplicate));
        outcome
    }

    /// The request that is getting a chunk, if one is.
    pub(super) fn flight(&self, chunk: usize) -> Option<Arc<Flight>> {
        self.fetching.lock().flights.get(&chunk).cloned()
    }

    /// A chunk from the data file, or else from the repository with those after it. The cache has no part in it.
    pub(super) fn read_or_download(&self, chunk: usize) -> Result<Fetched, Error> {
        match self.checked_chunk(chunk) {
            Ok(bytes) => Ok(Fetched { first: chunk, chunks: vec![bytes.into()] }),
            Err(_) if self.find_packs()? => self.download(self.one_request(chunk..self.chunk_count())),
            Err(error) => Err(error),
        }
    }

    /// Puts a chunk in its places in the data file, which `writer` has open.
    pub(super) fn write_chunk(&self, writer: &File, chunk: usize, mut bytes: &[u8]) -> Result<(), Error> {
        for place in self.places(chunk..chunk + 1) {
            let (here, rest) = bytes.split_at((place.end - place.start) as usize);
            writer.write_all_at(here, place.start).context("write", &self.path)?;
            bytes = rest;
        }
        Ok(())
    }

    /// As many of the first chunks as one request can get.
    fn one_request(&self, chunks: Range<usize>) -> Range<usize> {
        chunks.start..chunks.end.min(chunks.start + MAX_RUN).min((chunks.start / PACK + 1) * PACK)
    }

    pub(super) fn download(&self, chunks: Range<usize>) -> Result<Fetched, Error> {
        let lost = |key: &str| Error::Lost(format!("{key} is missing"));
        let (packs, repository) = (self.packs.get().ok_or_else(|| lost(self.id.as_str()))?, self.source.repository()?);
        let pack = packs.all.get(chunks.start / PACK).ok_or_else(|| lost(self.id.as_str()))?;
        let cipher = packs.is_encrypted.then(|| repository.cipher(&index_key(&self.id))).transpose()?;
        let (key, range) = (pack.key(&self.id), pack.place(chunks.start).start..pack.place(chunks.end - 1).end);
        let check = |bytes: Bytes| {
            self.source.cache.iter().for_each(|cache| cache.count_fetched(bytes.len() as u64));
            if bytes.len() as u64 != range.end - range.start {
                return Err(Error::damaged(&self.path, "it has another length than was asked for"));
            }
            let unpack = |chunk| {
                let place = pack.place(chunk);
                let packed = bytes.slice((place.start - range.start) as usize..(place.end - range.start) as usize);
                let plain = unpack(packed, self.chunk_len(chunk), cipher.as_ref()).unwrap_or_default();
                self.check(chunk, &plain).map(|()| plain)
            };
            chunks.clone().map(unpack).collect()
        };
        let plain = repository.get(&key, Some(range.clone()), check)?;
        Ok(Fetched { first: chunks.start, chunks: plain.ok_or_else(|| lost(&key))? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_reader_that_follows_on_is_read_ahead_of_and_by_more_each_time() {
        let mut fetching = Fetching::default();
        let mut miss = |chunk: usize| fetching.ahead_of(&(chunk..chunk + 1), 8);
        assert_eq!([100, 900, 40].map(&mut miss), [0..0, 0..0, 0..0]);
        assert_eq!([101, 103, 105, 110, 121].map(&mut miss), [102..103, 104..106, 106..110, 111..119, 0..0]);
    }
}
