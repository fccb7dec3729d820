//! What each block of the disk holds, so that any read can be checked.

use anyhow::ensure;

use crate::noise;

pub(super) const BLOCK: usize = 4096;
/// The layers above the lowest hold scattered runs of this many bytes.
pub(super) const RUN: usize = 64 << 10;
/// Stands for the writable layer.
pub(super) const WRITTEN: u8 = u8::MAX;
const STAMP: usize = size_of::<u64>();
const POOL: usize = 1 << 20;

pub(super) struct Content {
    pub(super) size: u64,
    pub(super) layers: u8,
    /// A block is its stamp, and then a part of this that the stamp picks.
    pool: Vec<u8>,
}

impl Content {
    pub(super) fn new(size: u64, layers: u8) -> Self {
        let mut pool = vec![0; POOL + BLOCK];
        noise::fill(&mut pool, 0);
        Self { size, layers, pool }
    }

    /// The highest sealed layer that has this offset. The lowest has all of them, and each is on top of an equal share.
    pub(super) fn top_layer(&self, offset: u64) -> u8 {
        (noise::mix(offset / RUN as u64) % u64::from(self.layers)) as u8
    }

    fn block(&self, offset: u64, layer: u8) -> ([u8; STAMP], &[u8]) {
        let stamp = noise::mix(offset + u64::from(layer));
        (stamp.to_le_bytes(), &self.pool[stamp as usize % POOL..][STAMP..BLOCK])
    }

    pub(super) fn fill(&self, buffer: &mut [u8], offset: u64, layer: u8) {
        for (block, offset) in buffer.chunks_mut(BLOCK).zip((offset..).step_by(BLOCK)) {
            let (stamp, rest) = self.block(offset, layer);
            block[..STAMP].copy_from_slice(&stamp);
            block[STAMP..].copy_from_slice(rest);
        }
    }

    /// Unless `wholly`, this looks only at each block's stamp, which tells its place and its layer.
    pub(super) fn check(
        &self,
        buffer: &[u8],
        offset: u64,
        wholly: bool,
        layer_at: impl Fn(u64) -> u8,
    ) -> anyhow::Result<()> {
        for (block, offset) in buffer.chunks(BLOCK).zip((offset..).step_by(BLOCK)) {
            let (stamp, rest) = self.block(offset, layer_at(offset));
            ensure!(block[..STAMP] == stamp && (!wholly || block[STAMP..] == *rest), "wrong bytes at offset {offset}");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_of_another_place_or_layer_or_with_a_wrong_byte_is_noticed() {
        let (content, mut buffer) = (Content::new(1 << 20, 16), [0; 2 * BLOCK]);
        content.fill(&mut buffer, 0, 3);
        assert!(content.check(&buffer, 0, true, |_| 3).is_ok());
        assert!(content.check(&buffer, 0, false, |_| 2).is_err());
        assert!(content.check(&buffer, BLOCK as u64, false, |_| 3).is_err());
        buffer[2 * BLOCK - 1] ^= 1;
        assert_eq!(content.check(&buffer, 0, true, |_| 3).unwrap_err().to_string(), "wrong bytes at offset 4096");
    }

    #[test]
    fn every_layer_shows_somewhere() {
        let content = Content::new(8 << 20, 16);
        let shown =
            std::collections::BTreeSet::from_iter((0..content.size).step_by(RUN).map(|at| content.top_layer(at)));
        assert_eq!(shown.len(), 16);
    }
}
