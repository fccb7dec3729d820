//! Requests and replies of the routes that deploy and manage functions.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{BuildStatus, BuildStep};
use crate::{
    Secret,
    function::{Instances, Language, OutputLine, Tally, WarmUp},
    image::Credentials,
};

/// The body of `POST /functions/{name}/versions`.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Deploy {
    /// An image in a registry. With none of the four `from` fields, the version starts from `base`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from_image: Option<String>,
    /// What opens that registry.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from_image_registry: Option<Credentials>,
    /// A template.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from_template: Option<String>,
    /// The hash of an upload that is an image.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from_archive: Option<String>,
    /// The files of an earlier version, whose size and program then fill in what this leaves out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from_version: Option<u32>,
    /// As in a template's build.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub steps: Vec<BuildStep>,
    /// Whether to pass over every cached step.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub force: bool,
    /// The user until a `USER` step, unless the image or the template names one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default_user: Option<String>,
    /// Number of vCPUs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu_count: Option<u32>,
    /// RAM in MiB.
    #[serde(rename = "memoryMB", skip_serializing_if = "Option::is_none")]
    pub memory_mb: Option<u32>,
    /// The root disk in MiB.
    #[serde(rename = "diskSizeMB", skip_serializing_if = "Option::is_none")]
    pub disk_size_mb: Option<u32>,
    /// What runs, and how.
    pub program: ProgramSpec,
    /// Variables. The version that has the traffic passes on those that are not named, and null removes one.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub env: BTreeMap<String, Option<String>>,
    /// The same for variables whose values are never shown.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    #[cfg_attr(feature = "schema", schema(value_type = BTreeMap<String, Option<String>>))]
    pub secrets: BTreeMap<String, Option<Secret>>,
    /// Changes to the function, which are made when the version is ready.
    pub settings: ChangeFunction,
    /// Its share of the traffic from then on, in percent. Unset, all of it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub traffic: Option<u32>,
}

/// What a version runs. It never changes.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct ProgramSpec {
    /// A command for a shell.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cmd: Option<String>,
    /// `module.function`, for Hotbed's own runtime of `language`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub handler: Option<String>,
    /// That of the handler.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub language: Option<Language>,
    /// With neither `cmd` nor `handler`, it replaces the image's `ENTRYPOINT`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub entrypoint: Option<Vec<String>>,
    /// Likewise for its `CMD`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub args: Option<Vec<String>>,
    /// Whether the command is a Lambda runtime, and no HTTP server.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lambda: Option<bool>,
    /// Where a server listens, which it is told as `PORT`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    /// Sent before the snapshot is taken, and to each warm VM.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub warm_up: Option<WarmUp>,
    /// The path of a server that gets a `POST` after each restore.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on_restore: Option<String>,
    /// How many requests an instance has at a time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub concurrency: Option<u32>,
    /// What shares an instance.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub isolate: Option<Isolate>,
    /// How many seconds an instance has for a request.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<u32>,
    /// How many seconds the program has to become ready.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start_timeout: Option<u32>,
}

/// What shares an instance.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "lowercase")]
pub enum Isolate {
    /// Any requests of its version.
    Version,
    /// Nothing: each request has a fresh VM.
    Request,
}

