//! The bare VMM's restore and capture, which benchmarks compare a create, a resume or a fork with.

use std::{
    fs::Permissions,
    os::unix::fs::{MetadataExt, PermissionsExt},
    sync::Arc,
    time::Instant,
};

use hotbed_images::Context;
use hotbed_protocol::node::{Baseline, Capture};
use tempfile::NamedTempFile;

use crate::{
    error::{Doing, Error, apart},
    library::{Image, ids},
    pool::stand_in,
    vm::{Launcher, step},
    vmm::DumpTo,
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

/// Restores an image once from a flat file, has it write to its RAM, times a dump of what has changed, and ends it.
pub(crate) async fn capture(launcher: &Arc<Launcher>, image: Image, dirty_mib: u32) -> Result<Capture, Error> {
    let flat = flatten(launcher, &image).await?;
    let mut vm = launcher.launch_flat(&image, flat.path()).await?;
    let write = format!("dd bs=1M iflag=fullblock status=none if=/dev/urandom of=/dev/shm/dirty count={dirty_mib}");
    let run = async {
        vm.machine.resume().await?;
        vm.envd.adopt(&stand_in(), false).await?;
        vm.envd.run(&["-c", &write], || ()).await?;
        let stop = Instant::now();
        vm.machine.pause().await?;
        let dump = vm.machine.dump(DumpTo::Memory, false).await?;
        vm.machine.resume().await?;
        let stopped_us = stop.elapsed().as_micros() as u64;
        Ok(Capture {
            stopped_us,
            memory_bytes: dump.memory.metadata().doing("look at a dump of memory")?.blocks() * 512,
        })
    };
    let capture = step(&vm.process, launcher.patience, "the baseline", run).await?;
    vm.process.kill().await;
    Ok(capture)
}
