//! Layers on top of each other, read as one.

use std::sync::Arc;

use super::{
    check_range,
    extents::{Extents, part},
    index::Kind,
    sealed::Layer,
};
use crate::Error;

/// A read-only disk or memory. One look-up finds the layer that answers a read, however deep the stack is.
#[derive(Debug, Clone)]
pub struct Stack {
    size: u64,
    layers: Vec<Arc<Layer>>,
    /// The place in `layers` of the layer that has each range, or `None` where the topmost word is "zeros".
    owners: Extents<Option<usize>>,
}

impl Stack {
    pub(super) fn zeros(size: u64) -> Self {
        Self { size, layers: Vec::new(), owners: Extents::default() }
    }

    pub(super) fn push(&mut self, layer: Arc<Layer>) {
        for (range, kind) in layer.index.extents.iter() {
            self.owners.set(range, (kind == Kind::Data).then_some(self.layers.len()));
        }
        self.layers.push(layer);
    }

    /// The size in bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Fills `buf` from `offset`. What no layer has reads as zeros.
    pub fn read_at(&self, buf: &mut [u8], offset: u64) -> Result<(), Error> {
        check_range(offset, buf.len() as u64, self.size)?;
        for (piece, owner) in self.owners.pieces(offset..offset + buf.len() as u64) {
            match owner.flatten() {
                Some(layer) => self.layers[layer].read_at(part(buf, offset, &piece), piece.start)?,
                None => part(buf, offset, &piece).fill(0),
            }
        }
        Ok(())
    }
}
