//! The root filesystem of the `base` template.

use std::{ffi::OsStr, fs, path::Path};

use hotbed_protocol::LayerId;

use super::{
    BLANK_MIB, KEYRING, Progress, Recipe,
    tool::{command, run},
};
use crate::{Context, Error, files, layer::LayerDir};

pub(super) const SUITE: &str = "trixie";
pub(super) const PACKAGES: &str = "ca-certificates curl git iproute2 kmod less netbase procps python-is-python3 python3 \
                                   python3-pip python3-venv sudo unzip xz-utils";
pub(super) const SETUP: &str = include_str!("setup.sh");

/// Installs the system in `tree`, and leaves the kernel's package in the folder `kernel` and BusyBox's in `shell`.
pub(super) fn install(
    recipe: &Recipe,
    tree: &Path,
    kernel: &Path,
    shell: &Path,
    progress: &dyn Progress,
) -> Result<(), Error> {
    [kernel, shell].into_iter().try_for_each(files::create_private_dir)?;
    let setup = kernel.with_file_name("setup.sh");
    fs::write(&setup, SETUP).context("write", &setup)?;
    let packages = PACKAGES.split(' ').chain(recipe.packages.iter().map(String::as_str));
    let mut mmdebstrap = command("mmdebstrap");
    mmdebstrap
        // In a mount namespace of its own, so that an interrupted build leaves no mount on the host.
        .args(["--mode=unshare", "--variant=minbase", "--architectures=amd64", "--format=directory", "--verbose"])
        .arg(format!("--keyring={KEYRING}"))
        .args(packages.map(|package| format!("--include={package}")))
        .args(["--dpkgopt=path-exclude=/usr/share/man/*", "--dpkgopt=path-exclude=/usr/share/locale/*/*"])
        .args(["--dpkgopt=path-exclude=/usr/share/doc/*", "--dpkgopt=path-include=/usr/share/doc/*/copyright"])
        .arg(r#"--customize-hook=sh "$SETUP" "$1""#)
        .env("SETUP", &setup)
        .env("KERNEL_DIR", kernel)
        .env("SHELL_DIR", shell)
        .args(["--", SUITE])
        .arg(tree)
        .args(&recipe.mirror);
    run(&mut mmdebstrap, progress)
}

/// Puts the kernel's modules where `modprobe` in the guest looks for them.
pub(super) fn add_modules(modules: &Path, tree: &Path, progress: &dyn Progress) -> Result<(), Error> {
    run(command("cp").arg("-a").arg(modules).arg(tree.join("usr/lib")), progress)
}

/// Writes `tree` as an ext4 filesystem of `size` bytes, and commits that as a layer.
pub(super) fn to_layer(tree: &Path, size: u64, layers: &LayerDir, progress: &dyn Progress) -> Result<LayerId, Error> {
    format(&["-d".as_ref(), tree.as_ref()], size, layers, progress)
}

/// Commits an empty ext4 filesystem that a guest can grow to any size.
pub(super) fn blank_layer(layers: &LayerDir, progress: &dyn Progress) -> Result<LayerId, Error> {
    let options = ["-T", "default", "-i", "16384", "-O", "meta_bg,^resize_inode"].map(OsStr::new);
    format(&options, u64::from(BLANK_MIB) << 20, layers, progress)
}

fn format(options: &[&OsStr], size: u64, layers: &LayerDir, progress: &dyn Progress) -> Result<LayerId, Error> {
    let image = layers.scratch_file()?;
    image.as_file().set_len(size).context("size", &image)?;
    let mut mke2fs = command("mke2fs");
    // The file is all holes, which read as zeros, so the tables and the journal need no clearing.
    mke2fs.args(["-t", "ext4", "-b", "4096", "-I", "256", "-m", "0", "-F", "-J", "size=32"]);
    mke2fs.args(["-E", "lazy_itable_init=1,lazy_journal_init=1,nodiscard"]).args(options).arg(image.path());
    run(&mut mke2fs, progress)?;
    let layer = layers.import(image.as_file())?;
    layers.commit(&layer)?;
    Ok(layer)
}
