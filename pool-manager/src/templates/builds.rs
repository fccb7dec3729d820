//! Follows builds from their opening to their end.

use axum::http::StatusCode;
use hotbed_protocol::{api::BuildFailure, node::Built};

use super::{Found, Templates, names};
use crate::{
    catalog::{Derivation, Draft, Function, LogBatch, Version},
    error::{ApiError, Result},
};

impl Templates {
    /// Gives the template's id. The tenant may have `most` unfinished builds.
    pub(crate) async fn open_build(&self, tenant: &str, name: &str, draft: &Draft, most: u32) -> Result<String> {
        let _writing = self.writing.lock().await;
        if self.shelf.totals(tenant).unfinished >= most as usize {
            return Err(too_many_builds(tenant, most));
        }
        let known = self.shelf.named(tenant, name);
        known.iter().try_for_each(|template| names::check_room(template, &draft.wish.tags))?;
        let id = self.catalog.open_build(known.as_ref().map(|template| &*template.id), tenant, name, draft).await?;
        self.reload(&id).await?;
        Ok(id)
    }

    /// The same for a version of a function, whose build is started as it is opened.
    pub(crate) async fn open_version(
        &self,
        function: &Function,
        version: &Version,
        draft: &Draft,
        most: u32,
    ) -> Result<()> {
        let _writing = self.writing.lock().await;
        if self.shelf.totals(&function.tenant).unfinished >= most as usize {
            return Err(too_many_builds(&function.tenant, most));
        }
        self.catalog.open_version(function, version, draft).await?;
        Ok(self.reload(&function.id).await?)
    }

    /// False if it was started before, or has ended.
    pub(crate) async fn start_build(&self, template_id: &str, id: &str) -> sqlx::Result<bool> {
        self.change(template_id, self.catalog.start_build(id)).await
    }

    pub(crate) async fn run_build(&self, template_id: &str, id: &str) -> sqlx::Result<()> {
        self.change(template_id, self.catalog.run_build(id)).await
    }

    /// False if it has ended meanwhile.
    pub(crate) async fn finish_build(
        &self,
        template_id: &str,
        id: &str,
        built: &Built,
        log: &LogBatch,
    ) -> sqlx::Result<bool> {
        self.change(template_id, self.catalog.finish_build(id, built, log)).await
    }

    pub(crate) async fn fail_build(
        &self,
        template_id: &str,
        id: &str,
        failure: &BuildFailure,
        log: &LogBatch,
    ) -> sqlx::Result<()> {
        self.change(template_id, self.catalog.fail_build(id, failure, log)).await
    }

    /// False if its parent or its tenant has been deleted meanwhile.
    pub(crate) async fn publish_derived(&self, new: &Derivation<'_>, parent: Option<&Found>) -> sqlx::Result<bool> {
        let _writing = self.writing.lock().await;
        if parent.is_some_and(|parent| self.shelf.holding(&parent.build.snapshot).is_none()) {
            return Ok(false);
        }
        let published = self.catalog.publish_derived(new, self.shelf.get(new.id).is_some()).await?;
        self.reload(new.id).await.map(|()| published)
    }

    /// Notes that the images of a derived template have just been looked up.
    pub(crate) async fn touch(&self, id: &str) -> sqlx::Result<()> {
        self.change(id, self.catalog.touch_template(id)).await
    }
}

/// Harbor waits for room only if the message has these words.
pub(crate) fn too_many_builds(tenant: &str, most: u32) -> ApiError {
    let message = format!(
        "tenant {tenant:?} is at its maximum number of concurrent builds: {most} wait or run (builds.per_tenant)"
    );
    ApiError::new(StatusCode::TOO_MANY_REQUESTS, message).coded("too_many_builds")
}
