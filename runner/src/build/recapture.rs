//! Capturing a built snapshot again, for a node on which its memory does not run.
//!
//! A template, a function's version or a start from an image is its disks and a command, and its memory is only a cache of
//! a boot. So after a change of the VMM, the CPU or the host's kernel, a node boots those disks again. The result is a
//! cached step, which the other nodes of the same platform find in the repository.

use std::{cmp::Reverse, collections::VecDeque, sync::Arc};

use hotbed_images::snapshot::{Purpose, recapture_id};
use hotbed_protocol::node::{BuildEvent, BuildOrigin};

use super::{Job, Log, finish, origin};
use crate::{
    error::{Doing, Error, describe},
    library::{Key, Stored},
    node::Node,
    platform::needs,
};

/// How many of the snapshots that a node has at its start are captured again before anybody asks for them.
const AHEAD_OF_USE: usize = 32;
/// How many of the last lines of its guest a failure quotes.
const QUOTED_LINES: usize = 10;

/// Returns once VMs can start from `snapshot` on this node, if it is a built one. The work goes on if the caller gives up.
pub(crate) async fn make_runnable(node: &Arc<Node>, snapshot: &Arc<Stored>) -> Result<(), Error> {
    if !is_stale(node, snapshot) {
        return Ok(());
    }
    let (own_node, snapshot) = (node.clone(), snapshot.clone());
    let task =
        node.tasks.spawn(async move { own_node.stopping.run_until_cancelled(recapture(&own_node, &snapshot)).await });
    task.await.doing("capture a snapshot again")?.unwrap_or(Err(Error::Stopping))
}

/// Does that for the snapshots that were used last, one at a time.
pub(crate) async fn recapture_recent(node: &Arc<Node>) {
    let mut stale = node.library.snapshots();
    stale.retain(|snapshot| is_stale(node, snapshot));
    stale.sort_by_cached_key(|snapshot| Reverse(snapshot.last_use()));
    stale.truncate(AHEAD_OF_USE);
    for snapshot in stale {
        if let Err(error) = make_runnable(node, &snapshot).await {
            tracing::warn!(snapshot = %snapshot.id, "{}", describe(&error));
        }
    }
}

fn is_stale(node: &Node, snapshot: &Stored) -> bool {
    matches!(snapshot.purpose, Purpose::Built { .. })
        && snapshot.recaptured.get().is_none()
        && snapshot.memory_platform().is_some_and(|made| !node.launcher.platforms.is_current(&made))
}

async fn recapture(node: &Arc<Node>, snapshot: &Arc<Stored>) -> Result<(), Error> {
    let platform = needs(&node.launcher.platforms.current(&[]));
    let too_long = || Error::Unsupported(format!("the id of snapshot {} is too long", snapshot.id));
    let id = recapture_id(&snapshot.id, &platform).ok_or_else(too_long)?;
    let (_turn, key) = (node.works.turn(&id).await, Key::Step(id));
    let recaptured = match node.library.find(&key).await? {
        Some(found) => found,
        None => {
            tracing::info!(snapshot = %snapshot.id, "capturing it again, for {platform}");
            boot(node, snapshot, key.clone()).await?
        }
    };
    // It may have been deleted meanwhile.
    if node.library.get(&Key::Snapshot(snapshot.id.clone())).is_none() {
        node.library.discard(key).await?;
    }
    let _ = snapshot.recaptured.set(recaptured);
    Ok(())
}

async fn boot(node: &Arc<Node>, snapshot: &Arc<Stored>, key: Key) -> Result<Arc<Stored>, Error> {
    let (log, mut events) = Log::new();
    let job = Job { node: node.clone(), log, order: node.works.recapture_order(&snapshot.id).await? };
    let capture = async move {
        let BuildOrigin::Snapshot { user, workdir, .. } = &job.order.from else {
            return Err(Error::Build("the pool manager names no snapshot to boot".into()));
        };
        let (root, draft) = origin::as_it_was_built(&job, snapshot, user, workdir.clone())?;
        finish::boot_and_capture(&job, snapshot.resources, root, &draft).await
    };
    let last_lines = async {
        let mut lines = VecDeque::new();
        while let Some(event) = events.recv().await {
            if let BuildEvent::Log { message, .. } = event {
                lines.push_back(message);
                lines.drain(..lines.len().saturating_sub(QUOTED_LINES));
            }
        }
        Vec::from(lines).join("\n")
    };
    match tokio::join!(Box::pin(capture), last_lines) {
        (Ok((image, purpose)), _) => Ok(node.library.keep(key, image, purpose)),
        (Err(Error::Build(reason)), lines) => {
            // A function's lines may hold its secrets.
            let lines = if snapshot.purpose.program().is_some() { String::new() } else { format!("\n{lines}") };
            Err(Error::Build(format!("it has to be started again on this platform, which fails: {reason}{lines}")))
        }
        (Err(error), _) => Err(error),
    }
}
