//! Creates a sandbox: one commit and one call to a runner, side by side.

use axum::http::StatusCode;
use hotbed_protocol::{
    Error, ErrorKind, SandboxId, Secret,
    api::NewSandbox,
    guest::Identity,
    node::{EndReason, Start, State, Status},
};
use sha2::{Digest, Sha256};

use crate::{
    Manager, admission,
    catalog::{self, Build, IdempotencyKey},
    error::{ApiError, Result},
    fleet::Choice,
    lifecycle,
    network::Network,
    placement::Wanted,
    sandbox::{Policy, Sandbox},
};

/// How many runners a create asks before it gives up.
const MAX_ATTEMPTS: usize = 8;

/// A create that has passed [`admission`].
pub(crate) struct Create {
    pub(crate) tenant: String,
    pub(crate) request: NewSandbox,
    pub(crate) policy: Policy,
    pub(crate) network: Network,
    pub(crate) secure: bool,
    pub(crate) idempotency_key: Option<String>,
}

pub(crate) struct Created {
    pub(crate) sandbox: Sandbox,
    /// Whether a warm VM served it. A repeated create took no VM at all.
    pub(crate) warm: Option<bool>,
}

impl Manager {
    pub(crate) async fn create(&self, create: &Create) -> Result<Created> {
        let Some(name) = &create.idempotency_key else { return self.place(create, None).await };
        let Some(_only) = self.keyed_creates.try_lock(&(create.tenant.clone(), name.clone())) else {
            let message = "a create with this Idempotency-Key is still under way";
            return Err(ApiError::new(StatusCode::CONFLICT, message).coded("idempotency_in_progress").worth_a_retry());
        };
        let key = IdempotencyKey { name: name.clone(), request_hash: create.hash() };
        match self.catalog.keyed_sandbox(&create.tenant, name).await? {
            None => self.place(create, Some(&key)).await,
            Some((hash, sandbox)) if hash == key.request_hash => self.repeat(sandbox).await,
            Some(_) => {
                let message = "this Idempotency-Key was used for a create with another body; use a new key";
                Err(ApiError::new(StatusCode::CONFLICT, message).coded("idempotency_request_mismatch"))
            }
        }
    }

    /// Answers a repeated create. The key was stored before the runner answered, so its row alone proves no start.
    async fn repeat(&self, sandbox: Sandbox) -> Result<Created> {
        let _changing = self.changing.lock(&sandbox.id).await;
        let sandbox = self.catalog.sandbox(&sandbox.id).await?.unwrap_or(sandbox);
        let gone = match sandbox.gone(catalog::now()) {
            None => match self.runner_of(&sandbox)?.status().await {
                Ok(_) => None,
                Err(error) if lifecycle::is_gone(&error) => Some(lifecycle::missing(&sandbox)),
                Err(error) => return Err(error.into()),
            },
            gone => gone,
        };
        if let Some(EndReason::Lost(cause)) = gone {
            let message = format!(
                "sandbox {} was made for this Idempotency-Key and is lost, perhaps before it started ({cause}); \
                 use a new key",
                sandbox.id
            );
            return Err(ApiError::new(StatusCode::UNPROCESSABLE_ENTITY, message).coded("idempotency_outcome_unknown"));
        }
        Ok(Created { sandbox, warm: None })
    }

