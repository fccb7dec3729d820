//! Requests and replies of the routes for tenants and their keys, which are Hotbed's own.

use std::num::NonZeroU32;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::present;
use crate::Secret;

/// What a tenant may use. Null is no limit.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct Quotas {
    /// Sandboxes that run at one time. Its warm VMs get only what those leave.
    pub sandboxes: Option<u32>,
    /// Builds that it has, ready or under way. Each snapshot is one.
    pub builds: Option<u32>,
    /// Bytes of pauses and snapshots. Above it, it gets no new sandbox or build.
    pub stored_bytes: Option<u64>,
    /// Calls of the API, over all of its keys.
    #[cfg_attr(feature = "schema", schema(value_type = Option<u32>, minimum = 1))]
    pub requests_per_second: Option<NonZeroU32>,
}

/// New values for [`Quotas`]. Null lifts a limit, and a field that is left out stays as it is.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct QuotaChanges {
    /// For [`Quotas::sandboxes`].
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub sandboxes: Option<Option<u32>>,
    /// For [`Quotas::builds`].
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub builds: Option<Option<u32>>,
    /// For [`Quotas::stored_bytes`].
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub stored_bytes: Option<Option<u64>>,
    /// For [`Quotas::requests_per_second`].
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "schema", schema(value_type = Option<u32>, minimum = 1))]
    pub requests_per_second: Option<Option<NonZeroU32>>,
}

impl Quotas {
    /// These, with the changes made.
    pub fn with(self, changes: QuotaChanges) -> Self {
        Self {
            sandboxes: changes.sandboxes.unwrap_or(self.sandboxes),
            builds: changes.builds.unwrap_or(self.builds),
            stored_bytes: changes.stored_bytes.unwrap_or(self.stored_bytes),
            requests_per_second: changes.requests_per_second.unwrap_or(self.requests_per_second),
        }
    }
}

/// What a tenant uses now.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct Usage {
    /// Sandboxes that run, or that their node has paused for its own reasons.
    pub sandboxes: u32,
    /// Its other sandboxes.
    pub paused_sandboxes: u32,
    /// Warm VMs in the pools of its snapshots.
    pub warm: u32,
    /// Its builds.
    pub builds: u32,
    /// Bytes of its pauses and snapshots, as the runners last reported.
    pub stored_bytes: u64,
}

/// The body of `POST /tenants`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
pub struct NewTenant {
    /// Its name, which never changes.
    pub name: String,
    /// Its limits. It has no others.
    #[serde(default)]
    pub quotas: QuotaChanges,
}

/// The body of `PATCH /tenants/{name}`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
pub struct ChangeTenant {
    /// What to change.
    pub quotas: QuotaChanges,
}

/// An owner of keys, sandboxes and snapshots.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct Tenant {
    /// Its name.
    pub name: String,
    /// Whether its keys manage the other tenants.
    pub operator: bool,
    /// When it was made.
    pub created_at: Timestamp,
    /// What it may use.
    pub quotas: Quotas,
    /// What it uses.
    pub usage: Usage,
}

/// The body of `POST /keys`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
pub struct NewKey {
    /// A note of what it is for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// Whose it is. Without it, the caller's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tenant: Option<String>,
}

/// An API key.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct Key {
    /// What it is revoked by. It is no secret.
    #[serde(rename = "keyID")]
    pub key_id: String,
    /// Whose it is.
    pub tenant: String,
    /// A note of what it is for.
    pub name: String,
    /// Its last few characters.
    pub ends_with: String,
    /// When it was made.
    pub created_at: Timestamp,
    /// The id of the key that made it. The key in the data directory has none.
    pub created_by: Option<String>,
    /// The key itself, only in the reply that makes it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<Secret>,
}
