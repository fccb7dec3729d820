//! Which addresses DNS has given for which names.

use std::{
    collections::HashSet,
    hash::{BuildHasher, RandomState},
    net::Ipv4Addr,
    time::{Duration, Instant},
};

use hotbed_protocol::network::Destination;
use parking_lot::Mutex;

/// An answer counts for at least this long, and for less than twice that, whatever its TTL: programs keep addresses.
const GENERATION: Duration = Duration::from_secs(3600);
/// A name is filed under this many of the wildcards that could cover it, in case the rules change.
const WILDCARDS: usize = 6;

/// Pairs of an address and a domain entry that admits it. Only their keyed hashes are kept, so a long name takes no more
/// room than a short one.
pub(super) struct Names {
    keys: RandomState,
    /// How many pairs end a generation early.
    capacity: usize,
    /// The newer one is first.
    generations: Mutex<[Generation; 2]>,
}

struct Generation {
    began: Instant,
    pairs: HashSet<u64>,
}

impl Generation {
    fn new(began: Instant) -> Self {
        Self { began, pairs: HashSet::new() }
    }
}

impl Names {
    pub(super) fn new(capacity: usize) -> Self {
        let generations = Mutex::new([Instant::now(); 2].map(Generation::new));
        Self { keys: RandomState::new(), capacity, generations }
    }

    /// Notes an answer to a guest that has the entries `allow`.
    pub(super) fn learn(&self, name: &str, addresses: &[Ipv4Addr], allow: &[Destination], now: Instant) {
        let parents = std::iter::once("").chain(name.rmatch_indices('.').map(|(dot, _)| &name[dot + 1..]));
        let mut entries: Vec<_> = parents.take(WILDCARDS).map(|parent| Destination::Below(parent.into())).collect();
        entries.push(Destination::Name(name.into()));
        entries.extend(allow.iter().find(|entry| entry.covers(name)).cloned());
        let pairs = entries.iter().flat_map(|entry| addresses.iter().map(move |&address| self.pair(address, entry)));
        let pairs: Vec<_> = pairs.collect();

        let [newer, older] = &mut *self.generations.lock();
        if newer.pairs.len() + pairs.len() > self.capacity || now > newer.began + GENERATION {
            *older = std::mem::replace(newer, Generation::new(now));
        }
        newer.pairs.extend(pairs);
    }

    /// Whether `address` was given for a name that `allow` covers.
    pub(super) fn admit(&self, address: Ipv4Addr, allow: &[Destination], now: Instant) -> bool {
        let pairs: Vec<_> = allow.iter().map(|entry| self.pair(address, entry)).collect();
        let holds =
            |it: &Generation| now < it.began + 2 * GENERATION && pairs.iter().any(|pair| it.pairs.contains(pair));
        self.generations.lock().iter().any(holds)
    }

    fn pair(&self, address: Ipv4Addr, entry: &Destination) -> u64 {
        self.keys.hash_one((address, entry))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ADDRESS: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 1);

    fn entry(text: &str) -> [Destination; 1] {
        [text.parse().unwrap()]
    }

    #[test]
    fn an_answer_admits_its_address_for_the_entries_that_cover_its_name() {
        let (names, now) = (Names::new(100), Instant::now());
        names.learn("a.b.test", &[ADDRESS], &[], now);
        let admits = |text| names.admit(ADDRESS, &entry(text), now);
        assert_eq!(["a.b.test", "*.b.test", "*.test", "*"].map(admits), [true; 4]);
        assert_eq!(["b.test", "*.a.b.test", "c.b.test", "*.other"].map(admits), [false; 4]);
        assert!(!names.admit(Ipv4Addr::new(203, 0, 113, 2), &entry("*"), now));

        let deep = entry("*.b.c.d.e.f.g.h.test");
        names.learn("a.b.c.d.e.f.g.h.test", &[ADDRESS], &deep, now);
        assert!(names.admit(ADDRESS, &deep, now));
    }

    #[test]
    fn answers_are_forgotten_with_time_and_with_their_number() {
        let (names, now, first) = (Names::new(100), Instant::now(), entry("first.test"));
        names.learn("first.test", &[ADDRESS], &[], now);
        assert_eq!([1, 2].map(|hours| names.admit(ADDRESS, &first, now + hours * GENERATION)), [true, false]);
        (0..1000).for_each(|n| names.learn(&format!("n{n}.test"), &[ADDRESS], &[], now));
        assert!(!names.admit(ADDRESS, &first, now) && names.admit(ADDRESS, &entry("n950.test"), now));
        assert!(names.generations.lock().iter().all(|generation| generation.pairs.len() <= 100));
    }
}
