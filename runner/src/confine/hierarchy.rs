//! The host's cgroups: where each controller is mounted, and where in it a node may make its own group.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use hotbed_images::Context;
use rustix::fs::{Access, access};
use serde::{Deserialize, Serialize};

use crate::{Error, host::lacks};

pub(super) const CPU: &str = "cpu";
pub(super) const MEMORY: &str = "memory";
pub(super) const PIDS: &str = "pids";
/// v1 shows the lack of a limit as a number close to 2^63.
const UNLIMITED: u64 = 1 << 62;

/// One group of one hierarchy. On v2 that has all the controllers, and on v1 usually one.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Cgroup {
    pub(super) path: PathBuf,
    pub(super) v2: bool,
    /// Those of its controllers that a node uses.
    pub(super) controllers: Vec<String>,
    mount: PathBuf,
}

/// Where a node makes its group in one hierarchy.
#[derive(Debug)]
pub(super) struct Place {
    pub(super) parent: Cgroup,
    /// The groups between that and the node's processes. Their limits do not reach the VMs by themselves.
    pub(super) passed: Vec<Cgroup>,
}

/// The memory limit of one cgroup.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct MemoryLimit {
    pub(crate) path: PathBuf,
    pub(crate) limit_mib: i64,
    /// Cached files count as free.
    pub(crate) left_mib: i64,
}

impl Cgroup {
    pub(super) fn child(&self, name: impl AsRef<Path>) -> Self {
        Self { path: self.path.join(name), ..self.clone() }
    }

    pub(super) fn has(&self, controller: &str) -> bool {
        self.controllers.iter().any(|it| it == controller)
    }

    pub(super) fn read(&self, file: &str) -> Option<String> {
        fs::read_to_string(self.path.join(file)).ok()
    }

    /// `None` also for `max`.
    pub(super) fn number(&self, file: &str) -> Option<u64> {
        self.read(file)?.trim().parse().ok()
    }

    /// The sum of some values in a file of `key value` lines.
    pub(super) fn sum(&self, file: &str, keys: &[&str]) -> u64 {
        let text = self.read(file).unwrap_or_default();
        let pairs = text.lines().filter_map(|line| line.split_once(' '));
        pairs.filter(|(key, _)| keys.contains(key)).filter_map(|(_, value)| value.parse::<u64>().ok()).sum()
    }

    pub(super) fn try_write(&self, file: &str, value: impl ToString) -> io::Result<()> {
        File::options().write(true).open(self.path.join(file))?.write_all(value.to_string().as_bytes())
    }

    pub(super) fn write(&self, file: &str, value: impl ToString) -> Result<(), Error> {
        Ok(self.try_write(file, value).context("write", self.path.join(file))?)
    }

    /// The memory limit of this group, and of each above it, where they have one.
    pub(super) fn memory_limits(&self) -> impl Iterator<Item = MemoryLimit> {
        let (limits, usage, cached): (&[_], _, _) = if self.v2 {
            (&["memory.max", "memory.high"], "memory.current", ["active_file", "inactive_file"])
        } else {
            (&["memory.limit_in_bytes"], "memory.usage_in_bytes", ["total_active_file", "total_inactive_file"])
        };
        self.upwards().filter_map(move |group| {
            let limit = limits.iter().filter_map(|file| group.number(file)).min().filter(|&limit| limit < UNLIMITED)?;
            let used = group.number(usage)?.saturating_sub(group.sum("memory.stat", &cached));
            let [limit_mib, used_mib] = [limit, used].map(|bytes| (bytes >> 20) as i64);
            Some(MemoryLimit { path: group.path, limit_mib, left_mib: limit_mib - used_mib })
        })
    }

    /// Itself, and then each group above it.
    fn upwards(&self) -> impl Iterator<Item = Self> {
        let paths = self.path.ancestors().take_while(|path| path.starts_with(&self.mount));
        paths.map(|path| Self { path: path.to_owned(), ..self.clone() })
    }

    /// Whether the groups below it have the controllers. On v2, only the root can do that and hold processes too.
    fn hands_out_controllers(&self) -> bool {
        let given = self.read("cgroup.subtree_control").unwrap_or_default();
        !self.v2 || self.controllers.iter().all(|wanted| given.split_whitespace().any(|it| it == wanted))
    }

