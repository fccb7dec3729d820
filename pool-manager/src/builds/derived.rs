//! The snapshots that creates have built for them: of an image, or of a template in another size.
//!
//! Each is a hidden template of its tenant, whose id is a hash of what was asked for.

use std::{sync::Arc, time::Duration};

use axum::http::StatusCode;
use hotbed_protocol::{
    Error, ErrorKind, SandboxId, SnapshotId,
    api::{BASE_TEMPLATE, NewSandbox},
    node::{BASE_STEP, BuildOrder, DriveOrder, ImageSource},
};
use serde_json::json;

use super::{
    Cold,
    jobs::{Duty, Job},
    origin::Origin,
    run::Errand,
};
use crate::{
    Manager, admission,
    catalog::{self, DEFAULT_TAG, Derivation, Size},
    create::Create,
    error::{ApiError, Result, catalog_failed},
    placement::Wanted,
    templates::{Found, too_many_builds},
};

/// The default user of a sandbox whose image names none.
const COLD_USER: &str = "root";
/// How long creates wait to hear whether an image has changed, before they use the snapshot that there is.
const LOOKUP_PATIENCE: Duration = Duration::from_secs(30);
const ID_LEN: usize = 20;

/// What a create starts.
pub(crate) struct Launch {
    pub(crate) found: Found,
    /// The template that the client named, if that is another.
    pub(crate) shown_as: Option<Found>,
}

struct Recipe {
    origin: Origin,
    size: Size,
    drives: Vec<DriveOrder>,
    /// The template that its sandboxes show, if not the derived one.
    shown_id: Option<String>,
}

impl Recipe {
    fn sources(&self) -> impl Iterator<Item = &ImageSource> {
        let root = if let Origin::Image(source) = &self.origin { Some(source) } else { None };
        root.into_iter().chain(self.drives.iter().map(|drive| &drive.source))
    }

    fn id(&self, tenant: &str) -> String {
        let images = Vec::from_iter(self.sources().map(|source| match source {
            ImageSource::Registry { reference, .. } => json!(reference),
            other => json!(other),
        }));
        let drives = Vec::from_iter(self.drives.iter().map(|drive| (&drive.mount, drive.size_mib)));
        let parent = self.origin.parent().map(|parent| &parent.build.id);
        let mut asked = json!([tenant, parent, self.shown_id, images, drives, self.size]);
        asked.sort_all_objects();
        blake3::hash(asked.to_string().as_bytes()).to_hex()[..ID_LEN].into()
    }

    /// Whether its names can come to mean other images.
    fn can_change(&self) -> bool {
        self.sources()
            .any(|source| !matches!(source, ImageSource::Registry { reference, .. } if reference.digest.is_some()))
    }
}

impl Manager {
    /// Finds the snapshot for a create, and has it built if there is none.
    pub(crate) async fn prepare(self: &Arc<Self>, create: &Create) -> Result<Launch> {
        if let Some(cold) = &create.cold {
            return Ok(Launch {
                found: self.derive(create, self.cold_recipe(&create.tenant, cold)?).await?,
                shown_as: None,
            });
        }
        let name = &create.request.template_id;
        // No node has prepared a built-in template, and the pool manager may know why.
        let explain = |error: ApiError| if error.status.is_server_error() { self.not_ready(name) } else { error };
        let found = self.templates.shelf().find(&create.tenant, name).map_err(explain)?;
        match self.resizing(&found, &create.request)? {
            Some(recipe) => Ok(Launch { found: self.derive(create, recipe).await?, shown_as: Some(found) }),
            None => Ok(Launch { found, shown_as: None }),
        }
    }

    fn cold_recipe(&self, tenant: &str, cold: &Cold) -> Result<Recipe> {
        let mut drives = Vec::new();
        for drive in &cold.drives {
            let login = cold.login.as_ref().filter(|_| drive.image.registry == cold.image.registry);
            let Origin::Image(source) = self.image_origin(tenant, &drive.image, login)? else {
                return Err(ApiError::invalid(format!(
                    "{} stands for a template, which cannot be a drive",
                    drive.image
                )));
            };
            drives.push(DriveOrder { source, mount: drive.mount.clone(), size_mib: drive.size_mib });
        }
        let origin = self.image_origin(tenant, &cold.image, cold.login.as_ref())?;
        Ok(Recipe { origin, size: cold.size, drives, shown_id: None })
    }

    /// Gives nothing if the build has the size that is asked for.
    fn resizing(&self, found: &Found, request: &NewSandbox) -> Result<Option<Recipe>> {
        let (has, traits) = (found.build.resources, &found.build.traits);
        let vcpus = request.cpu_count.filter(|&asked| asked != has.vcpus);
        let memory_mib = request.memory_mb.filter(|&asked| asked != has.memory_mib);
        let size = Size { vcpus, memory_mib, disk_mib: None };
        self.builds.settings.check_size(size)?;
        for (field, asked, most) in
            [("cpuCount", vcpus, traits.max_vcpus), ("memoryMB", memory_mib, traits.max_memory_mib)]
        {
            let Some(asked) = asked else { continue };
            let why = match most {
                _ if found.build.source.is_some() && !traits.disk_only => {
                    "another size needs a boot, and the snapshot's processes would be lost; take one with memory: false"
                        .into()
                }
                Some(most) if asked > most => format!("the template allows at most {most}"),
                _ => continue,
            };
            return Err(admission::unsupported(&format!("{field} {asked}"), &why));
        }
        let shown_id = Some(found.template.id.clone());
        Ok((size != Size::default()).then(|| Recipe {
            origin: Origin::Template(found.clone()),
            size,
            drives: Vec::new(),
            shown_id,
        }))
    }

