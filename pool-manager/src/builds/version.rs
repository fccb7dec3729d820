//! The build of a function's version.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use hotbed_protocol::{
    api::{BASE_TEMPLATE, Deploy, StartBuild},
    function::FunctionOrder,
    node::BuildOrigin,
};

use crate::{
    Manager,
    catalog::{self, Draft, Function, Size, Version},
    error::{ApiError, Result},
    functions::Redactor,
    templates::Found,
};

impl Manager {
    /// Stores a version with its build, and gives what carries that out. `version` makes it for the build's id.
    pub(crate) async fn open_version(
        self: &Arc<Self>,
        function: &Function,
        deploy: &Deploy,
        order: FunctionOrder,
        parent: Option<Found>,
        version: impl FnOnce(&str) -> Version,
    ) -> Result<BoxFuture<'static, ()>> {
        let size = Size { vcpus: deploy.cpu_count, memory_mib: deploy.memory_mb, disk_mib: deploy.disk_size_mb };
        self.builds.settings.check_size(size)?;
        let origins =
            [&deploy.from_image, &deploy.from_template, &deploy.from_archive].iter().filter(|it| it.is_some()).count();
        if origins + usize::from(parent.is_some()) > 1 {
            return Err(ApiError::invalid(
                "a deploy has at most one of fromImage, fromTemplate, fromArchive and fromVersion",
            ));
        }
        let start = StartBuild {
            from_image: deploy.from_image.clone(),
            from_image_registry: deploy.from_image_registry.clone(),
            from_template: deploy
                .from_template
                .clone()
                .or((origins == 0 && parent.is_none()).then(|| BASE_TEMPLATE.into())),
            from_archive: deploy.from_archive.clone(),
            steps: Some(deploy.steps.clone()),
            force: Some(deploy.force),
            default_user: deploy.default_user.clone(),
            ..StartBuild::default()
        };
        let draft = Draft { started_at: Some(catalog::now()), ..self.new_draft(Vec::new(), size, 0) };
        let mut plan = self.plan((&function.tenant, &function.id), &draft.wish, &start, parent).await?;
        // Nobody logs in to an instance.
        if let BuildOrigin::Image { install_tools, .. } = &mut plan.order.from {
            *install_tools = false;
        }
        let _claim = self.claim_build(&function.tenant, &draft.wish.snapshot).await?;
        let duty = self.builds.jobs.add(&draft.id, &function.tenant, false, deploy.steps.len());
        let duty = duty.map_err(|_| ApiError::unavailable("the build's id is taken"))?;
        duty.job.journal.lock().redactor = Redactor::new(order.secrets.values());
        plan.order.function = Some(order);
        self.templates.open_version(function, &version(&draft.id), &draft, self.builds.settings.per_tenant).await?;
        Ok(Box::pin(self.clone().build_template(duty, draft.id, plan)))
    }
}