    /// The controllers as `cgroup.subtree_control` takes them.
    pub(super) fn enabling(&self) -> String {
        self.controllers.iter().map(|controller| format!("+{controller}")).collect::<Vec<_>>().join(" ")
    }
}

pub(super) fn with_memory(groups: &[Cgroup]) -> Option<&Cgroup> {
    groups.iter().find(|group| group.has(MEMORY))
}

pub(super) fn describe(groups: &[Cgroup]) -> String {
    let version = if groups.iter().all(|group| group.v2) { "v2" } else { "v1" };
    let paths: Vec<_> = groups.iter().map(|group| group.path.to_string_lossy()).collect();
    format!("{version} (in {})", paths.join(", "))
}

/// The groups that this process is in.
pub(super) fn own() -> Result<Vec<Cgroup>, Error> {
    locate(&proc_file("cgroup")?, &proc_file("mountinfo")?, None)
}

/// Where this process may make a group: in `chosen`, or else as close to its own as the controllers reach.
pub(super) fn find(chosen: Option<&Path>) -> Result<Vec<Place>, Error> {
    let groups = locate(&proc_file("cgroup")?, &proc_file("mountinfo")?, chosen)?;
    groups.iter().map(|group| place(group, chosen.is_some())).collect()
}

fn proc_file(name: &str) -> Result<String, Error> {
    let path = Path::new("/proc/self").join(name);
    Ok(String::from_utf8_lossy(&fs::read(&path).context("read", &path)?).into_owned())
}

fn place(start: &Cgroup, is_chosen: bool) -> Result<Place, Error> {
    if is_chosen && !start.path.is_dir() {
        return Err(lacks(format!("there is no cgroup {}", start.path.display()), "correct limits.cgroup_parent"));
    }
    let mut candidates: Vec<_> = start.upwards().take(if is_chosen { 1 } else { usize::MAX }).collect();
    let Some(nearest) = candidates.iter().position(Cgroup::hands_out_controllers) else {
        let top = candidates.last().unwrap_or(start).path.display();
        return Err(lacks(
            format!("the groups in {top} do not get the controllers {}", start.controllers.join(", ")),
            format!(
                "write \"{}\" to {top}/cgroup.subtree_control (in a container, once its processes are in a group below)",
                start.enabling()
            ),
        ));
    };
    candidates.truncate(nearest + 1);
    let parent = candidates.remove(nearest);
    access(&parent.path, Access::WRITE_OK).map_err(|error| {
        lacks(
            format!("cannot make a cgroup in {}: {error}", parent.path.display()),
            "run as root, with cgroups writable",
        )
    })?;
    Ok(Place { parent, passed: candidates })
}

