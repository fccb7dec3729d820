//! Who has claimed which chunks, of the packs that this node tracks. It is a hint, and only in memory.

use std::{collections::HashMap, net::SocketAddr};

use hotbed_protocol::{LayerId, random_bytes};

use super::{Claimed, Span, Ticket};

const MAX_HOLDERS: usize = 16;
/// When this many packs have been claimed, those that were not among them are forgotten.
const GENERATION: usize = 1 << 15;

type Packs = HashMap<(LayerId, usize), Vec<(SocketAddr, u64)>>;

#[derive(Default)]
pub(super) struct Tracker {
    last_ticket: Ticket,
    recent: Packs,
    older: Packs,
}

impl Tracker {
    /// Notes a claim, and gives the earlier ones that overlap it. They come from a random one on, which spreads the load.
    pub(super) fn claim(&mut self, member: SocketAddr, span: &Span) -> Claimed {
        if self.recent.len() >= GENERATION {
            self.older = std::mem::take(&mut self.recent);
        }
        let key = (span.layer.clone(), span.pack);
        let holders = self.recent.entry(key).or_insert_with_key(|key| self.older.remove(key).unwrap_or_default());
        let chance = usize::from(random_bytes::<1>()[0]);
        let mut earlier = holders.clone();
        earlier.retain(|&(holder, bits)| holder != member && bits & span.bits != 0);
        match holders.iter().position(|&(holder, _)| holder == member) {
            Some(place) => holders[place].1 |= span.bits,
            None if holders.len() < MAX_HOLDERS => holders.push((member, span.bits)),
            None => holders[chance % MAX_HOLDERS] = (member, span.bits),
        }
        let first = chance % earlier.len().max(1);
        earlier.rotate_left(first);
        self.last_ticket += 1;
        Claimed { ticket: self.last_ticket, holders: earlier }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_claim_learns_of_the_earlier_ones_that_overlap_it_and_only_so_many_are_kept() {
        let (mut tracker, layer) = (Tracker::default(), LayerId::random());
        let member = |port| SocketAddr::from(([127, 0, 0, 1], port));
        let mut claim =
            |port, pack, bits| tracker.claim(member(port), &Span { layer: layer.clone(), pack, bits }).holders;
        assert_eq!((claim(1, 0, 0b011), claim(2, 0, 0b100), claim(2, 1, 0b001)), (vec![], vec![], vec![]));
        assert_eq!(claim(2, 0, 0b110), [(member(1), 0b011)]);
        assert_eq!((3..100).map(|port| claim(port, 0, !0).len()).max(), Some(MAX_HOLDERS));
        (2..2 * GENERATION + 2).for_each(|pack| drop(claim(1, pack, 1)));
        assert_eq!((claim(2, 0, !0).len(), claim(2, 2 * GENERATION, 1).len()), (0, 1));
    }
}
