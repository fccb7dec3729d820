//! The bare VMM's restore, which benchmarks compare a create or a resume with.

use std::{fs::Permissions, os::unix::fs::PermissionsExt, sync::Arc};

use hotbed_images::Context;
use hotbed_protocol::node::Baseline;
use tempfile::NamedTempFile;

use crate::{
    error::{Error, apart},
    library::{Image, ids},
    pool::stand_in,
    vm::{Launcher, step},
};

/// An image's memory as one plain file.
pub(crate) async fn flatten(launcher: &Arc<Launcher>, image: &Image) -> Result<NamedTempFile, Error> {
    if image.memory.is_empty() {
        return Err(Error::Unsupported("a snapshot without memory is booted, and has no restore to time".into()));
    }
    let (layers, memory, size) =
        (launcher.layers.clone(), ids(&image.memory), u64::from(image.resources.memory_mib) << 20);
    let flat = apart(move || {
        let flat = layers.dir.scratch_file()?;
        layers.dir.stack(&memory, size)?.flatten(flat.path())?;
        // For the jail's user, and QEMU opens it for writing. The folder keeps everybody else out.
        flat.as_file().set_permissions(Permissions::from_mode(0o666)).context("share", &flat).map(|()| flat)
    });
    flat.await
}

/// Restores an image once from a flat file, runs a command in it, and ends it.
pub(crate) async fn measure(launcher: &Arc<Launcher>, image: Image) -> Result<Baseline, Error> {
    let flat = flatten(launcher, &image).await?;
    let mut vm = launcher.launch_flat(&image, flat.path()).await?;
    let elapsed_us = || vm.since.elapsed().as_micros() as u64;
    let run = async {
        vm.machine.resume().await?;
        vm.envd.wait_until_up().await?;
        let (restore_us, mut first_output_us) = (elapsed_us(), None);
        // A snapshot is frozen, and runs no command before this.
        vm.envd.adopt(&stand_in(), false).await?;
        vm.envd.run(&["-l", "-c", "echo ready"], || first_output_us = first_output_us.or(Some(elapsed_us()))).await?;
        let first_output_us = first_output_us.ok_or_else(|| Error::Envd("the command printed nothing".into()))?;
        Ok(Baseline { restore_us, first_output_us })
    };
    let baseline = step(&vm.process, launcher.patience, "the baseline", run).await?;
    vm.process.kill().await;
    Ok(baseline)
}
