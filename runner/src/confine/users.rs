//! A user id for each VMM, from a range that no account needs to have.

use std::{collections::HashSet, sync::Arc};

use hotbed_protocol::random_bytes;
use parking_lot::Mutex;

use crate::Error;

pub(super) struct Users {
    first: u32,
    count: u32,
    taken: Mutex<HashSet<u32>>,
}

/// An id that no other VMM of this node has, until this is dropped.
pub(crate) struct User {
    pub(crate) id: u32,
    users: Arc<Users>,
}

impl Users {
    pub(super) fn new(first: u32, count: u32) -> Arc<Self> {
        Arc::new(Self { first, count, taken: Mutex::default() })
    }

    /// The search starts at random, so that nodes which share a range seldom share an id.
    pub(super) fn take(self: &Arc<Self>) -> Result<User, Error> {
        let start = u32::from_ne_bytes(random_bytes()) % self.count;
        let mut taken = self.taken.lock();
        let id = (start..self.count).chain(0..start).map(|offset| self.first + offset).find(|&id| taken.insert(id));
        let id = id.ok_or_else(|| Error::Full(format!("runner.jail_uids is {}", self.count)))?;
        Ok(User { id, users: self.clone() })
    }

    /// The id of a VMM that runs already. It need not be in the range.
    pub(super) fn keep(self: &Arc<Self>, id: u32) -> User {
        self.taken.lock().insert(id);
        User { id, users: self.clone() }
    }
}

impl Drop for User {
    fn drop(&mut self) {
        self.users.taken.lock().remove(&self.id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_id_is_handed_out_twice_and_one_that_is_given_back_is_used_again() {
        let users = Users::new(1000, 4);
        let adopted = users.keep(1002);
        let taken: Vec<_> = (0..3).map(|_| users.take().unwrap()).collect();
        assert_eq!(taken.iter().map(|user| user.id).collect::<HashSet<_>>(), [1000, 1001, 1003].into());
        assert!(users.take().is_err_and(|error| error.to_string().contains("runner.jail_uids is 4")));
        drop(adopted);
        assert_eq!(users.take().unwrap().id, 1002);
    }
}
