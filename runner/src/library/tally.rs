//! How many bytes on disk each snapshot and pause stands for.

use std::collections::{HashMap, HashSet};

use hotbed_images::snapshot::Purpose;

use super::{Key, Library};

impl Library {
    /// Divides each layer among the entries that have it, so the shares of a tenant's entries add up to what it takes on
    /// disk. The base image and the layers of a built-in template are nobody's, and a cached step holds nothing.
    /// It blocks.
    pub(super) fn tally(&self) -> HashMap<Key, u64> {
        let (mut shared, mut holders) = (HashSet::new(), HashMap::new());
        let entries = self.entries();
        for (key, stored) in entries.iter().filter(|(key, _)| !matches!(key, Key::Step(_))) {
            let (memory, disks) = stored.stacks();
            let builtin = matches!(stored.purpose, Purpose::Builtin { .. });
            for layer in memory.into_iter().chain(disks.into_iter().flat_map(|disk| disk.layers.into_iter().skip(1))) {
                if builtin {
                    shared.insert(layer.id.clone());
                } else {
                    holders.entry(layer.id.clone()).or_insert_with(|| (layer, Vec::new())).1.push(key);
                }
            }
        }
        let mut shares = HashMap::new();
        for (layer, keys) in holders.values().filter(|(layer, _)| !shared.contains(&layer.id)) {
            let share = self.layers.data_len(layer) / keys.len() as u64;
            for &key in keys {
                *shares.entry(key.clone()).or_default() += share;
            }
        }
        shares
    }
}