macro_rules! settings {
    ($($(#[$doc:meta])* $name:ident: $kind:ty = $usual:expr,)*) => {
        /// What holds for all versions of a function. The catalog holds it as JSON.
        #[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
        #[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
        #[serde(default, rename_all = "camelCase")]
        pub struct FunctionSettings {
            $($(#[$doc])* pub $name: $kind,)*
        }

        /// The body of `PATCH /functions/{name}`. What it leaves out stays.
        #[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
        #[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
        #[serde(default, rename_all = "camelCase", deny_unknown_fields)]
        pub struct ChangeFunction {
            $($(#[$doc])* #[serde(skip_serializing_if = "Option::is_none")] pub $name: Option<$kind>,)*
        }

        impl Default for FunctionSettings {
            fn default() -> Self {
                Self { $($name: $usual,)* }
            }
        }

        impl FunctionSettings {
            /// These, as `change` leaves them.
            pub fn with(self, change: ChangeFunction) -> Self {
                Self { $($name: change.$name.unwrap_or(self.$name),)* }
            }
        }
    };
}

settings! {
    /// Whether a request needs no key.
    public: bool = false,
    /// How many instances always run.
    min_instances: u32 = 0,
    /// The most instances of one version.
    max_instances: u32 = 16,
    /// How many warm VMs are always kept.
    min_warm: u32 = 0,
    /// The most that demand earns.
    max_warm: u32 = 16,
    /// How many requests may wait for an instance.
    queue: u32 = 256,
    /// For how many seconds.
    queue_timeout: u32 = 60,
    /// After how many idle seconds an instance is paused.
    pause_after: u32 = 10,
    /// And dropped.
    drop_after: u32 = 300,
    /// How often an asynchronous invocation that has failed is tried again.
    retries: u32 = 2,
    /// When it is invoked by itself.
    schedules: Vec<Schedule> = Vec::new(),
}

/// Asynchronous invocations at set times.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
pub struct Schedule {
    /// Five fields, or a word such as `@hourly`, in UTC.
    pub cron: String,
    /// What to `POST` to. Unset, the body is an event.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    /// Unset, an event in the form of EventBridge's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub body: Option<String>,
}

/// The share of each version that has any, in percent. It is also the body of `PUT /functions/{name}/traffic`.
pub type Traffic = BTreeMap<u32, u32>;

/// A function.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct Function {
    /// Its name.
    pub name: String,
    /// Whose it is.
    pub tenant: String,
    /// Where it is on the API's host, for a request with or without a key.
    pub path: String,
    /// The first label of its own host name, unless that would be too long for DNS.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    /// What holds for all versions.
    pub settings: FunctionSettings,
    /// Empty until a version is ready.
    #[cfg_attr(feature = "schema", schema(value_type = BTreeMap<String, u32>))]
    pub traffic: Traffic,
    /// Of all versions.
    pub instances: Instances,
    /// How many warm VMs are ready.
    pub warm: u32,
    /// When each of its schedules is next due.
    pub next_runs: Vec<Timestamp>,
    /// When it was first deployed.
    pub created_at: Timestamp,
}

/// One deployment of a function.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct Version {
    /// Counted from 1.
    pub version: u32,
    /// It is `ready` once it has its traffic.
    pub status: BuildStatus,
    /// Its share, in percent.
    pub traffic: u32,
    /// With every default filled in.
    pub program: ProgramSpec,
    /// Its variables.
    pub env: BTreeMap<String, String>,
    /// The names of its secrets.
    pub secrets: Vec<String>,
    /// Number of vCPUs.
    pub cpu_count: u32,
    /// RAM in MiB.
    #[serde(rename = "memoryMB")]
    pub memory_mb: u32,
    /// What it has at this moment.
    pub instances: Instances,
    /// When its deploy began.
    pub created_at: Timestamp,
}

/// The body of `POST /functions/{name}/rollback`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(default, deny_unknown_fields)]
pub struct RollBackFunction {
    /// The one to get all traffic. Unset, the one that served before the newest that does.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<u32>,
}

/// The reply of `GET /functions/{name}/logs`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
pub struct FunctionLogs {
    /// Oldest first.
    pub lines: Vec<FunctionLogLine>,
    /// The `after` that gives the lines which follow.
    pub next: u64,
}

/// A line of a function's log.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
pub struct FunctionLogLine {
    /// The version that it came from.
    pub version: u32,
    /// The rest.
    #[serde(flatten)]
    pub line: OutputLine,
}

/// The reply of `GET /functions/{name}/metrics`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
pub struct FunctionMetrics {
    /// What it has at this moment.
    pub instances: Instances,
    /// Over all of `minutes`.
    pub total: Figures,
    /// Those in which anything happened, oldest first.
    pub minutes: Vec<Figures>,
}

/// A function's figures from a time on.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct Figures {
    /// Where the span begins.
    pub start: Timestamp,
    /// The counts.
    #[serde(flatten)]
    pub tally: Tally,
    /// The median time until a reply began.
    pub p50_ms: Option<f64>,
    /// Its 99th percentile.
    pub p99_ms: Option<f64>,
}

/// An asynchronous invocation.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct Invocation {
    /// Also the id of each request that it makes.
    #[serde(rename = "invocationID")]
    pub invocation_id: String,
    /// How far it is.
    pub status: InvocationStatus,
    /// The schedule that made it, if one did.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub schedule: Option<String>,
    /// Those that have ended, oldest first.
    pub attempts: Vec<Attempt>,
    /// When one that is queued is due.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub due_at: Option<Timestamp>,
    /// When it was stored.
    pub created_at: Timestamp,
}

/// How far an asynchronous invocation is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "lowercase")]
pub enum InvocationStatus {
    /// It waits for its first attempt or its next.
    Queued,
    /// An attempt is under way.
    Running,
    /// The program answered with a status below 400.
    Succeeded,
    /// It will not be tried again.
    Failed,
}

/// One attempt at an asynchronous invocation.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct Attempt {
    /// When it ended.
    pub ended_at: Timestamp,
    /// The version that it went to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub version: Option<u32>,
    /// What the program answered with.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub status_code: Option<u16>,
    /// Why it did not answer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

/// A key for signing calls of Lambda's API.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct AccessKey {
    /// For `AWS_ACCESS_KEY_ID`.
    #[serde(rename = "accessKeyID")]
    pub access_key_id: String,
    /// For `AWS_SECRET_ACCESS_KEY`. Only the reply that makes the key has it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret_access_key: Option<Secret>,
    /// What its maker called it.
    pub name: String,
    /// When it was made.
    pub created_at: Timestamp,
}

/// The body of `POST /access-keys`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(default, deny_unknown_fields)]
pub struct NewAccessKey {
    /// What to call it.
    pub name: String,
}
