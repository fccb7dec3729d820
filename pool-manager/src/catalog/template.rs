//! A template as the catalog knows it.

use std::{collections::HashMap, sync::Arc};

use hotbed_protocol::{
    NodeId, SandboxId, SnapshotId,
    api::BuildStatus,
    node::{Durability, Labels, Resources},
};
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::Position;

/// The tag that a bare name means.
pub(crate) const DEFAULT_TAG: &str = "default";
/// How long a build's tags are listed before it is started. Harbor waits for whichever build has a tag, and its client
/// may have died.
const LISTED_UNSTARTED: SignedDuration = SignedDuration::from_mins(10);

#[derive(Debug, Clone)]
pub(crate) struct Template {
    pub(crate) id: String,
    pub(crate) tenant: String,
    pub(crate) names: Vec<String>,
    pub(crate) public: bool,
    pub(crate) kind: Kind,
    /// The id of the build that a derived template was made of.
    pub(crate) parent: Option<String>,
    /// What a node must have for its sandboxes.
    pub(crate) node_labels: Labels,
    /// How many sandboxes were created from it, and when the last one was, by tenant.
    pub(crate) spawns: HashMap<String, (u64, Timestamp)>,
    pub(crate) created_at: Timestamp,
    /// When a tag last moved, or a build was opened. For a derived template, when its images were last looked up.
    pub(crate) updated_at: Timestamp,
    /// The ready ones, newest first.
    pub(crate) builds: Vec<Arc<Build>>,
    /// The others, newest first.
    pub(crate) drafts: Vec<Draft>,
    /// Each points at a ready build.
    pub(crate) tags: Vec<Tag>,
}

/// Where a template's builds come from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Each runner makes it by itself.
    Builtin,
    /// All are snapshots of sandboxes.
    Snapshot,
    /// Clients build it. Snapshots of sandboxes may have been added under its name.
    Built,
    /// A create made it of an image or of a size. No client can name it.
    Derived,
    /// Its builds are the versions of a function. No client can name it either.
    Function,
}

/// A build that is ready.
#[derive(Debug, Clone)]
pub(crate) struct Build {
    pub(crate) id: String,
    pub(crate) snapshot: SnapshotId,
    /// The node that made the snapshot, and the sandbox that it was taken of.
    pub(crate) node: NodeId,
    pub(crate) source: Option<SandboxId>,
    /// What its memory needs, if that is known.
    pub(crate) platform: Option<String>,
    pub(crate) durability: Durability,
    pub(crate) stored_bytes: u64,
    pub(crate) resources: Resources,
    pub(crate) default_user: String,
    pub(crate) default_workdir: Option<String>,
    pub(crate) traits: Traits,
    pub(crate) created_at: Timestamp,
    pub(crate) finished_at: Timestamp,
}

/// What a create may do with a build. It is stored as JSON.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Traits {
    pub(crate) max_vcpus: Option<u32>,
    pub(crate) max_memory_mib: Option<u32>,
    /// Whether it is a snapshot of a sandbox that kept no memory.
    pub(crate) disk_only: bool,
    /// Stands for the images that went into it.
    pub(crate) fingerprint: Option<String>,
}

/// A build that waits, runs or has failed.
#[derive(Debug, Clone)]
pub(crate) struct Draft {
    pub(crate) id: String,
    pub(crate) status: BuildStatus,
    pub(crate) wish: Wish,
    /// The size that it is likely to get.
    pub(crate) resources: Resources,
    pub(crate) traits: Traits,
    pub(crate) created_at: Timestamp,
    pub(crate) started_at: Option<Timestamp>,
    pub(crate) finished_at: Option<Timestamp>,
}

/// What a client asks for when it opens a build. It is stored as JSON, so a new field needs a default.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Wish {
    /// The id that its snapshot will have.
    pub(crate) snapshot: SnapshotId,
    pub(crate) tags: Vec<String>,
    pub(crate) size: Size,
    pub(crate) min_free_disk_mib: u32,
}

