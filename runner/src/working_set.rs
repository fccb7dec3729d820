//! What a snapshot reads as it starts: noting that, and fetching it ahead. A failure here costs only speed.

use std::{sync::Arc, time::Duration};

use hotbed_images::{layer::Chunks, snapshot::Purpose, store::Watch};
use hotbed_protocol::{LayerId, node::Durability};

use crate::{
    admission::Arrival,
    error::{Error, apart, blocking, describe},
    library::Stored,
    node::Node,
    pool::stand_in,
    store::Store,
    vm::{Urgency, step},
};

/// The most chunks of a working set: 96 MiB.
const MOST: usize = 768;
/// The most that one sandbox adds, so that one which reads all of a large file at once does not fill it.
const MOST_LEARNED: usize = 256;
/// For how long the first sandbox of a snapshot on a node is watched.
const LESSON: Duration = Duration::from_secs(10);
const REHEARSAL_LIMIT: Duration = Duration::from_secs(60);

/// Notes what is read of a new build from now on.
pub(crate) struct Recording(Arc<Stored>, Result<Watch, Error>);

impl Recording {
    pub(crate) async fn begin(node: &Node, snapshot: &Arc<Stored>) -> Self {
        Self(snapshot.clone(), watch(node, snapshot).await)
    }

    /// Makes that its working set.
    pub(crate) async fn keep(self) {
        let Self(snapshot, watch) = self;
        let keep = async {
            let watch = watch?;
            keep(snapshot.clone(), blocking(move || watch.finish()).await?, MOST).await
        };
        if let Err(error) = keep.await {
            tracing::warn!(snapshot = %snapshot.id, "it has no working set yet: {}", describe(&error));
        }
    }
}

/// Restores a new build once, takes it through a claim and a command, and keeps what that read.
pub(crate) async fn record_command(node: &Arc<Node>, snapshot: &Arc<Stored>) {
    let Recording(snapshot, watch) = Recording::begin(node, snapshot).await;
    let rehearse = async {
        let _seat = node.admit(snapshot.resources, Arrival::New)?;
        let mut vm = node.launcher.launch(&snapshot.image().await?, Urgency::Now).await?;
        let rehearsal = async {
            vm.machine.resume().await?;
            vm.envd.adopt(&stand_in(), false).await?;
            // The build has said so if no login shell works.
            let _ = vm.envd.run(&["-l", "-c", "echo rehearsal"], || ()).await;
            Ok(())
        };
        step(&vm.process, REHEARSAL_LIMIT, "the rehearsal", rehearsal).await
    };
    let watch = rehearse.await.and(watch);
    Recording(snapshot, watch).keep().await;
}

/// Called as a snapshot is about to be restored. It returns at once, has the working set fetched, and the first time
/// adds what the sandbox goes on to read.
pub(crate) fn anticipate(node: &Arc<Node>, snapshot: &Arc<Stored>) {
    if matches!(snapshot.purpose, Purpose::Builtin { .. }) {
        return;
    }
    let recaptured = snapshot.recaptured.get();
    fetch_ahead(&node.launcher.store, recaptured.unwrap_or(snapshot));
    if recaptured.is_some() || !snapshot.is_first_start() {
        return;
    }
    let (node, snapshot) = (node.clone(), snapshot.clone());
    let learn = async move {
        let watch = watch(&node, &snapshot).await?;
        // The lesson keeps neither the node from stopping nor the snapshot from leaving.
        let weak = Arc::downgrade(&snapshot);
        drop((node, snapshot));
        tokio::time::sleep(LESSON).await;
        let read = blocking(move || watch.finish()).await?;
        let Some(snapshot) = weak.upgrade() else { return Ok(()) };
        keep(snapshot, read, MOST_LEARNED).await
    };
    tokio::spawn(async {
        let _ = learn.await.inspect_err(|error: &Error| tracing::debug!("no working set: {}", describe(error)));
    });
}

/// Has the store fetch what it lacks of a snapshot's working set. It returns at once.
pub(crate) fn fetch_ahead(store: &Arc<Store>, snapshot: &Arc<Stored>) {
    let (store, snapshot) = (store.clone(), snapshot.clone());
    tokio::task::spawn_blocking(move || match snapshot.working_set() {
        chunks if !chunks.is_empty() => store.client.prefetch(chunks),
        _ => Ok(()),
    });
}

async fn watch(node: &Node, snapshot: &Stored) -> Result<Watch, Error> {
    let (store, layers) = (node.launcher.store.clone(), snapshot.layer_ids());
    blocking(move || store.client.watch(&layers)).await
}

async fn keep(snapshot: Arc<Stored>, read: Vec<(LayerId, usize)>, most: usize) -> Result<(), Error> {
    snapshot.reach(Durability::Local).await?;
    apart(move || {
        let (mut chunks, layers) = (snapshot.working_set(), snapshot.layer_ids());
        chunks.retain(|layer, _| layers.contains(layer));
        if add(&mut chunks, read, most) { snapshot.set_working_set(&chunks) } else { Ok(()) }
    })
    .await
}

/// Adds the first of `read` that are new, up to `most` of them. Says whether there were any.
fn add(chunks: &mut Chunks, read: Vec<(LayerId, usize)>, most: usize) -> bool {
    let room = MOST.saturating_sub(chunks.values().map(|it| it.len()).sum()).min(most);
    let added = read.into_iter().filter(|(layer, chunk)| chunks.entry(layer.clone()).or_default().insert(*chunk));
    added.take(room).count() > 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_working_set_takes_the_earliest_reads_and_stops_growing() {
        let (layer, mut chunks) = (LayerId::random(), Chunks::new());
        let read = || (0..10 * MOST).map(|chunk| (layer.clone(), chunk)).collect();
        let grew = [(); 4].map(|()| add(&mut chunks, read(), MOST_LEARNED));
        assert_eq!(grew, [true, true, true, false]);
        assert_eq!(chunks[&layer], (0..MOST).collect());
    }
}
