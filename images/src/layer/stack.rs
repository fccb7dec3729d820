//! Layers on top of each other, read as one.

use std::{fs::File, os::unix::fs::FileExt, path::Path, sync::Arc};

use hotbed_protocol::LayerId;

use super::{
    Wait, check_range,
    extents::{Extents, part},
    index::Kind,
    sealed::Layer,
};
use crate::{Context, Error};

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
        if layer.index.overlaybd.is_some() {
            self.owners.set(0..layer.index.size, Some(self.layers.len()));
        }
        for (range, kind) in layer.index.extents.iter() {
            self.owners.set(range, (kind == Kind::Data).then_some(self.layers.len()));
        }
        self.layers.push(layer);
    }

    pub(super) fn ids(&self) -> Vec<LayerId> {
        self.layers.iter().map(|layer| layer.id.clone()).collect()
    }

    /// What one layer in place of all of these would say.
    pub(super) fn extents(&self) -> Extents<Kind> {
        let mut extents = Extents::default();
        for (range, owner) in self.owners.iter() {
            extents.set(range, if owner.is_some() { Kind::Data } else { Kind::Zeros });
        }
        extents
    }

    /// Writes the whole stack as one sparse file at `path`.
    pub fn flatten(&self, path: &Path) -> Result<(), Error> {
        let (file, mut buf) = (File::create(path).context("create", path)?, vec![0; 1 << 20]);
        file.set_len(self.size).context("write", path)?;
        for (range, _) in self.extents().iter().filter(|(_, kind)| *kind == Kind::Data) {
            for at in range.clone().step_by(buf.len()) {
                let len = buf.len().min((range.end - at) as usize);
                self.read_at(&mut buf[..len], at)?;
                file.write_all_at(&buf[..len], at).context("write", path)?;
            }
        }
        Ok(())
    }

    /// The size in bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Fills `buf` from `offset`. What no layer has reads as zeros.
    pub fn read_at(&self, buf: &mut [u8], offset: u64) -> Result<(), Error> {
        self.read(buf, offset, Wait::Yes)
    }

    pub(crate) fn read(&self, buf: &mut [u8], offset: u64, wait: Wait) -> Result<(), Error> {
        check_range(offset, buf.len() as u64, self.size)?;
        for (piece, owner) in self.owners.pieces(offset..offset + buf.len() as u64) {
            match owner.flatten() {
                Some(layer) => self.layers[layer].read(part(buf, offset, &piece), piece.start, wait)?,
                None => part(buf, offset, &piece).fill(0),
            }
        }
        Ok(())
    }
}
