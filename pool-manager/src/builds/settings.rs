//! The `[builds]` section of the settings.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::images::ImageMap;
use crate::{admission, catalog::Size, error::ApiError};

const MIN_MEMORY_MIB: u32 = 128;

/// How templates are built. `hotbed.toml` says more of each key.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct BuildSettings {
    /// How many builds run on one node at a time.
    pub per_node: u32,
    /// How many builds of one tenant may wait or run.
    pub per_tenant: u32,
    /// How long a build may run, in seconds.
    pub timeout_s: u32,
    /// Whether a build installs sudo, curl, git and CA certificates in an image that lacks them.
    pub install_tools: bool,
    /// The most vCPUs that a client may ask for.
    pub max_vcpus: u32,
    /// The most RAM that a client may ask for, in MiB.
    pub max_memory_mib: u32,
    /// The largest disk that a client may ask for, in MiB.
    pub max_disk_mib: u32,
    /// How much a tenant's uploads may take together, in MiB.
    pub max_uploads_mib: u32,
    /// How long an upload, or the snapshot that a create made of an image or of a size, is kept unused, in seconds.
    pub keep_unused_s: u32,
    /// How many such snapshots one tenant keeps.
    pub max_derived: u32,
    /// How long such a snapshot is used before its image's tag is looked up again, in seconds.
    pub recheck_s: u32,
    /// What stands in for an image, or for all below a prefix.
    pub images: BTreeMap<String, String>,
}

impl Default for BuildSettings {
    fn default() -> Self {
        Self {
            per_node: 4,
            per_tenant: 200,
            timeout_s: 3600,
            install_tools: true,
            max_vcpus: 32,
            max_memory_mib: 64 << 10,
            max_disk_mib: 512 << 10,
            max_uploads_mib: 32 << 10,
            keep_unused_s: 14 * 24 * 3600,
            max_derived: 50_000,
            recheck_s: 300,
            images: BTreeMap::new(),
        }
    }
}

impl BuildSettings {
    /// Says what is wrong, if a value is out of range.
    pub fn check(&self) -> Result<(), String> {
        let ranges = [
            ("per_node", self.per_node, 1..=1024),
            ("per_tenant", self.per_tenant, 1..=100_000),
            ("timeout_s", self.timeout_s, 1..=86_400),
            ("max_vcpus", self.max_vcpus, 1..=32),
            ("max_memory_mib", self.max_memory_mib, MIN_MEMORY_MIB..=256 << 10),
            ("max_disk_mib", self.max_disk_mib, 1 << 10..=1 << 20),
            ("max_uploads_mib", self.max_uploads_mib, 1..=u32::MAX),
            ("max_derived", self.max_derived, 1..=1_000_000),
        ];
        match ranges.into_iter().find(|(_, value, range)| !range.contains(value)) {
            Some((key, value, range)) => {
                Err(format!("builds.{key} is {value}, and must be from {} to {}", range.start(), range.end()))
            }
            None => ImageMap::new(&self.images).map(drop),
        }
    }

    /// Refuses a size that a client may not ask for.
    pub(super) fn check_size(&self, size: Size) -> Result<(), ApiError> {
        self.check_vcpus("cpuCount", size.vcpus)?;
        self.check_memory("memoryMB", size.memory_mib)?;
        self.check_disk("diskSizeMB", size.disk_mib)
    }

    pub(super) fn check_vcpus(&self, field: &str, asked: Option<u32>) -> Result<(), ApiError> {
        within(field, asked, 1, self.max_vcpus, "max_vcpus")
    }

    pub(super) fn check_memory(&self, field: &str, asked: Option<u32>) -> Result<(), ApiError> {
        within(field, asked, MIN_MEMORY_MIB, self.max_memory_mib, "max_memory_mib")
    }

    pub(super) fn check_disk(&self, field: &str, asked: Option<u32>) -> Result<(), ApiError> {
        within(field, asked, 1, self.max_disk_mib, "max_disk_mib")
    }
}

fn within(field: &str, asked: Option<u32>, least: u32, most: u32, key: &str) -> Result<(), ApiError> {
    match asked.filter(|asked| !(least..=most).contains(asked)) {
        Some(asked) => {
            let why = format!("it must be from {least} to {most} (builds.{key})");
            Err(admission::unsupported(&format!("{field} {asked}"), &why))
        }
        None => Ok(()),
    }
}