/// The groups of `/proc/PID/cgroup`, or `chosen` in the same hierarchies, as the mounts of `mountinfo` show them.
fn locate(membership: &str, mountinfo: &str, chosen: Option<&Path>) -> Result<Vec<Cgroup>, Error> {
    let names = |list: &str, controller: &str| list.split(',').any(|it| it == controller);
    let lines: Vec<_> = membership.lines().filter_map(|line| line.split_once(':')?.1.split_once(':')).collect();
    let mut groups: Vec<Cgroup> = Vec::new();
    for controller in [CPU, MEMORY, PIDS] {
        let on_v1 = lines.iter().find(|(list, _)| names(list, controller));
        let line = on_v1.or_else(|| lines.iter().find(|(list, _)| list.is_empty()));
        let v2 = on_v1.is_none();
        let through = |mount: &str| {
            let (general, specific) = mount.split_once(" - ")?;
            let [_, _, _, root, point, ..] = general.split(' ').collect::<Vec<_>>()[..] else { return None };
            let [kind, _, options] = specific.split(' ').collect::<Vec<_>>()[..] else { return None };
            let fits = if v2 { kind == "cgroup2" } else { kind == "cgroup" && names(options, controller) };
            let below = chosen.unwrap_or(line?.1.as_ref()).strip_prefix(root).ok().filter(|_| fits)?;
            let path = Path::new(point).components().chain(below.components()).collect();
            Some(Cgroup { path, v2, controllers: vec![controller.into()], mount: point.into() })
        };
        // A later mount may hide an earlier one.
        let group = mountinfo.lines().rev().find_map(through).ok_or_else(|| {
            lacks(format!("no mounted cgroup has the {controller} controller"), "mount cgroup2 on /sys/fs/cgroup")
        })?;
        match groups.iter_mut().find(|it| it.path == group.path) {
            Some(shared) => shared.controllers.extend(group.controllers),
            None => groups.push(group),
        }
    }
    Ok(groups)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn paths(groups: &[Cgroup]) -> Vec<(&str, bool, String)> {
        groups.iter().map(|it| (it.path.to_str().unwrap(), it.v2, it.controllers.join(","))).collect()
    }

    #[test]
    fn v1_is_used_where_it_has_the_controllers_also_through_a_containers_mounts() {
        let mounts = "1 0 0:1 / /cg/unified rw shared:1 - cgroup2 cgroup2 rw\n\
                      2 0 0:2 / /cg/cpuset rw - cgroup cgroup rw,cpuset\n\
                      3 0 0:3 / /cg/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n\
                      4 0 0:4 /docker/a /cg/memory rw - cgroup cgroup rw,memory\n\
                      5 0 0:5 / /cg/pids rw - cgroup cgroup rw,pids";
        let membership = "4:pids:/a:b\n3:memory:/docker/a/node\n2:cpuset:/other\n1:cpu,cpuacct:/\n0::/v2";
        assert_eq!(
            paths(&locate(membership, mounts, None).unwrap()),
            [
                ("/cg/cpu,cpuacct", false, "cpu".into()),
                ("/cg/memory/node", false, "memory".into()),
                ("/cg/pids/a:b", false, "pids".into())
            ]
        );
        let message = locate(membership, &mounts.replace("rw,pids", "rw"), None).unwrap_err().to_string();
        assert!(message.contains("the pids controller"), "{message}");
    }

    /// A folder that looks like a v2 hierarchy, and the group of a service in it.
    fn service(files: &[(&str, &str)]) -> (tempfile::TempDir, Cgroup) {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir_all(root.path().join("slice/service/node")).unwrap();
        files.iter().for_each(|(name, text)| fs::write(root.path().join(name), text).unwrap());
        let mount = format!("1 0 0:1 / {} rw - cgroup2 cgroup2 rw,nsdelegate", root.path().display());
        let [group] = locate("0::/slice/service/node", &mount, None).unwrap().try_into().unwrap();
        (root, group)
    }

    #[test]
    fn on_v2_the_nearest_group_that_hands_out_every_controller_is_the_parent() {
        let all = "cpuset cpu io memory pids\n";
        let (root, own) = service(&[("cgroup.subtree_control", all), ("slice/cgroup.subtree_control", "memory pids")]);
        let found = place(&own, false).unwrap();
        assert_eq!((&*found.parent.path, found.passed.len()), (root.path(), 3));

        fs::write(root.path().join("slice/service/cgroup.subtree_control"), all).unwrap();
        let found = place(&own, false).unwrap();
        assert_eq!((found.parent.path, found.passed), (root.path().join("slice/service"), vec![own.clone()]));
        assert!(place(&own, true).unwrap_err().to_string().contains("node/cgroup.subtree_control"));
    }

    #[test]
    fn a_host_that_hands_out_too_few_controllers_is_told_what_to_write() {
        let (_root, own) = service(&[("cgroup.subtree_control", "cpuset memory pids")]);
        assert!(place(&own, false).unwrap_err().to_string().contains("write \"+cpu +memory +pids\" to "));
    }

    #[test]
    fn every_memory_limit_above_a_group_is_found_with_what_it_leaves() {
        let mib = |count: u64| (count << 20).to_string();
        let (root, own) = service(&[("slice/service/memory.max", "max\n"), ("slice/service/memory.current", "1")]);
        assert_eq!(own.memory_limits().count(), 0);
        for (name, text) in [
            ("slice/service/node/memory.max", mib(900)),
            ("slice/service/node/memory.current", mib(100)),
            ("slice/memory.max", mib(2000)),
            ("slice/memory.high", mib(1000)),
            ("slice/memory.current", mib(700)),
            ("slice/memory.stat", format!("anon 1\ninactive_file {}\nactive_file {}\n", mib(50), mib(25))),
        ] {
            fs::write(root.path().join(name), text).unwrap();
        }
        let found: Vec<_> = own.memory_limits().map(|limit| (limit.limit_mib, limit.left_mib)).collect();
        assert_eq!(found, [(900, 800), (1000, 375)]);
    }
}
