//! How a node finds that its repository is its cluster's.
//!
//! The catalog names the cluster. The first node writes that name into the repository, and every node keeps it in its data
//! directory once it has found it there. So a node takes no work while its repository is not mounted, or is another's.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use hotbed_images::{files, repository::Repository};
use hotbed_protocol::{
    ClusterId,
    node::{Invitation, Membership},
};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::Layers;
use crate::error::{Error, apart, describe};

const LOCATION_FILE: &str = "repository-location";
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// A node's way into its cluster.
pub(crate) struct Enrollment {
    check: Arc<Check>,
    invitation: watch::Sender<Option<Invitation>>,
    membership: Mutex<Membership>,
    /// Whether the node may take work. It may while the repository is out of reach, since only commits need that.
    is_ready: watch::Sender<bool>,
}

struct Check {
    repository: Arc<Repository>,
    layers: Arc<Layers>,
    data_dir: PathBuf,
    location: String,
    /// Whether the settings named another repository when the node last joined.
    has_moved: bool,
}

enum Finding {
    Joined(ClusterId),
    /// The node is new, and no pool manager has answered. This is the repository's cluster, if it has one.
    Uninvited(Option<ClusterId>),
    Mismatch {
        found: Option<ClusterId>,
        problem: String,
    },
}

impl Enrollment {
    /// Fails if the settings name another repository than the last time, and the node relies on what only that one has.
    pub(super) fn open(
        repository: Arc<Repository>,
        layers: Arc<Layers>,
        data_dir: &Path,
        location: String,
    ) -> Result<Self, Error> {
        let last = fs::read_to_string(data_dir.join(LOCATION_FILE)).ok().filter(|last| *last != location);
        let (cluster, has_moved) = (repository.joined()?, last.is_some());
        let check = Check { repository, layers, data_dir: data_dir.to_owned(), location, has_moved };
        if let Some(last) = last
            && !check.has_what_the_node_needs()?
        {
            return Err(Error::Setting(format!(
                "this node's snapshots are in {last}, and the settings now name {}, which lacks them; copy all of the \
                 one to the other, or go back",
                check.location
            )));
        }
        Ok(Self {
            check: Arc::new(check),
            invitation: watch::Sender::new(None),
            is_ready: watch::Sender::new(cluster.is_some() && !has_moved),
            membership: Mutex::new(Membership { cluster, is_joining: true, problem: None }),
        })
    }

    pub(crate) fn membership(&self) -> Membership {
        self.membership.lock().clone()
    }

    pub(crate) fn readiness(&self) -> watch::Receiver<bool> {
        self.is_ready.subscribe()
    }

    pub(crate) fn invite(&self, invitation: &Invitation) {
        self.invitation.send_if_modified(|known| known.replace(invitation.clone()).as_ref() != Some(invitation));
    }

    /// Returns once the repository has been found to be the cluster's.
    pub(super) async fn join(&self) {
        let (mut invitations, mut logged) = (self.invitation.subscribe(), None);
        loop {
            let (check, invitation) = (self.check.clone(), invitations.borrow_and_update().clone());
            let trouble = match apart(move || check.run(invitation.as_ref())).await {
                Ok(Finding::Joined(cluster)) => {
                    *self.membership.lock() = Membership { cluster: Some(cluster), is_joining: false, problem: None };
                    self.is_ready.send_replace(true);
                    return;
                }
                Ok(Finding::Uninvited(found)) => {
                    self.membership.lock().cluster = found;
                    None
                }
                Ok(Finding::Mismatch { found, problem }) => {
                    let mut membership = self.membership.lock();
                    membership.cluster = membership.cluster.take().or(found);
                    membership.problem = Some(problem.clone());
                    self.is_ready.send_replace(false);
                    Some(format!("this node takes no work yet: {problem}"))
                }
                Err(error) => {
                    self.is_ready.send_replace(self.membership.lock().problem.is_none());
                    Some(format!("cannot check the repository, and will keep trying: {}", describe(&error)))
                }
            };
            if let Some(trouble) = trouble.filter(|trouble| logged.as_ref() != Some(trouble)) {
                tracing::warn!("{}", logged.insert(trouble));
            }
            let _ = tokio::time::timeout(RETRY_DELAY, invitations.changed()).await;
        }
    }
}

impl Check {
    fn run(&self, invitation: Option<&Invitation>) -> Result<Finding, Error> {
        let (joined, found) = (self.repository.joined()?, self.repository.identity()?);
        // An empty folder where the node has had its repository before is a filesystem that is not mounted.
        let is_new_here = joined.is_none() || self.has_moved;
        let cluster = match (joined, invitation) {
            (Some(cluster), _) if !is_new_here => cluster,
            (joined, None) => return Ok(Finding::Uninvited(joined.or(found))),
            (joined, Some(invitation)) => joined.unwrap_or_else(|| invitation.cluster.clone()),
        };
        let may_initialize = is_new_here && invitation.is_some_and(|invitation| invitation.may_initialize);
        if found.is_none() && may_initialize && self.has_what_the_node_needs()? {
            self.repository.initialize(&cluster)?;
        } else if found.as_ref() != Some(&cluster) {
            return Ok(Finding::Mismatch {
                problem: self.repository.explain_mismatch(&cluster, found.as_ref()),
                found,
            });
        }
        self.repository.join(&cluster)?;
        if is_new_here {
            files::write_durably(&self.data_dir, LOCATION_FILE, self.location.as_bytes())?;
        }
        Ok(Finding::Joined(cluster))
    }

    /// Whether the repository has every layer of which the node has only a cache.
    fn has_what_the_node_needs(&self) -> Result<bool, Error> {
        let Layers { dir, holds, .. } = &*self.layers;
        let needed: Vec<_> = dir.uploaded()?.into_iter().filter(|id| !dir.stays_whole(id)).collect();
        Ok(needed.is_empty() || holds.are_stored(&needed)?)
    }
}
