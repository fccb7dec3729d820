//! A template as one tenant sees it. Only its owner sees the builds that are not ready.

use hotbed_protocol::{
    api::{self, BuildStatus, TemplateSummary},
    guest::ENVD_VERSION,
    node::Resources,
};

use crate::catalog::{self, Build, DEFAULT_TAG, Draft, Template, Traits};

#[derive(Clone, Copy)]
pub(super) struct Shown<'a> {
    pub(super) template: &'a Template,
    pub(super) tenant: &'a str,
}

impl<'a> Shown<'a> {
    pub(super) fn summary(self) -> TemplateSummary {
        let (template, drafts) = (self.template, self.drafts());
        let spawns = template.spawns.get(self.tenant);
        let ready = template.builds.first().map(|build| (build.created_at, BuildStatus::Ready));
        let newest = drafts.first().map(|draft| (draft.created_at, draft.status)).into_iter().chain(ready);
        TemplateSummary {
            template_id: template.id.clone(),
            names: self.names(),
            public: template.public,
            created_at: template.created_at,
            updated_at: template.updated_at,
            created_by: None,
            last_spawned_at: spawns.map(|&(_, last)| last),
            spawn_count: spawns.map_or(0, |&(count, _)| count),
            build_count: (template.builds.len() + drafts.len()).try_into().unwrap_or(u32::MAX),
            build_status: newest.max_by_key(|&(at, _)| at).map_or(BuildStatus::Building, |(_, status)| status),
        }
    }

    /// With its default build, or else its newest ready one, or else its newest. Gives nothing if it has no build.
    pub(super) fn entry(self) -> Option<api::Template> {
        let ready = self.template.build(DEFAULT_TAG).or(self.template.builds.first());
        let build = ready.map(|build| self.build(build)).or_else(|| self.drafts().first().map(draft))?;
        Some(api::Template {
            summary: self.summary(),
            aliases: self.names(),
            build_id: build.build_id,
            cpu_count: build.cpu_count,
            memory_mb: build.memory_mb,
            disk_size_mb: build.disk_size_mb,
            envd_version: build.envd_version,
        })
    }

    pub(super) fn tags(self) -> Vec<api::Tag> {
        let tags = if self.is_own() { self.template.listed_tags(catalog::now()) } else { self.template.tags.clone() };
        tags.into_iter().map(|it| api::Tag { tag: it.tag, build_id: it.build_id, created_at: it.created_at }).collect()
    }

    pub(super) fn builds(self) -> Vec<api::Build> {
        self.template.builds.iter().map(|build| self.build(build)).chain(self.drafts().iter().map(draft)).collect()
    }

    pub(super) fn build(self, build: &Build) -> api::Build {
        api::Build {
            tags: self.template.tags_of(build).map(|tag| tag.tag.clone()).collect(),
            created_at: build.created_at,
            updated_at: build.finished_at,
            finished_at: Some(build.finished_at),
            ..sized(&build.id, BuildStatus::Ready, build.resources, &build.traits)
        }
    }

    /// As this tenant has to write them.
    fn names(self) -> Vec<String> {
        let Template { names, tenant: owner, .. } = self.template;
        let is_bare = self.is_own() || self.template.is_builtin();
        names.iter().map(|name| if is_bare { name.clone() } else { format!("{owner}/{name}") }).collect()
    }

    fn is_own(self) -> bool {
        self.template.tenant == self.tenant
    }

    fn drafts(self) -> &'a [Draft] {
        if self.is_own() { &self.template.drafts } else { &[] }
    }
}

fn draft(draft: &Draft) -> api::Build {
    api::Build {
        tags: if draft.is_unfinished() { draft.wish.tags.clone() } else { Vec::new() },
        created_at: draft.created_at,
        updated_at: draft.finished_at.or(draft.started_at).unwrap_or(draft.created_at),
        finished_at: draft.finished_at,
        ..sized(&draft.id, draft.status, draft.resources, &draft.traits)
    }
}

/// With no tags and no times.
fn sized(id: &str, status: BuildStatus, resources: Resources, traits: &Traits) -> api::Build {
    api::Build {
        build_id: id.into(),
        status,
        tags: Vec::new(),
        created_at: Default::default(),
        updated_at: Default::default(),
        finished_at: None,
        max_cpu_count: traits.max_vcpus,
        max_memory_mb: traits.max_memory_mib,
        cpu_count: resources.vcpus,
        memory_mb: resources.memory_mib,
        disk_size_mb: resources.disk_mib,
        envd_version: ENVD_VERSION.into(),
    }
}
