//! What the host, and each cgroup that the node runs in, leave of their memory.

use crate::{confine::Confinement, host::kib_field};

/// What one limit allows, in MiB.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Limit {
    /// Completes "it has N MiB left ...".
    pub(super) name: String,
    pub(super) capacity: i64,
    pub(super) available: i64,
}

impl Limit {
    /// The tightest of all. They are read anew each time, since an operator can change them.
    pub(super) fn read(confinement: &Confinement, min_free_mib: u32) -> Self {
        let mib = |key| kib_field("/proc/meminfo", key).map_or(u32::MAX.into(), |kib| (kib >> 10).cast_signed());
        let host = Self { name: "on the host".into(), capacity: mib("MemTotal"), available: mib("MemAvailable") };
        let cgroups = confinement.memory_limits().into_iter().map(|group| Self {
            name: format!("in the cgroup {}", group.path.display()),
            capacity: group.limit_mib,
            available: group.left_mib,
        });
        let Self { name, capacity, available } = cgroups.fold(host, Self::and);
        let name = format!("{name}, above runner.min_free_memory_mib");
        Self { name, capacity, available: available - i64::from(min_free_mib) }
    }

    /// The one that leaves less, with the smaller capacity of the two.
    pub(super) fn and(self, other: Self) -> Self {
        let capacity = self.capacity.min(other.capacity);
        Self { capacity, ..if other.available < self.available { other } else { self } }
    }
}
