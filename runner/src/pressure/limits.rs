//! What the host, and each cgroup that the node runs in, leave of their memory.

use std::{
    fs,
    path::{Path, PathBuf},
};

/// What one limit allows, in MiB.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Allowance {
    /// Completes "it has N MiB left ...".
    pub(super) name: String,
    pub(super) capacity: i64,
    pub(super) available: i64,
}

impl Allowance {
    /// The one that leaves less, with the smaller capacity of the two.
    pub(super) fn and(self, other: Self) -> Self {
        let capacity = self.capacity.min(other.capacity);
        Self { capacity, ..if other.available < self.available { other } else { self } }
    }
}

/// The names of a memory controller's files and counters.
#[derive(Debug, PartialEq, Eq)]
struct Controller {
    limits: &'static [&'static str],
    usage: &'static str,
    cache: [&'static str; 2],
}

const V1: Controller = Controller {
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    cache: ["total_active_file", "total_inactive_file"],
};
const V2: Controller = Controller {
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    cache: ["active_file", "inactive_file"],
};

/// The limits are read anew each time, since an operator can change them.
pub(super) struct Limits {
    min_free_mib: i64,
    /// This process's cgroup, and those above it.
    cgroups: Vec<PathBuf>,
    controller: &'static Controller,
}

impl Limits {
    pub(super) fn find(min_free_mib: u32) -> Self {
        let read = |path| fs::read_to_string(path).unwrap_or_default();
        let found = locate(&read("/proc/self/cgroup"), &read("/proc/self/mountinfo"));
        let (controller, cgroups) = found.unwrap_or((&V2, Vec::new()));
        Self { min_free_mib: min_free_mib.into(), cgroups, controller }
    }

    pub(super) fn read(&self) -> Allowance {
        let meminfo = fs::read_to_string("/proc/meminfo").unwrap_or_default();
        let mib = |key| counter(&meminfo, key).map_or(i64::from(u32::MAX), |kib| kib >> 10);
        let host = Allowance {
            name: "on the host, above runner.min_free_memory_mib".into(),
            capacity: mib("MemTotal:"),
            available: mib("MemAvailable:") - self.min_free_mib,
        };
        self.cgroups
            .iter()
            .filter_map(|cgroup| self.controller.read(cgroup, mib("MemTotal:")))
            .fold(host, Allowance::and)
    }
}

impl Controller {
    /// `None` without a limit that could be reached. Page cache counts as available, as it does on the host.
    fn read(&self, cgroup: &Path, host_mib: i64) -> Option<Allowance> {
        let number = |name: &str| fs::read_to_string(cgroup.join(name)).ok()?.trim().parse::<i64>().ok();
        let limit = self.limits.iter().filter_map(|name| number(name)).min().filter(|limit| limit >> 20 < host_mib)?;
        let stat = fs::read_to_string(cgroup.join("memory.stat")).ok()?;
        let cache: i64 = self.cache.iter().filter_map(|key| counter(&stat, key)).sum();
        Some(Allowance {
            name: format!("in the cgroup {}", cgroup.display()),
            capacity: limit >> 20,
            available: (limit - (number(self.usage)? - cache).max(0)) >> 20,
        })
    }
}

fn counter(text: &str, key: &str) -> Option<i64> {
    text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.split_whitespace().next()?.parse().ok())
}

/// The memory controller, and the folders of a process's cgroup and of those above it that are mounted here.
fn locate(cgroups: &str, mountinfo: &str) -> Option<(&'static Controller, Vec<PathBuf>)> {
    let has_memory = |list: &str| list.split(',').any(|name| name == "memory");
    let memberships = || cgroups.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
    let (controller, own) = match memberships().find(|(controllers, _)| has_memory(controllers)) {
        Some((_, own)) => (&V1, own),
        None => (&V2, memberships().find(|(controllers, _)| controllers.is_empty())?.1),
    };
    mountinfo.lines().find_map(|line| {
        let (mount, filesystem) = line.split_once(" - ")?;
        let [_, _, _, root, point, ..] = mount.split(' ').collect::<Vec<_>>()[..] else { return None };
        let wanted = match filesystem.split(' ').collect::<Vec<_>>()[..] {
            ["cgroup", _, options] => *controller == V1 && has_memory(options),
            ["cgroup2", ..] => *controller == V2,
            _ => false,
        };
        let below = Path::new(own).strip_prefix(root).ok().filter(|_| wanted)?;
        Some((controller, below.ancestors().map(|cgroup| Path::new(point).join(cgroup)).collect()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const MOUNTS: &str = "30 25 0:26 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu\n\
                          31 25 0:27 /box /sys/fs/cgroup/memory rw shared:9 - cgroup cgroup rw,memory\n\
                          32 25 0:28 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n";

    #[test]
    fn the_cgroups_are_those_of_whichever_version_has_the_memory_controller() {
        let folders = |paths: &[&str]| paths.iter().map(|path| Path::new("/sys/fs/cgroup").join(path)).collect();
        assert_eq!(locate("4:memory:/box/a\n1:cpu:/\n0::/b\n", MOUNTS), Some((&V1, folders(&["memory/a", "memory"]))));
        assert_eq!(locate("0::/b/c\n", MOUNTS), Some((&V2, folders(&["unified/b/c", "unified/b", "unified"]))));
        assert_eq!(locate("4:memory:/elsewhere\n", MOUNTS), None);
    }

    #[test]
    fn a_cgroup_leaves_its_lowest_limit_less_what_is_not_page_cache() {
        let dir = tempfile::tempdir().unwrap();
        let write = |name: &str, text: String| fs::write(dir.path().join(name), text).unwrap();
        write("memory.max", "max\n".into());
        write("memory.current", (900 << 20).to_string());
        write("memory.stat", format!("file {}\ninactive_file {}\nactive_file {}\n", 800 << 20, 200 << 20, 100 << 20));
        assert_eq!(V2.read(dir.path(), 4096), None);
        write("memory.high", (1000 << 20).to_string());
        assert_eq!(V2.read(dir.path(), 4096).map(|it| (it.capacity, it.available)), Some((1000, 400)));
        assert_eq!(V2.read(dir.path(), 1000), None);
    }
}
