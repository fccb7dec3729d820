//! A lock for each key, which exists only while it is held or awaited.

use std::{collections::HashMap, hash::Hash, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::{Mutex as AsyncMutex, OwnedMutexGuard};

/// A lock, and a count of those who hold or await it.
type Entry = (Arc<AsyncMutex<()>>, usize);

pub(crate) struct Locks<K>(Mutex<HashMap<K, Entry>>);

impl<K> Default for Locks<K> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

/// Releases its key when dropped.
pub(crate) struct Held<'a, K: Eq + Hash> {
    locks: &'a Locks<K>,
    key: K,
    guard: Option<OwnedMutexGuard<()>>,
}

impl<K: Eq + Hash + Clone> Locks<K> {
    /// Waits for its turn.
    pub(crate) async fn lock(&self, key: &K) -> Held<'_, K> {
        let (mut held, lock) = self.enter(key);
        held.guard = Some(lock.lock_owned().await);
        held
    }

    pub(crate) fn try_lock(&self, key: &K) -> Option<Held<'_, K>> {
        let (mut held, lock) = self.enter(key);
        held.guard = Some(lock.try_lock_owned().ok()?);
        Some(held)
    }

    pub(crate) fn is_locked(&self, key: &K) -> bool {
        self.0.lock().contains_key(key)
    }

    fn enter(&self, key: &K) -> (Held<'_, K>, Arc<AsyncMutex<()>>) {
        let mut locks = self.0.lock();
        let (lock, users) = locks.entry(key.clone()).or_default();
        *users += 1;
        (Held { locks: self, key: key.clone(), guard: None }, lock.clone())
    }
}

impl<K: Eq + Hash> Drop for Held<'_, K> {
    fn drop(&mut self) {
        let mut locks = self.locks.0.lock();
        self.guard = None;
        match locks.get_mut(&self.key) {
            Some((_, users)) if *users > 1 => *users -= 1,
            _ => drop(locks.remove(&self.key)),
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_key_has_one_holder_and_leaves_nothing_behind() {
        let locks = Locks::default();
        let held = locks.lock(&1).await;
        assert!(locks.try_lock(&1).is_none());
        assert!(locks.lock(&1).now_or_never().is_none());
        assert!(locks.try_lock(&2).is_some());
        assert!(locks.is_locked(&1));
        drop(held);
        assert!(locks.0.lock().is_empty());
    }
}