/// The size that a client asks for. What it leaves out is inherited.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Size {
    pub(crate) vcpus: Option<u32>,
    pub(crate) memory_mib: Option<u32>,
    pub(crate) disk_mib: Option<u32>,
}

#[derive(Debug, Clone)]
pub(crate) struct Tag {
    pub(crate) tag: String,
    pub(crate) build_id: String,
    pub(crate) pool_size: Option<u32>,
    /// Whether that is only a minimum.
    pub(crate) pool_grows: bool,
    pub(crate) created_at: Timestamp,
}

impl Template {
    pub(crate) fn is_builtin(&self) -> bool {
        self.kind == Kind::Builtin
    }

    pub(crate) fn position(&self) -> Position {
        Position(self.created_at, self.id.clone())
    }

    /// The build that has this tag or id.
    pub(crate) fn build(&self, tag_or_id: &str) -> Option<&Arc<Build>> {
        let id = self.tags.iter().find(|tag| tag.tag == tag_or_id).map_or(tag_or_id, |tag| &tag.build_id);
        self.builds.iter().find(|build| build.id == id)
    }

    pub(crate) fn build_of(&self, snapshot: &SnapshotId) -> Option<&Arc<Build>> {
        self.builds.iter().find(|build| &build.snapshot == snapshot)
    }

    pub(crate) fn draft(&self, id: &str) -> Option<&Draft> {
        self.drafts.iter().find(|draft| draft.id == id)
    }

    /// The builds that wait or run.
    pub(crate) fn unfinished(&self) -> impl Iterator<Item = &Draft> {
        self.drafts.iter().filter(|draft| draft.is_unfinished())
    }

    pub(crate) fn build_ids(&self) -> Vec<String> {
        let drafts = self.drafts.iter().map(|draft| &draft.id);
        self.builds.iter().map(|build| &build.id).chain(drafts).cloned().collect()
    }

    pub(crate) fn tags_of<'a>(&'a self, build: &'a Build) -> impl Iterator<Item = &'a Tag> {
        self.tags.iter().filter(|tag| tag.build_id == build.id)
    }

    /// The tags in service, and then those that only an unfinished build has.
    pub(crate) fn listed_tags(&self, now: Timestamp) -> Vec<Tag> {
        let mut tags = self.tags.clone();
        let (started, opened): (Vec<_>, Vec<_>) = self.unfinished().partition(|draft| draft.started_at.is_some());
        let opened = opened.into_iter().filter(|draft| now < draft.created_at + LISTED_UNSTARTED);
        for draft in started.into_iter().chain(opened) {
            for tag in &draft.wish.tags {
                if tags.iter().all(|listed| &listed.tag != tag) {
                    let (build_id, created_at) = (draft.id.clone(), draft.created_at);
                    tags.push(Tag { tag: tag.clone(), build_id, pool_size: None, pool_grows: false, created_at });
                }
            }
        }
        tags
    }

    pub(crate) fn is_seen_by(&self, tenant: &str) -> bool {
        !matches!(self.kind, Kind::Derived | Kind::Function) && (self.public || self.tenant == tenant)
    }

    /// When it was last changed, or a sandbox created from it.
    pub(crate) fn used_at(&self) -> Timestamp {
        self.spawns.values().map(|&(_, last)| last).fold(self.updated_at, Ord::max)
    }

    /// What to call it in a message.
    pub(crate) fn name(&self) -> &str {
        self.names.first().unwrap_or(&self.id)
    }
}

impl Draft {
    pub(crate) fn is_unfinished(&self) -> bool {
        self.status != BuildStatus::Error
    }
}

impl Size {
    pub(crate) fn or(self, usual: Resources) -> Resources {
        Resources {
            vcpus: self.vcpus.unwrap_or(usual.vcpus),
            memory_mib: self.memory_mib.unwrap_or(usual.memory_mib),
            disk_mib: self.disk_mib.unwrap_or(usual.disk_mib),
        }
    }
}
