//! Forks and snapshots: what is done with the capture of a running sandbox.

use std::sync::Arc;

use futures_util::{StreamExt, future::join_all, stream};
use hotbed_images::snapshot::Purpose;
use hotbed_protocol::{
    Error, ErrorKind,
    guest::Identity,
    node::{Fork, Forked, MAX_CHILDREN, SnapshotTaken, TakeSnapshot},
};
use jiff::{SignedDuration, Timestamp};

use crate::{
    admission::Arrival,
    library::Key,
    node::Node,
    sandbox::{Captured, Facts, Handle, Source},
};

/// How long a child may wait for its siblings to start. Its own lifetime counts from when they all have.
const SIBLINGS_GRACE: SignedDuration = SignedDuration::from_mins(10);

impl Node {
    pub(crate) async fn fork(self: &Arc<Self>, source: &Handle, fork: Fork) -> Result<Forked, Error> {
        if !(1..=MAX_CHILDREN).contains(&fork.children.len()) {
            return Err(Error::new(ErrorKind::Invalid, format!("a fork has from 1 to {MAX_CHILDREN} children")));
        }
        let admit = |_| self.admit(source.resources, Arrival::New).map_err(Error::from);
        let seats: Vec<_> = (0..fork.children.len()).map(admit).collect();
        // The source is not stopped for nothing.
        if let Some(full) = seats.iter().find_map(|seat| seat.as_ref().err())
            && (fork.whole || seats.iter().all(Result::is_err))
        {
            return Err(full.clone());
        }
        let Captured { image, cost, facts } = source.capture(true, false).await?;
        let children = fork.children.into_iter().zip(seats).map(|(child, seat)| {
            let identity = Identity { sandbox_id: child.id, ..facts.identity.clone() };
            let (epoch, on_deadline, record) = (child.epoch, child.on_deadline, child.record);
            let facts = Facts { epoch, identity, on_deadline, record, ..facts.clone() };
            let (node, source) = (self.clone(), Source::Fork(image.clone()));
            let lifetime = SignedDuration::from_secs(child.lifetime_s.into());
            async move {
                let (handle, _) =
                    node.begin(facts, seat?, source, Timestamp::now() + lifetime + SIBLINGS_GRACE).await?;
                Ok::<_, Error>((handle, lifetime))
            }
        });
        // More at once would only share the same cores, and make each child wait for nearly all of the others.
        let at_once = 2 * std::thread::available_parallelism().map_or(1, usize::from);
        let started: Vec<_> = stream::iter(children.collect::<Vec<_>>()).buffered(at_once).collect().await;
        let children = started.into_iter().map(|child| async move {
            let (handle, lifetime) = child?;
            handle.set_deadline(Timestamp::now() + lifetime).await
        });
        Ok(Forked { capture: cost, children: join_all(children).await })
    }

    pub(crate) async fn take_snapshot(&self, source: &Handle, request: TakeSnapshot) -> Result<SnapshotTaken, Error> {
        let key = Key::Snapshot(request.snapshot.clone());
        if self.library.get(&key).is_some() {
            return Err(Error::new(ErrorKind::Conflict, format!("snapshot {} exists already", request.snapshot)));
        }
        self.admission.admit_snapshot()?;
        let Captured { image, cost, facts } = source.capture(request.memory, true).await?;
        let stored = self.library.keep(key.clone(), image, Purpose::Taken { env: facts.identity.env, synced: true });
        match stored.reach(request.durability).await {
            Ok(durability) => Ok(SnapshotTaken { capture: cost, durability }),
            Err(error) => {
                self.library.discard(key).await?;
                Err(error.into())
            }
        }
    }
}
