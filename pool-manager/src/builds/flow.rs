//! A template's build: it is opened, started, and ends.

use std::sync::Arc;

use axum::http::StatusCode;
use hotbed_protocol::{
    Error, ErrorKind, SnapshotId,
    api::{BASE_TEMPLATE, BuildStatus, NewTemplate, OpenedBuild, StartBuild},
    node::{Action, BuildOrder, ImageSource, Resources},
};

use super::{
    jobs::Duty,
    journal::Journal,
    origin::{self, Origin},
    run::Errand,
    steps,
    uploads::Pins,
};
use crate::{
    Manager,
    catalog::{self, DEFAULT_TAG, Draft, Size, Template, Traits, Wish},
    error::{ApiError, Result, catalog_failed},
    templates::{Found, check_tags},
};

/// The default user of a template whose image names none.
const TEMPLATE_USER: &str = "user";

/// A start that has been checked.
pub(super) struct Plan {
    pub(super) order: BuildOrder,
    parent: Option<Found>,
    _uploads: Pins,
}

impl Manager {
    pub(crate) async fn open_build(&self, tenant: &str, new: &NewTemplate) -> Result<OpenedBuild> {
        let asked = new.name.as_deref().filter(|name| !name.is_empty()).or(new.alias.as_deref());
        let shelf = self.templates.shelf();
        let (name, tag) = shelf.new_name(tenant, asked.ok_or_else(|| ApiError::invalid("a template needs a name"))?)?;
        let tags = Vec::from_iter(tag.into_iter().chain(new.tags.iter().flatten().cloned()));
        let tags = if tags.is_empty() { vec![DEFAULT_TAG.into()] } else { check_tags(&tags)? };
        let size = Size { vcpus: new.cpu_count, memory_mib: new.memory_mb, disk_mib: new.disk_size_mb };
        let min_free_disk_mib = new.min_free_disk_mb.unwrap_or(0);
        self.check_sizes(new, size)?;

        let traits = Traits { max_vcpus: new.max_cpu_count, max_memory_mib: new.max_memory_mb, ..Traits::default() };
        let draft = Draft { traits, ..self.new_draft(tags, size, min_free_disk_mib) };
        let _claim = self.claim_build(tenant, &draft.wish.snapshot).await?;
        let template_id = self.templates.open_build(tenant, &name, &draft, self.builds.settings.per_tenant).await?;
        let public = shelf.get(&template_id).is_some_and(|template| template.public);
        let (build_id, tags, names) = (draft.id, draft.wish.tags, vec![name]);
        Ok(OpenedBuild { template_id, build_id, public, tags, aliases: names.clone(), names })
    }

    pub(super) fn new_draft(&self, tags: Vec<String>, size: Size, min_free_disk_mib: u32) -> Draft {
        let usual =
            self.templates.shelf().builtin(BASE_TEMPLATE).and_then(|base| Some(base.build(DEFAULT_TAG)?.resources));
        Draft {
            id: uuid::Uuid::new_v4().to_string(),
            status: BuildStatus::Waiting,
            wish: Wish { snapshot: SnapshotId::random(), tags, size, min_free_disk_mib },
            resources: size.or(usual.unwrap_or(Resources { vcpus: 0, memory_mib: 0, disk_mib: 0 })),
            traits: Traits::default(),
            created_at: catalog::now(),
            started_at: None,
            finished_at: None,
        }
    }

    fn check_sizes(&self, new: &NewTemplate, size: Size) -> Result<()> {
        let settings = &self.builds.settings;
        settings.check_size(size)?;
        settings.check_disk("minFreeDiskMb", new.min_free_disk_mb.filter(|&mib| mib > 0))?;
        settings.check_vcpus("maxCpuCount", new.max_cpu_count)?;
        settings.check_memory("maxMemoryMB", new.max_memory_mb)?;
        let pairs = [
            ("cpuCount", size.vcpus, "maxCpuCount", new.max_cpu_count),
            ("memoryMB", size.memory_mib, "maxMemoryMB", new.max_memory_mb),
        ];
        match pairs.into_iter().find(|(_, asked, _, most)| most.is_some() && asked > most) {
            Some((field, _, limit, _)) => Err(ApiError::invalid(format!("{limit} must be at least {field}"))),
            None => Ok(()),
        }
    }

    /// A start that is refused as wrong ends the build, since no client tries again, and others may be waiting for it.
    pub(crate) async fn start_build(
        self: &Arc<Self>,
        tenant: &str,
        name: &str,
        id: &str,
        start: &StartBuild,
    ) -> Result<()> {
        let template = self.templates.shelf().own(tenant, name, "built")?;
        let spent = || {
            let message = format!("build {id} has been started before, or has ended; open another");
            ApiError::new(StatusCode::CONFLICT, message)
        };
        let draft = draft(&template, id)?.ok_or_else(spent)?;
        let plan = self.plan((tenant, &template.id), &draft.wish, start, None).await;
        let duty =
            self.builds.jobs.add(id, tenant, false, start.steps.as_ref().map_or(0, Vec::len)).map_err(|_| spent())?;
        match plan {
            Ok(plan) if self.templates.start_build(&template.id, id).await? => {
                self.tasks.spawn(self.clone().build_template(duty, id.to_owned(), plan));
                Ok(())
            }
            Ok(_) => Err(spent()),
            Err(refusal) => {
                if refusal.status.is_client_error() && draft.started_at.is_none() {
                    self.fail_idle_build(&template.id, id, &refusal.message).await?;
                }
                Err(refusal)
            }
        }
    }

