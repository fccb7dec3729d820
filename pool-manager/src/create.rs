//! Creates a sandbox: one commit and one call to a runner, side by side.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use axum::http::StatusCode;
use hotbed_observe::phase;
use hotbed_protocol::{
    Error, ErrorKind, SandboxId, Secret, SnapshotId,
    api::{BASE_TEMPLATE, NewSandbox},
    guest::Identity,
    node::{EndReason, Labels, Start, Started, State, Status},
};
use sha2::{Digest, Sha256};
use tokio_util::sync::CancellationToken;

use crate::{
    Manager, admission,
    builds::{Cold, Launch},
    catalog::{self, Build, IdempotencyKey, Kind, Template},
    error::{ApiError, Result},
    fleet::Choice,
    lifecycle,
    network::Network,
    placement::{Needs, Wanted},
    runners::Target,
    sandbox::{Policy, Sandbox},
};

/// How many runners a create asks before it gives up.
pub(crate) const MAX_ATTEMPTS: usize = 8;
/// How long a create waits for a runner that is restarting to offer its template again.
const START_TIMEOUT: Duration = Duration::from_secs(5);
const START_POLL: Duration = Duration::from_millis(50);

/// A create that has passed [`admission`].
pub(crate) struct Create {
    pub(crate) tenant: String,
    pub(crate) request: NewSandbox,
    /// Set if it names an image, and no template.
    pub(crate) cold: Option<Cold>,
    pub(crate) policy: Policy,
    pub(crate) network: Network,
    pub(crate) secure: bool,
    pub(crate) idempotency_key: Option<String>,
    /// Cancelled once nobody could learn of the sandbox any more. It then stops waiting for a build.
    pub(crate) abandoned: CancellationToken,
}

pub(crate) struct Created {
    pub(crate) sandbox: Sandbox,
    /// Whether a warm VM served it. A repeated create took no VM at all.
    pub(crate) warm: Option<bool>,
}

