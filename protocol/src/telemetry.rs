//! A sandbox's metrics and logs. They keep one shape from envd to the client.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// One sample of a guest's use of its resources.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct Metric {
    /// When it was taken.
    pub timestamp: Timestamp,
    /// The same, in Unix seconds.
    pub timestamp_unix: i64,
    /// Number of vCPUs.
    pub cpu_count: u32,
    /// Share of all vCPUs that was busy since the sample before, from 0 to 100.
    pub cpu_used_pct: f32,
    /// Bytes of memory in use.
    pub mem_used: u64,
    /// Bytes of memory in all.
    pub mem_total: u64,
    /// Bytes of page cache.
    pub mem_cache: u64,
    /// Bytes in use on the root filesystem.
    pub disk_used: u64,
    /// Bytes in all on the root filesystem.
    pub disk_total: u64,
}

/// How much a log entry matters.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "lowercase")]
pub enum LogLevel {
    /// Detail.
    Debug,
    /// An ordinary event.
    Info,
    /// Something went wrong, and the sandbox goes on.
    Warn,
    /// Something failed.
    Error,
}

/// One event in a sandbox's life.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
pub struct LogEntry {
    /// When it happened.
    pub timestamp: Timestamp,
    /// How much it matters.
    pub level: LogLevel,
    /// What happened.
    pub message: String,
    /// Details, such as a pid.
    pub fields: BTreeMap<String, String>,
}
