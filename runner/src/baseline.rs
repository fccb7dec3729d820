//! The bare VMM's restore, which benchmarks compare a create with.

use std::sync::Arc;

use hotbed_images::snapshot::Snapshot;
use hotbed_protocol::node::Baseline;

use crate::{
    Error,
    vm::{Launcher, Source, Urgency, starting},
};

/// Restores a snapshot once, runs a command in it, and ends it.
pub(crate) async fn measure(launcher: &Arc<Launcher>, snapshot: Arc<Snapshot>) -> Result<Baseline, Error> {
    let mut vm = launcher.launch(Source::Snapshot(snapshot), Urgency::Now).await?;
    let elapsed_us = || vm.spawned.elapsed().as_micros() as u64;
    let run = async {
        vm.machine.resume().await?;
        vm.envd.wait_until_up().await?;
        let (restore_us, mut first_output_us) = (elapsed_us(), None);
        // A snapshot is frozen, and runs no command before this.
        vm.envd.adopt(crate::pool::stand_in(), false).await?;
        vm.envd.run("echo ready", || first_output_us = first_output_us.or(Some(elapsed_us()))).await?;
        let first_output_us = first_output_us.ok_or_else(|| Error::Envd("the command printed nothing".into()))?;
        Ok(Baseline { restore_us, first_output_us })
    };
    let baseline = starting(&vm.process, launcher.patience, "the baseline", run).await?;
    vm.process.kill().await;
    Ok(baseline)
}
