//! A map from ranges of bytes to values.

use std::{collections::BTreeMap, ops::Range};

/// Disjoint ranges, each with a value. Neighbours with equal values are one range.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Extents<T>(BTreeMap<u64, (u64, T)>);

impl<T> Default for Extents<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T: Copy + Eq> Extents<T> {
    /// Gives `range` this value, in place of whatever it had.
    pub(super) fn set(&mut self, range: Range<u64>, value: T) {
        if range.is_empty() {
            return;
        }
        let (mut start, mut end) = (range.start, range.end);
        // From right to left, take out each extent that overlaps or touches the range, and put back what sticks out.
        let mut below = range.end + 1;
        while let Some((&old_start, &(old_end, old))) = self.0.range(..below).next_back() {
            if old_end < range.start {
                break;
            }
            self.0.remove(&old_start);
            if old == value {
                (start, end) = (start.min(old_start), end.max(old_end));
            } else {
                if old_start < range.start {
                    self.0.insert(old_start, (range.start, old));
                }
                if old_end > range.end {
                    self.0.insert(range.end, (old_end, old));
                }
            }
            below = old_start;
        }
        self.0.insert(start, (end, value));
    }

    /// Every extent, in order.
    pub(super) fn iter(&self) -> impl ExactSizeIterator<Item = (Range<u64>, T)> {
        self.0.iter().map(|(&start, &(end, value))| (start..end, value))
    }

    /// Cuts `range` into pieces that each have one value, or none.
    pub(super) fn pieces(&self, range: Range<u64>) -> impl Iterator<Item = (Range<u64>, Option<T>)> {
        let mut at = range.start;
        std::iter::from_fn(move || {
            if at >= range.end {
                return None;
            }
            let (end, value) = match self.0.range(..=at).next_back() {
                Some((_, &(end, value))) if end > at => (end.min(range.end), Some(value)),
                _ => (self.0.range(at..range.end).next().map_or(range.end, |(&start, _)| start), None),
            };
            Some((std::mem::replace(&mut at, end)..end, value))
        })
    }
}

/// The part of `buf`, which starts at `offset`, that holds `piece`.
pub(super) fn part<'a>(buf: &'a mut [u8], offset: u64, piece: &Range<u64>) -> &'a mut [u8] {
    &mut buf[(piece.start - offset) as usize..(piece.end - offset) as usize]
}
