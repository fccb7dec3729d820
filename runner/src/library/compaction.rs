//! Keeping stacks shallow, by merging runs of their layers.

use std::ops::Range;

use hotbed_images::layer::BLOCK;

use super::{Layers, Lease, ids, shorten};
use crate::Error;

/// Merges a run of `stack` if it is too deep, and says whether it did. [`shorten`] uses the result from then on.
pub(super) fn compact(layers: &Layers, stack: &[Lease]) -> Result<bool, Error> {
    let stack = shorten(stack);
    let sizes = stack.iter().map(|layer| Ok(layers.dir.summary(&layer.id)?.data_len));
    let Some(run) = plan(&sizes.collect::<Result<Vec<_>, Error>>()?, layers.max_depth) else { return Ok(false) };
    let (top, run) = (&stack[run.end - 1], ids(&stack[run]));
    let merged = layers.lease(&layers.dir.merge(&run)?);
    // It may take the place of layers that are on disk.
    layers.hash(&merged)?;
    top.note_merged(run, merged);
    Ok(true)
}

/// Which layers to merge, given how many bytes each has, the lowest first.
///
/// The lowest stays, since every sandbox of a template shares it. So does the topmost, which the next capture may
/// replace. A layer joins the run only if it is not much larger than the run, or the depth demands it. So a byte is
/// copied again only as often as its layer grows by half.
fn plan(sizes: &[u64], max_depth: usize) -> Option<Range<usize>> {
    let end = sizes.len().checked_sub(1).filter(|_| sizes.len() > max_depth)?;
    let (mut start, mut total) = (end, BLOCK);
    while start > 1 && (start + 2 > max_depth || end - start < 2 || sizes[start - 1] <= 2 * total) {
        start -= 1;
        total += sizes[start];
    }
    Some(start..end).filter(|run| run.len() > 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    #[test]
    fn a_shallow_stack_is_left_alone() {
        assert_eq!(plan(&[MIB; 8], 8), None);
        assert_eq!(plan(&[], 8), None);
    }

    #[test]
    fn a_large_layer_is_not_copied_for_the_sake_of_small_ones() {
        assert_eq!(plan(&[MIB, 900 * MIB, MIB, MIB, MIB, MIB], 5), Some(2..5));
    }

    #[test]
    fn a_thousand_generations_stay_shallow_and_copy_each_byte_a_few_times() {
        let (mut stack, mut copied) = (vec![500 * MIB], 0);
        for _ in 0..1000 {
            stack.push(MIB);
            if let Some(run) = plan(&stack, 8) {
                let merged: u64 = stack[run.clone()].iter().sum();
                copied += merged;
                stack.splice(run, [merged]);
            }
            assert!(stack.len() <= 8 && stack[0] == 500 * MIB, "{stack:?}");
        }
        assert!(copied < 10 * 1000 * MIB, "{} MiB were copied", copied / MIB);
    }
}
