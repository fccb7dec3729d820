//! Which sandboxes have been placed, moved or ended lately, so that every edge of a cluster can know every route.

use std::collections::{HashSet, VecDeque};

use hotbed_protocol::{SandboxId, route::Cursor};
use parking_lot::Mutex;
use sqlx::Result;

use super::Catalog;
use crate::sandbox::Sandbox;

/// An edge that is further behind than this gets a list of all.
const KEPT: usize = 1 << 16;
const PAGE: usize = 2000;

/// It is only in memory, and lasts for one term.
pub(super) struct Journal {
    term: i64,
    /// How many ids have been dropped, and those that followed.
    recent: Mutex<(u64, VecDeque<SandboxId>)>,
}

pub(crate) struct Changes {
    pub(crate) cursor: Cursor,
    pub(crate) anew: bool,
    pub(crate) living: Vec<Sandbox>,
    pub(crate) gone: Vec<SandboxId>,
}

impl Journal {
    pub(super) fn new(term: i64) -> Self {
        Self { term, recent: Mutex::default() }
    }

    /// The ids after a cursor, if it is of any use. Else one from which to list all.
    fn since(&self, cursor: Option<Cursor>) -> (Cursor, Option<Vec<SandboxId>>) {
        let (dropped, ids) = &*self.recent.lock();
        match cursor.filter(|cursor| cursor.term == self.term && cursor.seen >= *dropped) {
            Some(cursor) if cursor.listed.is_some() => (cursor, Some(Vec::new())),
            Some(cursor) => {
                let ids = Vec::from_iter(ids.iter().skip((cursor.seen - dropped) as usize).take(PAGE).cloned());
                (Cursor { seen: cursor.seen + ids.len() as u64, ..cursor }, Some(ids))
            }
            None => (Cursor { term: self.term, seen: dropped + ids.len() as u64, listed: Some(String::new()) }, None),
        }
    }
}

impl Catalog {
    /// Comes after the commit.
    pub(super) fn note_changed<'a>(&self, changed: impl IntoIterator<Item = &'a SandboxId>) {
        let Some(journal) = &self.journal else { return };
        let (dropped, ids) = &mut *journal.recent.lock();
        ids.extend(changed.into_iter().cloned());
        *dropped += ids.drain(..ids.len().saturating_sub(KEPT)).len() as u64;
    }

    /// Nothing unless the catalog is shared.
    pub(crate) async fn changes(&self, cursor: Option<Cursor>) -> Result<Option<Changes>> {
        let Some(journal) = &self.journal else { return Ok(None) };
        let (mut cursor, ids) = journal.since(cursor);
        let (anew, mut gone) = (ids.is_none(), ids.unwrap_or_default());
        let living = match cursor.listed.take() {
            Some(last) => {
                let page = self.living_after(&last, PAGE).await?;
                cursor.listed = page.get(PAGE - 1).map(|last| last.id.to_string());
                page
            }
            None if gone.is_empty() => Vec::new(),
            None => self.living_among(&gone).await?,
        };
        let found = HashSet::<_>::from_iter(living.iter().map(|sandbox| &sandbox.id));
        gone.retain(|id| !found.contains(id));
        Ok(Some(Changes { cursor, anew, living, gone }))
    }
}
