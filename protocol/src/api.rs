//! The public API, as E2B clients speak it.
//!
//! Requests refuse unknown fields, so that nothing a caller asks for is silently ignored. Replies accept them, so that
//! an older client works with a newer server. An unset optional field is left out and not sent as null, except where
//! the clients demand the key.

mod build;
mod capture;
mod cluster;
mod event;
mod function;
mod network;
mod sandbox;
mod template;
mod tenant;

use serde::{Deserialize, Serialize};

pub use self::{
    build::{
        AttachedDrive, BuildFailure, BuildInfo, BuildLogEntry, BuildLogs, BuildProgress, BuildStep, DriveSource,
        NewColdSandbox, NewTemplate, OpenedBuild, StartBuild, UploadLink,
    },
    capture::{Fork, ForkResult, NewSnapshot, Pause, Resume, Rollback, SetRetention, Snapshot},
    cluster::{Checkpoints, Node, NodeLabels, NodeStatus, Recover, SetCheckpoints},
    event::{Event, EventData, EventType, NewWebhook, Webhook},
    function::{
        AccessKey, Attempt, ChangeFunction, Deploy, Figures, Function, FunctionLogLine, FunctionLogs, FunctionMetrics,
        FunctionSettings, Invocation, InvocationStatus, Isolate, NewAccessKey, ProgramSpec, RollBackFunction, Schedule,
        Traffic, Version,
    },
    network::{Network, NewNetwork, SetNetwork},
    sandbox::{
        AutoResume, Connect, Lifecycle, LogLine, Logs, LogsV2, MetricsBySandbox, NewSandbox, OnTimeout, PauseMode,
        Refresh, Sandbox, SandboxDetail, SandboxState, SetTimeout,
    },
    template::{
        Alias, AssignTags, AssignedTags, Build, BuildStatus, ChangeTemplate, ChangedTemplate, Pool, PoolEntry,
        RemoveTags, Reserve, SetPool, Tag, Template, TemplateSummary, TemplateV2, TemplateWithBuilds,
    },
    tenant::{ChangeTenant, Key, NewKey, NewTenant, QuotaChanges, Quotas, Tenant, Usage},
};

/// The request header that carries the API key.
pub const API_KEY_HEADER: &str = "x-api-key";
/// The request header that makes a repeated create return the first one's sandbox.
pub const IDEMPOTENCY_KEY_HEADER: &str = "idempotency-key";
/// The reply header that holds the `nextToken` of a list's next page. The last page has none.
pub const NEXT_TOKEN_HEADER: &str = "x-next-token";
/// The reply header of a create that says `hit` if a warm VM served it, and else `miss`.
pub const POOL_HEADER: &str = "hotbed-pool";
/// The reply header of a fork or a snapshot that says for how many microseconds the source was stopped.
pub const STOPPED_HEADER: &str = "hotbed-stopped-us";
/// The reply header of a fork or a snapshot that says how many bytes of memory were written.
pub const MEMORY_BYTES_HEADER: &str = "hotbed-memory-bytes";
/// The reply header of a recovery that says when its checkpoint was taken.
pub const CHECKPOINT_HEADER: &str = "hotbed-checkpoint-at";
/// The reply header that tells a client whether to repeat a failed call.
pub const SHOULD_RETRY_HEADER: &str = "should-retry";
/// The `error_code` of a call that came too fast. Nothing was done, and there is room again within a second.
pub const RATE_LIMITED: &str = "rate_limited";
/// The template of a client that names none.
pub const BASE_TEMPLATE: &str = "base";

/// The body of every failed call.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
pub struct ErrorBody {
    /// The HTTP status.
    pub code: u16,
    /// The cause, and what to do about it.
    pub message: String,
    /// A stable name for the failures that a program may need to tell apart.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error_code: Option<String>,
}

/// Tells a field that is null from one that is left out.
fn present<'de, D: serde::Deserializer<'de>, T: Deserialize<'de>>(value: D) -> Result<Option<Option<T>>, D::Error> {
    Option::deserialize(value).map(Some)
}