    /// `parent` stands in for the three `from` fields.
    pub(super) async fn plan(
        &self,
        (tenant, template_id): (&str, &str),
        wish: &Wish,
        start: &StartBuild,
        parent: Option<Found>,
    ) -> Result<Plan> {
        let (force, login) = (start.force == Some(true), start.from_image_registry.as_ref());
        let from = [&start.from_image, &start.from_template, &start.from_archive];
        let origin = match (from.map(|from| from.as_deref().filter(|from| !from.is_empty())), parent) {
            ([None, None, None], Some(parent)) => Origin::Template(parent),
            ([Some(image), None, None], None) => {
                self.image_origin(tenant, &origin::reference("fromImage", image)?, login)?
            }
            ([None, Some(name), None], None) => Origin::Template(self.templates.shelf().find(tenant, name)?),
            ([None, None, Some(hash)], None) => {
                Origin::Image(ImageSource::Upload(steps::hash("fromArchive", hash).map_err(ApiError::invalid)?))
            }
            _ => return Err(ApiError::invalid("a build needs exactly one of fromImage, fromTemplate and fromArchive")),
        };
        let user = steps::user("defaultUser", start.default_user.as_deref())?;
        let Wish { snapshot, size, min_free_disk_mib, .. } = wish;
        let order = BuildOrder {
            snapshot: snapshot.clone(),
            tenant: tenant.into(),
            template_id: template_id.into(),
            from: origin.order(user.as_deref().unwrap_or(TEMPLATE_USER), self.builds.settings.install_tools, force),
            vcpus: size.vcpus,
            memory_mib: size.memory_mib,
            disk_mib: size.disk_mib,
            min_free_disk_mib: *min_free_disk_mib,
            drives: Vec::new(),
            steps: steps::read(start.steps.as_deref().unwrap_or_default(), force)?,
            keep_env: start.keep_env == Some(true),
            start: steps::command("startCmd", start.start_cmd.as_deref())?,
            ready: steps::command("readyCmd", start.ready_cmd.as_deref())?,
            unless: None,
            function: None,
        };
        let archive = if let Origin::Image(ImageSource::Upload(hash)) = &origin { Some(hash) } else { None };
        let copied = (1..).zip(&order.steps).filter_map(|(number, step)| match &step.action {
            Action::Copy(files) => Some((format!("step {number}"), files.upload.clone())),
            _ => None,
        });
        let needed = archive.map(|hash| ("fromArchive".to_owned(), hash.clone())).into_iter().chain(copied).collect();
        Ok(Plan { _uploads: self.builds.uploads.pin(tenant, needed).await?, parent: origin.parent().cloned(), order })
    }

    pub(super) async fn build_template(self: Arc<Self>, duty: Duty, id: String, plan: Plan) {
        let (job, order, template_id) = (&*duty.job, &plan.order, plan.order.template_id.as_str());
        let taking = self.taking.lock(&order.snapshot).await;
        let errand = Errand { job, order, parent: plan.parent.as_ref(), template_id, build_id: Some(&id) };
        let build = async {
            let built = self.run(&errand).await?;
            let built = built.ok_or_else(|| Error::new(ErrorKind::Internal, "the runner built nothing"))?;
            job.journal.lock().close();
            let log = job.journal.lock().unstored();
            let finished = self.templates.finish_build(template_id, &id, &built, &log).await.map_err(catalog_failed)?;
            if finished { Ok(()) } else { Err(Error::new(ErrorKind::Conflict, "it was cancelled")) }
        };
        let outcome = build.await;
        drop(taking);
        if let Err(error) = &outcome {
            self.doomed.notify_one();
            let failure = job.journal.lock().fail(&error.message);
            let log = job.journal.lock().unstored();
            if let Err(error) = self.templates.fail_build(template_id, &id, &failure, &log).await {
                tracing::warn!("cannot store that build {id} has failed: {error}");
            }
        }
        if let Err(error) = self.trim(template_id, catalog::now()).await {
            tracing::warn!("cannot delete the old builds of template {template_id}: {error}");
        }
        drop(plan);
        duty.end(outcome);
    }

    /// Answers once the build has ended. One that has failed needs no cancelling.
    pub(crate) async fn cancel_build(&self, template: &Template, id: &str) -> Result<()> {
        const REASON: &str = "it was cancelled";
        if draft(template, id)?.is_some() {
            // Whoever has the job decides how the build ends.
            loop {
                match self.builds.jobs.add(id, &template.tenant, false, 0) {
                    Ok(_duty) => break self.fail_idle_build(&template.id, id, REASON).await?,
                    Err(job) => {
                        job.cancel(REASON);
                        let _ = job.outcome().await;
                    }
                }
            }
        }
        if self.templates.shelf().get(&template.id).is_some_and(|template| template.build(id).is_some()) {
            return Err(ApiError::new(StatusCode::CONFLICT, format!("build {id} is ready, and cannot be cancelled")));
        }
        Ok(())
    }

    /// Fails a build that no runner works on, unless it has ended. The caller has its job.
    pub(super) async fn fail_idle_build(&self, template_id: &str, id: &str, cause: &str) -> sqlx::Result<()> {
        let mut journal =
            Journal::stored(self.catalog.log(id, 0..usize::MAX).await?, self.catalog.outcome(id).await?.0);
        let failure = journal.fail(cause);
        self.templates.fail_build(template_id, id, &failure, &journal.unstored()).await?;
        self.trim(template_id, catalog::now()).await
    }
}

/// Gives nothing for a build that is ready.
pub(super) fn draft<'a>(template: &'a Template, id: &str) -> Result<Option<&'a Draft>> {
    match template.draft(id) {
        None if template.builds.iter().all(|build| build.id != id) => {
            Err(ApiError::not_found(format!("build {id:?} of template {:?} does not exist", template.name())))
        }
        draft => Ok(draft),
    }
}
