//! All that a jailed QEMU can see: its own program, the host's libraries, and its VM's files.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    os::unix::fs::{chown, symlink},
    path::{Path, PathBuf},
};

use hotbed_images::{Context, Error};

use crate::vmm::{
    INITRAMFS, KERNEL, MEMORY, Origin, Spec, disk_names,
    jail::{Access, Jail, MAX_STATE, STAGING},
};

/// Where libraries, QEMU's modules and its firmware are, below the system's prefixes and the program's own.
const FOLDERS: [&str; 4] = ["lib", "lib64", "share/qemu", "share/seabios"];
const LIBRARY_CACHE: &str = "/etc/ld.so.cache";
const TUN: &str = "/dev/net/tun";

/// Gives the calling thread a mount namespace with the jail in it, and returns the jail's root.
pub(super) fn lay_out(program: &Path, spec: &Spec) -> Result<PathBuf, Error> {
    let jail = Jail { root: spec.dir.join("root"), uid: spec.uid };
    jail.enter_mount_namespace()?;
    jail.mount_memory("", MAX_STATE)?;
    // A QEMU that is not the system's finds its libraries and its firmware through this link.
    let own = jail.root.join("proc/self");
    fs::create_dir_all(&own)
        .and_then(|()| symlink(program, own.join("exe")))
        .and_then(|()| fs::create_dir(jail.root.join(STAGING)))
        .context("write in", &jail.root)?;

    let prefixes = [Path::new("/"), Path::new("/usr")].into_iter().chain(program.ancestors().nth(2));
    let mut shared: BTreeSet<_> = prefixes.flat_map(|prefix| FOLDERS.map(|folder| prefix.join(folder))).collect();
    shared.extend([LIBRARY_CACHE.into(), program.to_owned()]);
    shared.iter().filter(|path| path.exists()).try_for_each(|path| jail.share(path, path, Access::Read))?;
    jail.share(TUN.as_ref(), TUN, Access::Write)?;
    spec.disks.iter().enumerate().try_for_each(|(disk, path)| jail.share(path, disk_names(disk).0, Access::Write))?;

    // QEMU opens the memory for writing, although it maps it privately.
    match &spec.origin {
        Origin::Restore { memory, .. } => jail.share(memory, MEMORY, Access::Write)?,
        Origin::Boot(boot) => {
            for (name, bytes) in [(KERNEL, &boot.kernel), (INITRAMFS, &boot.initramfs)] {
                let path = spec.dir.join(name);
                fs::write(&path, bytes).context("write", &path)?;
                jail.share(&path, name, Access::Read)?;
            }
            let memory = spec.dir.join(MEMORY);
            File::create(&memory)
                .and_then(|file| file.set_len(u64::from(spec.resources.memory_mib) << 20))
                .and_then(|()| chown(&memory, Some(spec.uid), Some(spec.uid)))
                .context("create", &memory)?;
            jail.share(&memory, MEMORY, Access::Write)?;
        }
    }
    Ok(jail.root)
}
