//! Requests and replies of the template routes.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The reply of `GET /templates/aliases/{name}`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
pub struct Alias {
    /// The id of the template that has the name.
    #[serde(rename = "templateID")]
    pub template_id: String,
    /// Whether every tenant can use it.
    pub public: bool,
}

/// What both versions of the API tell about a template. Clients demand the keys whose values can be null.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct TemplateSummary {
    /// Its id.
    #[serde(rename = "templateID")]
    pub template_id: String,
    /// Its names.
    pub names: Vec<String>,
    /// Whether every tenant can use it.
    pub public: bool,
    /// When it was made.
    pub created_at: Timestamp,
    /// When it last got a build.
    pub updated_at: Timestamp,
    /// The user who made it. Hotbed has keys and no users, so this is null.
    pub created_by: Option<Value>,
    /// When a sandbox was last created from it.
    pub last_spawned_at: Option<Timestamp>,
    /// How many sandboxes were created from it.
    pub spawn_count: u64,
    /// How many builds it has.
    pub build_count: u32,
    /// The status of its newest build.
    pub build_status: BuildStatus,
}

/// An entry of `GET /templates` and `GET /v2/templates`: a template and its default build.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct Template {
    /// The template.
    #[serde(flatten)]
    pub summary: TemplateSummary,
    /// Its names again, for older clients.
    pub aliases: Vec<String>,
    /// The build's id, a UUID.
    #[serde(rename = "buildID")]
    pub build_id: String,
    /// Number of vCPUs.
    pub cpu_count: u32,
    /// RAM in MiB.
    #[serde(rename = "memoryMB")]
    pub memory_mb: u32,
    /// The root disk in MiB.
    #[serde(rename = "diskSizeMB")]
    pub disk_size_mb: u32,
    /// The version by which clients unlock envd's features.
    pub envd_version: String,
}

/// The reply of `GET /v2/templates/{id}`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct TemplateV2 {
    /// The template.
    #[serde(flatten)]
    pub summary: TemplateSummary,
    /// Whether Hotbed provides it.
    pub is_default: bool,
    /// The build that has the tag `default`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default_build: Option<Build>,
}

/// One version of a template.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct Build {
    /// Its id, a UUID.
    #[serde(rename = "buildID")]
    pub build_id: String,
    /// How far it is.
    pub status: BuildStatus,
    /// The tags that point at it.
    pub tags: Vec<String>,
    /// When it was begun.
    pub created_at: Timestamp,
    /// When its status last changed.
    pub updated_at: Timestamp,
    /// When it became ready or failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub finished_at: Option<Timestamp>,
    /// The most vCPUs that a create may ask for, if the build sets a limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_cpu_count: Option<u32>,
    /// The same for RAM, in MiB.
    #[serde(rename = "maxMemoryMB", skip_serializing_if = "Option::is_none")]
    pub max_memory_mb: Option<u32>,
    /// Number of vCPUs.
    pub cpu_count: u32,
    /// RAM in MiB.
    #[serde(rename = "memoryMB")]
    pub memory_mb: u32,
    /// The root disk in MiB.
    #[serde(rename = "diskSizeMB")]
    pub disk_size_mb: u32,
    /// The version by which clients unlock envd's features.
    pub envd_version: String,
}

/// How far a build is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "lowercase")]
pub enum BuildStatus {
    /// It has not begun.
    Waiting,
    /// It runs.
    Building,
    /// Sandboxes can be created from it.
    Ready,
    /// It failed.
    Error,
}

/// An entry of `GET /templates/{id}/tags`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct Tag {
    /// The tag.
    pub tag: String,
    /// The build that it points at.
    #[serde(rename = "buildID")]
    pub build_id: String,
    /// Since when it does.
    pub created_at: Timestamp,
}

/// The body of `POST /templates/tags`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
pub struct AssignTags {
    /// A build that is ready: `name`, `name:tag` or `name:{buildID}`.
    pub target: String,
    /// The tags to point at it.
    pub tags: Vec<String>,
}

/// The reply of `POST /templates/tags`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
pub struct AssignedTags {
    /// The build.
    #[serde(rename = "buildID")]
    pub build_id: String,
    /// The tags that it was given.
    pub tags: Vec<String>,
}

/// The body of `DELETE /templates/tags`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
pub struct RemoveTags {
    /// The template.
    pub name: String,
    /// The tags. Their builds stay.
    pub tags: Vec<String>,
}

/// The body of `PATCH /v2/templates/{id}`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
pub struct ChangeTemplate {
    /// Whether every tenant can use it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub public: Option<bool>,
}

/// The reply of `PATCH /v2/templates/{id}`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
pub struct ChangedTemplate {
    /// Its names as other tenants write them: `tenant/name`.
    pub names: Vec<String>,
}

/// The body of `PUT /templates/{id}/pool`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
pub struct SetPool {
    /// How many warm VMs to keep. Null returns to the size in the settings. The key must be there.
    #[serde(deserialize_with = "Option::deserialize")]
    #[cfg_attr(feature = "schema", schema(required))]
    pub size: Option<u32>,
    /// Whether `size` is only a minimum, above which the pool follows demand.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub grow: bool,
}

/// The body of `PUT /templates/{id}/pool/reservation`, and of the same route of a function.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
pub struct Reserve {
    /// How many warm VMs to make beside the pool's minimum. Each start uses one up. 0 ends the reservation.
    pub count: u32,
    /// After how many seconds the rest lapse.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout: Option<u32>,
}

/// The reply of `GET` and `PUT /templates/{id}/pool`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
pub struct Pool {
    /// How many warm VMs are wanted.
    pub size: u32,
    /// How many are ready.
    pub warm: u32,
    /// How many of those that are wanted are left of a reservation.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reserved: Option<u32>,
    /// The size that it returns to, while demand or reservations keep it above that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub minimum: Option<u32>,
}

/// An entry of `GET /pools`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
pub struct PoolEntry {
    /// Whose build it keeps warm.
    #[serde(rename = "templateID")]
    pub template_id: String,
    /// The template's name, if it has one.
    pub name: Option<String>,
    /// A tag of that build, if it has one.
    pub tag: Option<String>,
    /// Its size.
    #[serde(flatten)]
    pub pool: Pool,
    /// The caller's creates that a warm VM served. The counts begin anew after an hour without one.
    pub hits: u64,
    /// Those that had to wait for a restore.
    pub misses: u64,
}

/// The reply of `GET /templates/{id}`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
pub struct TemplateWithBuilds {
    /// With the fields of an entry of `GET /templates` too, if it has a build to describe.
    #[serde(flatten)]
    pub summary: TemplateSummary,
    /// The same as its names.
    pub aliases: Vec<String>,
    /// A page of its builds, newest first.
    pub builds: Vec<Build>,
}
