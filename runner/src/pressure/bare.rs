//! Idle VMs under the bare VMM, which the density benchmark compares sandboxes with.

use std::{path::Path, sync::Arc, time::Duration};

use futures_util::{Stream, stream};
use rustix::process::Pid;

use super::start_mib;
use crate::{
    Error, baseline,
    library::Image,
    node::Node,
    pool::stand_in,
    vm::{Vm, step},
};

/// How long the VMs are kept for a caller that has gone without a word.
const LONGEST_HOLD: Duration = Duration::from_secs(3600);

/// Starts the VMs one by one as the stream is read, and keeps them until it is dropped.
pub(super) async fn hold(
    node: Arc<Node>,
    image: Image,
    count: u32,
) -> Result<impl Stream<Item = Result<Pid, Error>>, Error> {
    let flat = baseline::flatten(&node.launcher, &image).await?;
    Ok(stream::unfold((node, image, flat, count, Vec::new()), async |(node, image, flat, left, mut vms)| {
        if left == 0 {
            node.stopping.run_until_cancelled(tokio::time::sleep(LONGEST_HOLD)).await;
            return None;
        }
        let pid = start(&node, &image, flat.path()).await.map(|vm| {
            let pid = vm.process.pid();
            vms.push(vm);
            pid
        });
        let left = if pid.is_ok() { left - 1 } else { 0 };
        Some((pid, (node, image, flat, left, vms)))
    }))
}

async fn start(node: &Node, image: &Image, memory: &Path) -> Result<Vm, Error> {
    let _promise = node.admission.memory.promise(start_mib(image.resources, node.host.emulated), false, node)?;
    let mut vm = node.launcher.launch_flat(image, memory).await?;
    let run = async {
        vm.machine.resume().await?;
        vm.envd.adopt(&stand_in(), false).await?;
        vm.envd.run(&["-l", "-c", "echo ready"], || ()).await
    };
    step(&vm.process, node.launcher.patience, "the baseline", run).await.map(|()| vm)
}
