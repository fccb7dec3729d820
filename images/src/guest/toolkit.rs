//! What a build adds to every image: a static BusyBox, and the modules of the guest's kernel.

use std::{fs::File, path::Path};

use super::{
    Progress,
    tool::{command, run},
};
use crate::{Context, Error, files};

/// Writes the archive `out` from the one package in the folder `shell` and from the folder `modules`. The same packages
/// give the same bytes, so nodes agree on what they have cached.
pub(super) fn pack(shell: &Path, modules: &Path, out: &Path, progress: &dyn Progress) -> Result<(), Error> {
    let deb = files::entries(shell)?.pop().ok_or_else(|| Error::damaged(shell, "it is empty"))?;
    let unpacked = shell.join("unpacked");
    run(command("dpkg-deb").arg("-x").arg(deb).arg(&unpacked), progress)?;

    let mut archive = tar::Builder::new(File::create(out).context("create", out)?);
    archive.mode(tar::HeaderMode::Deterministic);
    archive.follow_symlinks(false);
    archive.sparse(false);
    let mut waiting = vec![
        (modules.to_owned(), "modules".into()),
        (unpacked.join("usr/share/doc/busybox-static/copyright"), "busybox.copyright".into()),
        (unpacked.join("usr/bin/busybox"), Path::new("busybox").to_owned()),
    ];
    while let Some((path, name)) = waiting.pop() {
        archive.append_path_with_name(&path, &name).context("pack", &path)?;
        if path.is_dir() && !path.is_symlink() {
            let mut entries = files::entries(&path)?;
            entries.sort();
            let named = |entry: std::path::PathBuf| (entry.clone(), name.join(entry.file_name().unwrap_or_default()));
            waiting.extend(entries.into_iter().rev().map(named));
        }
    }
    archive.finish().context("write", out)
}