impl Manager {
    pub(crate) async fn create(self: &Arc<Self>, create: &Create) -> Result<Created> {
        let Some(name) = &create.idempotency_key else { return self.launch(create, None).await };
        let Some(_only) = self.keyed_creates.try_lock(&(create.tenant.clone(), name.clone())) else {
            let message = "a create with this Idempotency-Key is still under way";
            return Err(ApiError::new(StatusCode::CONFLICT, message).coded("idempotency_in_progress").worth_a_retry());
        };
        let key = IdempotencyKey { name: name.clone(), request_hash: create.hash() };
        match self.catalog.keyed_sandbox(&create.tenant, name).await? {
            None => self.launch(create, Some(&key)).await,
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

    async fn launch(self: &Arc<Self>, create: &Create, key: Option<&IdempotencyKey>) -> Result<Created> {
        let launch = phase("find_template", self.prepare(create)).await?;
        match self.place(create, key, &launch).await {
            // No client can delete or rebuild a derived snapshot that has been lost.
            Err(error) if error.status == StatusCode::NOT_FOUND && launch.found.template.kind == Kind::Derived => {
                let lost = |_: &Template| vec![launch.found.build.id.clone()];
                self.clear_away(self.templates.prune(&launch.found.template.id, lost).await?).await;
                self.place(create, key, &self.prepare(create).await?).await
            }
            outcome => outcome,
        }
    }

    async fn place(&self, create: &Create, key: Option<&IdempotencyKey>, launch: &Launch) -> Result<Created> {
        let (request, found) = (&create.request, &launch.found);
        let (mut refused, mut failure) = (Vec::new(), None::<ApiError>);
        let mut has_waited = false;
        let needs = self.fleet.attainable(Needs { labels: launch.node_labels(), ..found.needs() });
        while refused.len() < MAX_ATTEMPTS {
            let id = SandboxId::random();
            let _seat = self.claim_new(&create.tenant, std::slice::from_ref(&id)).await?;
            let Some(choice) = self.fleet.place(found.wanted(), needs, &refused) else {
                if refused.is_empty()
                    && !std::mem::replace(&mut has_waited, true)
                    && self.wait_until_startable(found.wanted()).await
                {
                    continue;
                }
                break;
            };
            refused.push(choice.node.clone());
            let Some(build) = found.template.build_of(&choice.snapshot) else { continue };
            let attempt = match admission::check_size(request.cpu_count, request.memory_mb, build.resources) {
                Ok(()) => self.start(id, create, key, launch, build, &choice).await?,
                Err(refusal) => Err(refusal),
            };
            match attempt {
                Ok(created) => return Ok(created),
                // A snapshot is lost only if every node says so.
                Err(refusal) if refusal.status == StatusCode::NOT_FOUND => failure = failure.or(Some(refusal)),
                Err(refusal) => failure = Some(refusal),
            }
        }
        Err(failure.unwrap_or_else(|| {
            let is_mismatch = self.roster.mismatch().is_some() && !self.roster.has_live_node();
            if self.fleet.can_start(found.wanted()) && !is_mismatch {
                ApiError::unavailable(needs.why_not(&request.template_id))
            } else if matches!(found.wanted(), Wanted::Held(_))
                && self.fleet.can_start(Wanted::Builtin(found.template.name()))
            {
                ApiError::not_found(format!("build {} does not exist any more: no runner holds it", found.build.id))
            } else {
                self.not_ready(&request.template_id)
            }
        }))
    }

    /// Whether a node offers what is wanted, now or as soon as one that is starting up has prepared `base`.
    pub(crate) async fn wait_until_startable(&self, wanted: Wanted<'_>) -> bool {
        let began = Instant::now();
        while !self.fleet.can_start(wanted) {
            let is_starting = self.roster.has_live_node() && !self.fleet.can_start(Wanted::Builtin(BASE_TEMPLATE));
            if !is_starting || began.elapsed() >= START_TIMEOUT {
                return false;
            }
            tokio::time::sleep(START_POLL).await;
        }
        true
    }

    /// Tries one node. The inner error is that node's.
    async fn start(
        &self,
        id: SandboxId,
        create: &Create,
        key: Option<&IdempotencyKey>,
        launch: &Launch,
        build: &Build,
        choice: &Choice,
    ) -> Result<Result<Created>> {
        let (now, template) = (catalog::now(), &launch.found.template);
        let (template_id, build_id) =
            launch.shown_as.as_ref().map_or((&template.id, &build.id), |named| (&named.template.id, &named.build.id));
        let deadline = admission::deadline(now, admission::seconds(create.policy.timeout_s));
        let sandbox = Sandbox {
            id,
            tenant: create.tenant.clone(),
            template_id: template_id.to_owned(),
            build_id: build_id.clone(),
            parent: None,
            snapshot: build.snapshot.clone(),
            node: choice.node.clone(),
            node_labels: launch.node_labels().clone(),
            epoch: 1,
            resources: build.resources,
            default_user: build.default_user.clone(),
            default_workdir: build.default_workdir.clone(),
            envd_token: create.secure.then(Secret::random),
            metadata: create.request.metadata.clone().unwrap_or_default(),
            network: create.network.clone(),
            policy: create.policy,
            started_at: now,
            status: Status::new(0, State::Running { deadline }),
            end_reason: None,
        };
        hotbed_observe::about_sandbox(&sandbox.id);
        let env = create.request.env_vars.clone().unwrap_or_default();
        Ok(match self.begin(&sandbox, &build.snapshot, env, key, choice.address).await? {
            Ok(started) => {
                self.templates.count_spawn(&template.id, &create.tenant, now);
                if launch.shown_as.is_some() {
                    self.templates.count_spawn(template_id, &create.tenant, now);
                }
                self.pool_book.lock().use_up(&launch.found, &create.tenant, 1);
                self.pool_book.lock().count_start(&launch.found, &create.tenant, started.warm);
                Ok(Created { sandbox, warm: Some(started.warm) })
            }
            Err(error) => Err(refusal(error, template)),
        })
    }

    /// Stores a new sandbox while its node starts it. The inner error is that node's, and another may do better. Either
    /// way no row is left, so a VM that did start is a stray in the node's next report.
    pub(crate) async fn begin(
        &self,
        sandbox: &Sandbox,
        snapshot: &SnapshotId,
        env: BTreeMap<String, String>,
        key: Option<&IdempotencyKey>,
        address: SocketAddr,
    ) -> Result<Result<Started, Error>> {
        let identity = Identity {
            sandbox_id: sandbox.id.clone(),
            template_id: sandbox.template_id.clone(),
            env,
            default_user: sandbox.default_user.clone(),
            default_workdir: sandbox.default_workdir.clone(),
        };
        let start = Start {
            epoch: sandbox.epoch,
            snapshot: snapshot.clone(),
            identity,
            deadline: sandbox.end_at(),
            on_deadline: sandbox.policy.on_deadline,
            egress: sandbox.network.outbound.egress.clone(),
            auto_resume: sandbox.policy.auto_resume,
            record: self.orphans.record(sandbox, key),
        };
        let _changing = self.changing.lock(&sandbox.id).await;
        let _starting = self.starting.lock(&sandbox.id).await;
        // Another node would be quicker than a runner that is restarting.
        let target =
            if self.fleet.is_alone(&sandbox.node) { self.target(&sandbox.node) } else { Target::Address(address) };
        let runner = self.runners.at(target, &sandbox.id, sandbox.epoch);
        let (started, stored) = (runner.start(&start), self.catalog.add_sandbox(sandbox, key));
        let (started, stored) = tokio::join!(phase("runner_start", started), phase("store_record", stored));
        if stored.is_err() || started.is_err() {
            self.orphans.abandon(&sandbox.id);
        }
        if let Err(error) = stored {
            self.stop(sandbox).await;
            return Err(error.into());
        }
        if let Err(error) = &started {
            if matches!(error.kind, ErrorKind::Full | ErrorKind::Unavailable) {
                self.fleet.pass_over(&sandbox.node);
            }
            self.catalog.forget_sandbox(&sandbox.id).await?;
        }
        Ok(started)
    }
}

impl Launch {
    /// A template's other sizes run where it does.
    fn node_labels(&self) -> &Labels {
        &self.shown_as.as_ref().unwrap_or(&self.found).template.node_labels
    }
}

impl Create {
    /// The same for bodies that differ only in spacing and in the order of their keys.
    fn hash(&self) -> String {
        let mut asked = match &self.cold {
            Some(cold) => serde_json::json!([self.request, self.secure, cold]),
            None => serde_json::json!([self.request, self.secure]),
        };
        asked.sort_all_objects();
        hex::encode(Sha256::digest(asked.to_string()))
    }
}

fn refusal(error: Error, template: &Template) -> ApiError {
    match error.kind {
        // The runner has made a new build of a built-in template since its report.
        ErrorKind::NotFound if template.is_builtin() => ApiError::unavailable(error.message),
        ErrorKind::NotFound => ApiError::not_found(format!("the snapshot does not exist any more: {error}")),
        _ => error.into(),
    }
}
