//! The node's own cgroup, which holds one for each VM. Nothing is ever written to a group that the node did not make.

use std::{
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use hotbed_images::{Context, files};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use sha2::{Digest, Sha256};

use super::{
    group,
    hierarchy::{CPU, Cgroup, MEMORY, PIDS, Place},
};
use crate::Error;

/// Lists the groups that may exist, since the next start may be from another place.
const LIST: &str = "run/cgroups.json";

pub(super) struct Home {
    /// It tells the nodes of one host apart.
    name: String,
    list: PathBuf,
    /// One for each hierarchy. Empty if the VMs get no cgroups.
    present: Vec<Cgroup>,
    /// Those of earlier starts, which adopted VMs stay in.
    earlier: Vec<Cgroup>,
}

impl Home {
    pub(super) fn of(data_dir: &Path) -> Result<Self, Error> {
        // Nodes in containers may all have one path.
        let inode = fs::metadata(data_dir).context("find", data_dir)?.ino();
        let hash = Sha256::new_with_prefix(data_dir.as_os_str().as_encoded_bytes()).chain_update(inode.to_le_bytes());
        let (name, list) = (format!("hotbed-{}", hex::encode(&hash.finalize()[..6])), data_dir.join(LIST));
        let mut earlier: Vec<Cgroup> =
            fs::read(&list).ok().and_then(|text| serde_json::from_slice(&text).ok()).unwrap_or_default();
        // A copy of another node's data directory lists that node's groups.
        earlier.retain(|group| group.path.ends_with(&name) && group.path.is_dir());
        Ok(Self { name, list, present: Vec::new(), earlier })
    }

    pub(super) fn make(&mut self, places: &[Place]) -> Result<(), Error> {
        let groups: Vec<_> = places.iter().map(|place| place.parent.child(&self.name)).collect();
        self.earlier.retain(|group| !groups.contains(group));
        self.earlier.extend(groups.iter().cloned());
        let text = serde_json::json!(self.earlier).to_string();
        if fs::read_to_string(&self.list).ok().as_ref() != Some(&text) {
            fs::write(&self.list, text).context("write", &self.list)?;
        }
        places
            .iter()
            .zip(&groups)
            .try_for_each(|(place, group)| set_up(group, &place.passed))
            .inspect_err(|_| self.close())?;
        self.earlier.retain(|group| !groups.contains(group));
        self.present = groups;
        Ok(())
    }

    pub(super) fn groups(&self) -> &[Cgroup] {
        &self.present
    }

    /// The groups that a new VM is to have.
    pub(super) fn for_new(&self, id: &str) -> Vec<Cgroup> {
        self.present.iter().map(|group| group.child(id)).collect()
    }

    /// The groups that a VM has.
    pub(super) fn for_old(&self, id: &str) -> Vec<Cgroup> {
        self.all().map(|group| group.child(id)).filter(|group| group.path.is_dir()).collect()
    }

    pub(super) fn sweep(&self, is_wanted: impl Fn(&Path) -> bool) {
        for home in self.all() {
            let entries = files::entries(&home.path).unwrap_or_default();
            let ids = entries.iter().filter(|path| path.is_dir()).filter_map(|path| path.file_name());
            for group in ids.filter(|id| !is_wanted(id.as_ref())).map(|id| home.child(id)) {
                kill_members(&group);
                group::remove(&group);
            }
        }
        self.earlier.iter().for_each(|group| drop(fs::remove_dir(&group.path)));
    }

    /// The kernel refuses to remove a group that has others in it.
    pub(super) fn close(&self) {
        self.all().for_each(|group| drop(fs::remove_dir(&group.path)));
    }

    fn all(&self) -> impl Iterator<Item = &Cgroup> {
        self.present.iter().chain(&self.earlier)
    }
}

/// Makes the group, with the tightest limits of those that it is not below although the node is.
fn set_up(group: &Cgroup, passed: &[Cgroup]) -> Result<(), Error> {
    match fs::create_dir(&group.path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
        made => made.context("create", &group.path)?,
    }
    if !group.v2 {
        return Ok(());
    }
    group.write("cgroup.subtree_control", group.enabling())?;
    for (controller, file) in [(MEMORY, "memory.max"), (MEMORY, "memory.high"), (PIDS, "pids.max"), (CPU, "cpu.max")] {
        if group.has(controller) {
            group.write(file, tightest(passed.iter().filter_map(|it| it.read(file))))?;
        }
    }
    Ok(())
}

/// Of limits that are `max`, a number, or either of them and then the period that it is for.
fn tightest(limits: impl Iterator<Item = String>) -> String {
    let measured = limits.filter_map(|limit| {
        let mut numbers = limit.split_whitespace().map(|word| word.parse::<f64>().ok());
        Some((numbers.next()?? / numbers.next().flatten().unwrap_or(1.0), limit))
    });
    measured.min_by(|a, b| a.0.total_cmp(&b.0)).map_or_else(|| "max".into(), |(_, limit)| limit)
}

fn kill_members(group: &Cgroup) {
    let members = || -> Vec<Pid> {
        let text = group.read("cgroup.procs").unwrap_or_default();
        text.lines().filter_map(|line| Pid::from_raw(line.parse().ok()?)).collect()
    };
    for pid in members() {
        // The pid may have gone to another process before it was opened.
        if let Ok(process) = pidfd_open(pid, PidfdFlags::empty())
            && members().contains(&pid)
        {
            let _ = pidfd_send_signal(process, Signal::KILL);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_of_the_passed_groups_limits_is_taken_over() {
        let of = |limits: &[&str]| tightest(limits.iter().map(ToString::to_string));
        assert_eq!(of(&["max\n", "4096\n", "8192\n"]), "4096\n");
        assert_eq!(of(&["50000 10000\n", "max 100000\n", "200000 100000\n"]), "200000 100000\n");
        assert_eq!(of(&["max 100000\n"]), "max");
    }
}
