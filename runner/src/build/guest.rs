//! A VM of a build, which has its seat on the node as a sandbox does.

use std::{pin::pin, time::Duration};

use hotbed_images::snapshot::Platform;
use hotbed_protocol::{guest::CONTROL_VERSION, network::Egress, node::Resources};

use super::Job;
use crate::{
    admission::{Arrival, Seat},
    error::{Doing, Error, longer},
    library::{Disk, Image},
    pressure::Phase,
    vm::{Urgency, Vm},
};

pub(super) struct Guest {
    pub(super) vm: Vm,
    seat: Seat,
}

/// Disks to boot from.
pub(super) fn unbooted(job: &Job, resources: Resources, disks: Vec<Disk>) -> Image {
    let (platform, (memory, state)): (Platform, _) = (job.node.launcher.platforms.current(&[]), Default::default());
    Image { platform, control_version: CONTROL_VERSION, resources, memory, disks, state }
}

/// Waits until the node has room for a VM.
pub(super) async fn seat(job: &Job, resources: Resources) -> Result<Seat, Error> {
    let mut pause = Duration::ZERO;
    loop {
        match job.node.admit(resources, Arrival::New) {
            Err(Error::Full(reason)) if pause.is_zero() => {
                job.log.info(&format!("Waiting for room on the node: {reason}")).await
            }
            Err(Error::Full(_)) => {}
            other => return other,
        }
        pause = longer(pause);
        tokio::time::sleep(pause).await;
    }
}

impl Guest {
    /// Starts a VM as soon as the node has room for it.
    pub(super) async fn start(job: &Job, image: &Image, is_builder: bool) -> Result<Self, Error> {
        let (node, seat) = (&job.node, seat(job, image.resources).await?);
        let vm = if is_builder {
            node.launcher.launch_builder(image).await?
        } else {
            node.launcher.launch(image, Urgency::Now).await?
        };
        seat.account.attach(vm.process.pid(), vm.block_devices(), false);
        seat.account.enter(Phase::Running);
        vm.envd.slot().open_egress(&Egress::default()).await.doing("give the build its network")?;
        Ok(Self { vm, seat })
    }

    /// Waits for work that needs the guest, and meanwhile stops the guest whenever the node has no memory for it.
    pub(super) async fn attend<T>(&mut self, work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        let (mut work, account, mut phase) = (pin!(work), &self.seat.account, Phase::Running);
        loop {
            let told = tokio::select! {
                outcome = &mut work, if phase == Phase::Running => return outcome,
                _ = self.vm.process.exited() => {
                    return Err(Error::Build(format!("the build's VM ended: {}", self.vm.cause_of_end().await)));
                }
                told = account.other_than(phase) => told,
            };
            match told {
                Phase::Held => self.vm.machine.pause().await?,
                Phase::Running => self.vm.machine.resume().await?,
                // It will be gone before long, with all that it has cached.
                Phase::Reclaiming => {
                    account.reclaimed();
                    self.vm.machine.resume().await?;
                }
                _ => return Err(Error::Build("the node ran out of memory, and a build gives way to sandboxes".into())),
            }
            phase = if told == Phase::Held { told } else { Phase::Running };
        }
    }
}
