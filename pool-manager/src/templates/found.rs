//! A build, as a client has named it.

use std::{collections::HashMap, sync::Arc};

use hotbed_protocol::{api, node::Durability};

use crate::{
    Settings,
    catalog::{Build, DEFAULT_TAG, OPERATOR, Tag, Template},
    placement::{Needs, Wanted},
    pools::Bounds,
};

/// What `[tenant/]name[:tag]` refers to.
#[derive(Clone)]
pub(crate) struct Found {
    pub(crate) template: Arc<Template>,
    pub(crate) build: Arc<Build>,
    /// The tag that picked the build, if its id did not.
    pub(crate) tag: Option<Tag>,
}

impl Found {
    pub(crate) fn of(template: &Arc<Template>, tag_or_id: &str) -> Option<Self> {
        let tag = template.tags.iter().find(|tag| tag.tag == tag_or_id).cloned();
        Some(Self { template: template.clone(), build: template.build(tag_or_id)?.clone(), tag })
    }

    /// Whether a tag other than the default, or a build's id, picked the build.
    pub(crate) fn pinned(&self) -> bool {
        self.tag.as_ref().is_none_or(|tag| tag.tag != DEFAULT_TAG)
    }

    /// Each runner makes a built-in template by itself, and the bare name means whichever build the runner has.
    pub(crate) fn wanted(&self) -> Wanted<'_> {
        let Build { snapshot: id, node: maker, durability, .. } = &*self.build;
        match (self.template.is_builtin(), self.pinned()) {
            (true, false) => Wanted::Builtin(self.template.name()),
            (true, true) => Wanted::Held(id),
            (false, _) => Wanted::Stored { id, maker, committed: *durability == Durability::Committed },
        }
    }

    /// What a node must be like to start it. Only the memory of a sandbox cannot be captured again on another platform.
    pub(crate) fn needs(&self) -> Needs<'_> {
        let platform =
            self.build.platform.as_deref().filter(|_| self.build.source.is_some() && !self.build.traits.disk_only);
        Needs { platform, labels: &self.template.node_labels }
    }

    /// The least and the most warm VMs of its tag, if a size was set: through the API, or else in the settings for its
    /// `tenant/name`, where a bare name is the operator's. A built-in template always has one.
    pub(crate) fn pool_bounds(&self, settings: &Settings) -> Option<Bounds> {
        let (Template { tenant, names, .. }, tag) = (&*self.template, self.tag.as_ref()?);
        let by_name = names.iter().find_map(|name| {
            let bare = settings.pool_sizes.get(name).filter(|_| tenant == OPERATOR);
            bare.or_else(|| settings.pool_sizes.get(&format!("{tenant}/{name}"))).copied()
        });
        let from_settings = by_name.or(self.template.is_builtin().then_some(settings.pool_size));
        let from_settings = from_settings.filter(|_| !self.pinned()).map(|size| (size, size > 0));
        let (least, grows) = tag.pool_size.map(|size| (size, tag.pool_grows)).or(from_settings)?;
        Some(Bounds { least, most: if grows { settings.max_pool_size } else { 0 } })
    }

    /// The widest that were set for any tag of the build.
    pub(crate) fn widest_pool_bounds(&self, settings: &Settings) -> Option<Bounds> {
        let tags = self.template.tags_of(&self.build);
        let all = tags.filter_map(|tag| Self { tag: Some(tag.clone()), ..self.clone() }.pool_bounds(settings));
        all.reduce(|a, b| Bounds { least: a.least.max(b.least), most: a.most.max(b.most) })
    }

    /// Those of a template's tags that are snapshots of sandboxes.
    pub(crate) fn snapshots(template: &Arc<Template>) -> impl Iterator<Item = api::Snapshot> {
        let builds: HashMap<_, _> = template.builds.iter().map(|build| (&build.id, build)).collect();
        template.tags.iter().filter_map(move |tag| {
            let build = Arc::clone(builds.get(&tag.build_id)?);
            Self { template: template.clone(), build, tag: Some(tag.clone()) }.as_snapshot()
        })
    }

    /// As clients see it, if it is a tagged snapshot of a sandbox.
    pub(crate) fn as_snapshot(&self) -> Option<api::Snapshot> {
        let (Self { template, build, .. }, tag) = (self, &self.tag.as_ref()?.tag);
        let names: Vec<_> = template.names.iter().map(|name| format!("{}/{name}:{tag}", template.tenant)).collect();
        Some(api::Snapshot {
            snapshot_id: names.first().cloned().unwrap_or_else(|| format!("{}:{tag}", template.id)),
            names,
            build_id: build.id.clone(),
            sandbox_id: build.source.clone()?,
            created_at: build.created_at,
            durability: build.durability,
        })
    }
}