    async fn place(&self, create: &Create, key: Option<&IdempotencyKey>) -> Result<Created> {
        let request = &create.request;
        let (mut refused, mut failure) = (Vec::new(), None);
        let shelf = self.templates.shelf();
        let found = shelf.find(&create.tenant, &request.template_id)?;
        // A snapshot can be started before any report has named it.
        let maker = |refused: &[_]| {
            let Build { node, snapshot, .. } = found.build;
            let address =
                self.fleet.address(node).ok().filter(|_| !found.template.builtin && !refused.contains(node))?;
            Some(Choice { node: node.clone(), address, snapshot: snapshot.clone() })
        };
        while refused.len() < MAX_ATTEMPTS {
            let id = SandboxId::random();
            let _seat = self.claim_new(&create.tenant, std::slice::from_ref(&id)).await?;
            let Some(choice) = self.fleet.place(found.wanted(), &refused).or_else(|| maker(&refused)) else { break };
            refused.push(choice.node.clone());
            let Some(build) = found.template.build_of(&choice.snapshot) else { continue };
            let attempt = match admission::check_size(request.cpu_count, request.memory_mb, build.resources) {
                Ok(()) => self.start(id, create, key, &found.template.id, build, &choice).await?,
                Err(refusal) => Err(refusal),
            };
            match attempt {
                Ok(created) => return Ok(created),
                Err(refusal) => failure = Some(refusal),
            }
        }
        Err(failure.unwrap_or_else(|| {
            if found.pinned() && self.fleet.can_start(Wanted::Builtin(found.template.name())) {
                ApiError::not_found(format!("build {} does not exist any more: no runner holds it", found.build.id))
            } else {
                ApiError::unavailable(self.fleet.why_not(&request.template_id))
            }
        }))
    }

    /// Tries one node. The inner error is that node's, and another may do better. Either way no row is left, so a VM
    /// that did start is a stray in the node's next report.
    async fn start(
        &self,
        id: SandboxId,
        create: &Create,
        key: Option<&IdempotencyKey>,
        template_id: &str,
        build: &Build,
        choice: &Choice,
    ) -> Result<Result<Created>> {
        let now = catalog::now();
        let deadline = admission::deadline(now, admission::seconds(create.policy.timeout_s));
        let sandbox = Sandbox {
            id,
            tenant: create.tenant.clone(),
            template_id: template_id.to_owned(),
            build_id: build.id.clone(),
            parent: None,
            snapshot: build.snapshot.clone(),
            node: choice.node.clone(),
            epoch: 1,
            resources: build.resources,
            default_user: build.default_user.clone(),
            default_workdir: build.default_workdir.clone(),
            envd_token: create.secure.then(Secret::random),
            metadata: create.request.metadata.clone().unwrap_or_default(),
            network: create.network.clone(),
            policy: create.policy,
            started_at: now,
            status: Status { revision: 0, state: State::Running { deadline } },
            end_reason: None,
        };
        let identity = Identity {
            sandbox_id: sandbox.id.clone(),
            template_id: template_id.to_owned(),
            env: create.request.env_vars.clone().unwrap_or_default(),
            default_user: build.default_user.clone(),
            default_workdir: build.default_workdir.clone(),
        };
        let start = Start {
            epoch: sandbox.epoch,
            snapshot: build.snapshot.clone(),
            identity,
            deadline,
            on_deadline: create.policy.on_deadline,
            egress: create.network.outbound.egress.clone(),
            auto_resume: create.policy.auto_resume,
        };

        let _changing = self.changing.lock(&sandbox.id).await;
        let _starting = self.starting.lock(&sandbox.id).await;
        let runner = self.runners.at(choice.address, &sandbox.id, sandbox.epoch);
        let (started, stored) = tokio::join!(runner.start(&start), self.catalog.add_sandbox(&sandbox, key));
        if let Err(error) = stored {
            // If this fails too, the next report finds the stray.
            let _ = runner.kill().await;
            return Err(error.into());
        }
        match started {
            Ok(started) => {
                self.templates.count_spawn(template_id, &create.tenant, now);
                Ok(Ok(Created { sandbox, warm: Some(started.warm) }))
            }
            Err(error) => {
                self.catalog.forget_sandbox(&sandbox.id).await?;
                Ok(Err(refusal(error, build)))
            }
        }
    }
}

impl Create {
    /// The same for bodies that differ only in spacing and in the order of their keys.
    fn hash(&self) -> String {
        let mut asked = serde_json::json!([self.request, self.secure]);
        asked.sort_all_objects();
        hex::encode(Sha256::digest(asked.to_string()))
    }
}

fn refusal(error: Error, build: &Build) -> ApiError {
    match error.kind {
        // The runner has made a new build of a built-in template since its report.
        ErrorKind::NotFound if build.source.is_none() => ApiError::unavailable(error.message),
        ErrorKind::NotFound => {
            ApiError::not_found(format!("the snapshot does not exist on its node any more: {error}"))
        }
        _ => error.into(),
    }
}
