//! The `[memory]` section of the settings.

use serde::{Deserialize, Serialize};

/// How the node shares its memory out.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MemorySettings {
    /// The most memory that the node's VMs may hold as their own, in MiB.
    pub budget_mib: Option<u32>,
    /// How much memory the node tries to keep available, in MiB. Unset, a tenth of what it may use.
    pub headroom_mib: Option<u32>,
    /// How long a guest must have been quiet to count as idle, in seconds.
    pub idle_s: u32,
    /// A guest is quiet while it has no traffic and uses less than this share of one core.
    pub idle_cpu_percent: u32,
    /// The share of what the node may use within which its pools follow demand.
    pub pool_percent: u32,
}

const LEAST_BUDGET_MIB: u32 = 256;
const LEAST_HEADROOM_MIB: u32 = 64;
const USUAL_LEAST_HEADROOM_MIB: i64 = 256;

impl Default for MemorySettings {
    fn default() -> Self {
        Self { budget_mib: None, headroom_mib: None, idle_s: 30, idle_cpu_percent: 5, pool_percent: 25 }
    }
}

impl MemorySettings {
    /// The rules that the keys' types do not express.
    pub fn check(&self) -> Result<(), String> {
        let within = |key: &str, value: Option<u32>, least: u32, most: u32| match value {
            Some(value) if !(least..=most).contains(&value) => {
                Err(format!("memory.{key} is {value}, and must be from {least} to {most}"))
            }
            _ => Ok(()),
        };
        within("budget_mib", self.budget_mib, LEAST_BUDGET_MIB, 1 << 26)?;
        within("headroom_mib", self.headroom_mib, LEAST_HEADROOM_MIB, self.budget_mib.unwrap_or(1 << 26))?;
        within("idle_s", Some(self.idle_s), 1, 86_400)?;
        within("pool_percent", Some(self.pool_percent), 0, 100)?;
        within("idle_cpu_percent", Some(self.idle_cpu_percent), 1, 100)
    }

    /// The headroom of a node that may use `capacity_mib`.
    pub(super) fn headroom_in(&self, capacity_mib: i64) -> i64 {
        let usual = (capacity_mib / 10).max(USUAL_LEAST_HEADROOM_MIB).min(capacity_mib / 2);
        self.headroom_mib.map_or(usual, i64::from)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_headroom_above_the_budget_is_refused_by_name() {
        let with =
            |headroom| MemorySettings { budget_mib: Some(1000), headroom_mib: Some(headroom), ..Default::default() };
        assert_eq!(with(1000).check(), Ok(()));
        assert_eq!(with(1001).check().unwrap_err(), "memory.headroom_mib is 1001, and must be from 64 to 1000");
    }

    #[test]
    fn the_usual_headroom_is_a_tenth_within_bounds() {
        let headrooms = [300, 1000, 64_000].map(|capacity| MemorySettings::default().headroom_in(capacity));
        assert_eq!(headrooms, [150, 256, 6400]);
    }
}
