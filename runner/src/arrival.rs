//! Taking over a pause that another node has committed, and clearing up after a node that cannot.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use hotbed_images::snapshot::{Manifest, Purpose};
use hotbed_protocol::{
    Error, ErrorKind, SandboxId,
    node::{Arrive, Durability, Remains, Status},
};

use crate::{
    error::apart,
    library::Key,
    node::Node,
    sandbox::{self, Beginning, Doing, Note},
};

const ERASURES_AT_ONCE: usize = 8;

impl Node {
    /// Only records are fetched. The sandbox is paused here afterwards, whatever becomes of its last node.
    pub(crate) async fn arrive(self: Arc<Self>, id: SandboxId, arrive: Arrive) -> Result<Status, Error> {
        if let Ok(earlier) = self.sandbox(&id, None) {
            if earlier.epoch == arrive.from_epoch || earlier.epoch >= arrive.epoch {
                return Err(Error::new(ErrorKind::Conflict, format!("sandbox {id} is on this node already")));
            }
            // It left while this node was out of reach, and no report has been answered since.
            earlier.kill().await;
        }
        let (node, sandbox, to) = (self.clone(), id.clone(), Key::pause(&id, arrive.epoch));
        let key = to.clone();
        let inherited = apart(move || {
            let inherit =
                |epoch| node.library.inherit(&Key::pause(&sandbox, epoch), key.clone(), |it| node.make_own(it, arrive));
            match inherit(arrive.from_epoch)? {
                // It may have moved since the backup that the catalog was restored from.
                None => node.library.newest_pause(&sandbox)?.map_or(Ok(None), inherit),
                found => Ok(found),
            }
        });
        let missing =
            || Error::new(ErrorKind::NotFound, format!("this node's repository has no pause of sandbox {id}"));
        let (stored, note) = inherited.await?.ok_or_else(missing)?;
        let settled = async {
            stored.reach(Durability::Committed).await?;
            sandbox::spawn(&self, Beginning::Stored { note, stored })
        };
        match settled.await {
            Ok(handle) => Ok(handle.status()),
            Err(error) => {
                self.library.discard(to).await?;
                Err(error)
            }
        }
    }

    fn make_own(&self, manifest: &mut Manifest, arrive: Arrive) -> Result<Note, crate::Error> {
        let note = match &manifest.purpose {
            Purpose::Pause(note) => serde_json::from_value::<Note>(note.clone()).ok(),
            _ => None,
        };
        let is_meant = |note: &Note| matches!(note.doing, Doing::Paused(pause) if pause.at >= arrive.paused_at);
        let other = || crate::Error::Unsupported("the repository has another pause of it than its last".into());
        let mut note = note.filter(is_meant).ok_or_else(other)?;
        if !manifest.memory.is_empty() {
            self.launcher.platforms.vmm_for(&manifest.platform)?;
        }
        (note.facts.epoch, note.revision) = (arrive.epoch, self.next_revision());
        manifest.purpose = Purpose::Pause(serde_json::json!(note));
        Ok(note)
    }

    pub(crate) async fn clear_remains(&self, Remains { pauses, holds_of }: Remains) -> Result<(), Error> {
        let erase = |pause: hotbed_protocol::node::Placed| self.library.erase_now(Key::pause(&pause.id, pause.epoch));
        stream::iter(pauses).map(erase).buffer_unordered(ERASURES_AT_ONCE).try_collect::<()>().await?;
        if let Some(node) = holds_of.filter(|node| *node != self.id) {
            self.library.drop_holds_of(node).await?;
        }
        Ok(())
    }
}
