//! What a runner does about the sandboxes that the last one left.

use std::{collections::HashMap, path::PathBuf, sync::Arc};

use futures_util::{StreamExt, future::try_join_all, stream};
use hotbed_images::{files, snapshot::Purpose};
use hotbed_protocol::{
    ErrorKind, SandboxId,
    node::{Durability, PauseCause, State, Wait},
};
use jiff::SignedDuration;

use crate::{
    admission::Arrival,
    error::{Error, blocking, describe},
    library::{Key, Stored},
    node::Node,
    sandbox::{self, Beginning, Doing, Handle, Note},
    vm,
};

/// Where a note was found.
enum Place {
    Vm(PathBuf),
    Pause(Key, Arc<Stored>),
}

/// A sandbox that was paused only because its node stopped, and the time that it had left.
pub(crate) type Interrupted = (Handle, SignedDuration);

/// Gives every sandbox that still runs or is paused its task, and frees the other VMs.
pub(crate) async fn recover(node: &Arc<Node>) -> Result<Vec<Interrupted>, Error> {
    let mut found: Vec<(Note, Place)> = Vec::new();
    let mut unwanted = Vec::new();
    for dir in files::entries(&node.launcher.dir)? {
        match vm::read_note(&dir)? {
            Some(note) => found.push((note, Place::Vm(dir))),
            None => unwanted.push(dir),
        }
    }
    for (key, stored) in node.library.entries() {
        if let (Key::Pause(id), Purpose::Pause(note)) = (&key, &stored.purpose) {
            let unreadable =
                |error| Error::Unsupported(format!("the pause of sandbox {id} is not understood: {error}"));
            found.push((serde_json::from_value(note.clone()).map_err(unreadable)?, Place::Pause(key.clone(), stored)));
        }
    }

    // Of two notes with one revision, the pause on disk is the further step.
    found.sort_by_key(|(note, place)| (note.revision, matches!(place, Place::Pause(..))));
    let mut latest: HashMap<SandboxId, (Note, Place)> = HashMap::new();
    for (note, place) in found {
        let id = note.facts.identity.sandbox_id.clone();
        match latest.insert(id, (note, place)) {
            Some((_, Place::Vm(dir))) => unwanted.push(dir),
            Some((_, Place::Pause(key, _))) => node.library.discard(key).await?,
            None => {}
        }
    }
    blocking(move || unwanted.iter().try_for_each(|dir| vm::free(dir))).await?;

    let (mut vms, mut beginnings) = (Vec::new(), Vec::new());
    for (note, place) in latest.into_values() {
        match place {
            Place::Vm(dir) => vms.push((dir, note)),
            Place::Pause(_, stored) => beginnings.push((note.doing, Beginning::Stored { note, stored })),
        }
    }
    for (vm, note) in node.launcher.adopt(vms).await? {
        let seat = node.admission.admit(vm.resources(), Arrival::Adopted)?;
        tracing::info!(sandbox = %note.facts.identity.sandbox_id, "adopted");
        beginnings.push((note.doing, Beginning::Adopted { note, seat, vm: Box::new(vm) }));
    }
    node.launcher.store.take_over();
    let launcher = node.launcher.clone();
    let _ = tokio::task::spawn_blocking(move || vm::sweep(&launcher.confinement, &launcher.dir)).await;

    let mut interrupted = Vec::new();
    for (doing, beginning) in beginnings {
        match (sandbox::spawn(node, beginning), doing) {
            (Ok(handle), Doing::Paused(pause)) if pause.cause == PauseCause::NodeStop => {
                interrupted.push((handle, pause.left))
            }
            (Ok(_), _) => {}
            (Err(error), _) => tracing::error!("cannot take a sandbox over: {error}"),
        }
    }
    Ok(interrupted)
}

/// Replaces a store that cannot be taken over, which is that of release 0.1.0. Its VMs are paused for that. After a failure
/// the old store and the rest of its VMs go on.
pub(crate) async fn replace_store(node: &Node) -> Result<Vec<Interrupted>, Error> {
    let save = async |handle: Handle| {
        let was_running = match handle.suspend().await {
            Err(error) if error.kind == ErrorKind::Paused => false,
            suspended => suspended.map(|_| true)?,
        };
        let status = handle.wait(Wait { epoch: handle.epoch, durability: Durability::Local, hurry: true }).await?;
        match status.state {
            State::Paused(pause) if pause.durability >= Durability::Local => {
                Ok(was_running.then_some((handle, pause.left)))
            }
            State::Paused(pause) => {
                Err(hotbed_protocol::Error::new(ErrorKind::Internal, pause.failure.unwrap_or_default()))
            }
            State::Running { .. } => Err(hotbed_protocol::Error::new(ErrorKind::Internal, "it runs again")),
        }
    };
    let saved = node.all_sandboxes().into_iter().map(async |handle| match save(handle).await {
        Err(error) if error.kind == ErrorKind::NotFound => Ok(None),
        saved => {
            saved.map_err(|error| Error::Unsaved(format!("a sandbox has to be paused to upgrade its store: {error}")))
        }
    });
    let interrupted = try_join_all(saved).await?;
    node.launcher.store.replace().await?;
    // The next one keeps the new store's mount.
    node.launcher.egress.end_all().await;
    Ok(interrupted.into_iter().flatten().collect())
}

/// One that cannot be resumed stays paused.
pub(crate) async fn resume(interrupted: Vec<Interrupted>) {
    let at_once = std::thread::available_parallelism().map_or(1, usize::from);
    let resume = async |(handle, left): Interrupted| {
        if let Err(error) = handle.resume_for(left).await {
            tracing::warn!("cannot resume a sandbox that ran before the stop: {}", describe(&error));
        }
    };
    stream::iter(interrupted).for_each_concurrent(at_once, resume).await;
}