    async fn derive(self: &Arc<Self>, create: &Create, recipe: Recipe) -> Result<Found> {
        let (tenant, id) = (&create.tenant, recipe.id(&create.tenant));
        let known = || Found::of(&self.templates.shelf().get(&id)?, DEFAULT_TAG);
        if let Some(found) = known().filter(|found| self.is_fresh(found, &recipe)) {
            return Ok(found);
        }
        // Nothing is built for a create that would be refused afterwards.
        let seat = self.claim_new(tenant, &[SandboxId::random()]).await?;
        if !self.wait_until_startable(Wanted::Builtin(BASE_TEMPLATE)).await {
            return Err(self.not_ready(BASE_TEMPLATE));
        }
        // A create with a wrong password must not fail the others.
        let key = format!("{id} {}", blake3::hash(json!(Vec::from_iter(recipe.sources())).to_string().as_bytes()));
        let most = self.builds.settings.per_tenant;
        let job = match self.builds.jobs.add(&key, tenant, true, 0) {
            Err(job) => job,
            Ok(duty) if self.builds.jobs.count_urgent(tenant) > most as usize => {
                duty.end(Err(Error::new(ErrorKind::Full, too_many_builds(tenant, most).message)));
                return known().ok_or_else(|| too_many_builds(tenant, most));
            }
            Ok(duty) => {
                let job = duty.job.clone();
                self.tasks.spawn(self.clone().build_derived(duty, id.clone(), recipe));
                job
            }
        };
        drop(seat);
        let outcome = tokio::select! {
            outcome = job.outcome() => outcome,
            () = lookup_stalls(&job), if known().is_some() => Ok(()),
            () = create.abandoned.cancelled() => return Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, "the client left")),
        };
        outcome?;
        known().ok_or_else(|| ApiError::unavailable("the snapshot for this sandbox was deleted as it was made"))
    }

    fn is_fresh(&self, found: &Found, recipe: &Recipe) -> bool {
        let age = catalog::now().duration_since(found.template.updated_at);
        !recipe.can_change() || age.abs() < admission::seconds(self.builds.settings.recheck_s)
    }

    async fn build_derived(self: Arc<Self>, duty: Duty, id: String, recipe: Recipe) {
        let known = self.templates.shelf().get(&id).and_then(|template| Found::of(&template, DEFAULT_TAG));
        // Another job may have ended just before this one began.
        if known.as_ref().is_some_and(|found| self.is_fresh(found, &recipe)) {
            return duty.end(Ok(()));
        }
        let (job, parent) = (&*duty.job, recipe.origin.parent());
        let user =
            parent.filter(|_| recipe.shown_id.is_some()).map_or(COLD_USER, |resized| &resized.build.default_user);
        let order = BuildOrder {
            snapshot: SnapshotId::random(),
            tenant: job.tenant.clone(),
            template_id: recipe.shown_id.clone().unwrap_or_else(|| id.clone()),
            from: recipe.origin.order(user, false, false),
            vcpus: recipe.size.vcpus,
            memory_mib: recipe.size.memory_mib,
            disk_mib: recipe.size.disk_mib,
            min_free_disk_mib: 0,
            drives: recipe.drives.clone(),
            steps: Vec::new(),
            keep_env: false,
            start: None,
            ready: None,
            unless: known.as_ref().and_then(|found| found.build.traits.fingerprint.clone()),
            function: None,
        };
        let taking = self.taking.lock(&order.snapshot).await;
        let build = async {
            let built = match self.run(&Errand { job, order: &order, parent, template_id: &id, build_id: None }).await {
                // What the registry refuses is the client's to hear. One that is down must not stop its sandboxes.
                Err(error) if known.is_some() && error.kind != ErrorKind::Invalid => {
                    tracing::warn!("sandboxes start from snapshot {id} as it is, since it cannot be renewed: {error}");
                    None
                }
                outcome => outcome?,
            };
            let Some(built) = &built else { return self.templates.touch(&id).await.map_err(catalog_failed) };
            let (parent_id, snapshot) = (parent.map(|parent| parent.build.id.as_str()), &order.snapshot);
            let new = Derivation { id: &id, tenant: &job.tenant, parent: parent_id, snapshot, built };
            if !self.templates.publish_derived(&new, parent).await.map_err(catalog_failed)? {
                return Err(Error::new(ErrorKind::NotFound, "its template does not exist any more"));
            }
            self.bound_derived(&job.tenant, &id).await.map_err(catalog_failed)
        };
        let outcome =
            build.await.map_err(|error| Error::new(error.kind, job.journal.lock().fail(&error.message).message));
        drop(taking);
        self.doomed.notify_one();
        duty.end(outcome);
    }
}

/// Ends if a job has waited its patience out with no sign that an image has changed.
async fn lookup_stalls(job: &Job) {
    tokio::time::sleep_until(job.since + LOOKUP_PATIENCE).await;
    let progress = job.journal.lock().progress.clone();
    if progress.step != BASE_STEP || progress.total_bytes > 0 {
        std::future::pending().await
    }
}
