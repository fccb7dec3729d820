//! The Firecracker releases that a node has run. Captured memory needs the one that captured it, so a copy of each is kept.

use std::{fs, path::Path};

use hotbed_images::{Context, files};

use super::find_firecracker;
use crate::{
    error::{Error, describe},
    vmm::{Version, firecracker::Firecracker},
};

/// Has a folder for each major and minor version, in the data directory.
const KEPT: &str = "vmms";

/// Keeps a copy of `current`, and gives the other releases that have been kept.
pub(super) fn keep(current: &Firecracker, data_dir: &Path) -> Result<Vec<Firecracker>, Error> {
    let (dir, Version(major, minor, _)) = (data_dir.join(KEPT), current.version);
    let own = dir.join(format!("firecracker-{major}.{minor}"));
    let has_copy = find_firecracker(&own.join("firecracker")).is_ok_and(|kept| kept.version >= current.version);
    // A full disk must not keep the node from starting.
    if !has_copy && let Err(error) = copy(current, &dir, &own) {
        tracing::warn!("cannot keep a copy of Firecracker {}: {}", current.version, describe(&error));
    }
    let others = files::entries(&dir)?.into_iter().filter(|folder| *folder != own);
    Ok(others.filter_map(|folder| find_firecracker(&folder.join("firecracker")).ok()).collect())
}

fn copy(release: &Firecracker, dir: &Path, folder: &Path) -> Result<(), hotbed_images::Error> {
    files::create_private_dir(dir)?;
    let staging = tempfile::tempdir_in(dir).context("create a folder in", dir)?;
    for (program, name) in [(&release.program, "firecracker"), (&release.jailer, "jailer")] {
        let copy = staging.path().join(name);
        fs::copy(program, &copy).context("copy", program)?;
        files::sync(&copy)?;
    }
    files::remove(folder)?;
    fs::rename(staging.path(), folder).context("create", folder)?;
    files::sync(dir)
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    /// Installs programs that only tell their version. A shell writes them, since a file that this process has had open
    /// for writing cannot be run while another test is between fork and exec.
    fn install(dir: &Path, version: &str) -> Firecracker {
        let script =
            format!("for it in firecracker jailer; do printf '#!/bin/sh\necho v{version}' >$it; chmod +x $it; done");
        assert!(Command::new("sh").args(["-c", &script]).current_dir(dir).status().unwrap().success());
        find_firecracker(&dir.join("firecracker")).unwrap()
    }

    #[test]
    fn a_release_that_was_replaced_in_place_is_still_there_at_its_newest_patch() {
        let (programs, data_dir) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        for version in ["1.12.0", "1.12.1"] {
            assert!(keep(&install(programs.path(), version), data_dir.path()).unwrap().is_empty());
        }
        let kept = keep(&install(programs.path(), "1.16.1"), data_dir.path()).unwrap();
        assert_eq!(Vec::from_iter(kept.iter().map(|release| release.version)), [Version(1, 12, 1)]);
    }
}
