//! One warm VM: restored, rehearsed and paused.

use std::{collections::BTreeMap, sync::Arc};

use hotbed_images::snapshot::Purpose;
use hotbed_protocol::{
    SandboxId,
    guest::{Identity, Request},
};

use crate::{
    Error,
    function::Revived,
    library::Stored,
    node::Node,
    pressure::Probe,
    vm::{Launcher, Urgency, Vm, step},
};

/// How many times as long as a freeze the guest of a user's snapshot may take over its rehearsal.
const USERS_REHEARSAL: u32 = 6;

/// A paused VM that nobody owns yet.
pub(crate) struct WarmVm {
    pub(crate) vm: Vm,
    pub(super) probe: Arc<Probe>,
    /// Set for a function, whose VM has its identity already.
    pub(crate) program: Option<Revived>,
}

impl WarmVm {
    /// Restores a snapshot, and takes it through a claim, a command and a freeze, so that the real ones find their
    /// pages mapped and, under emulation, their code translated.
    pub(super) async fn prepare(node: &Arc<Node>, snapshot: &Arc<Stored>) -> Result<Self, Error> {
        crate::build::make_runnable(node, snapshot).await?;
        let mut vm = node.launcher.launch(&snapshot.image().await?, Urgency::Background).await?;
        let program = match snapshot.purpose.program() {
            Some(_) => Some(Revived::warm(node, snapshot, &mut vm).await?),
            None => Self::rehearse(&node.launcher, snapshot, &mut vm).await.map(|()| None)?,
        };
        vm.promote()?;
        Ok(Self { probe: Arc::new(Probe::new(vm.process.pid())), vm, program })
    }

    async fn rehearse(launcher: &Launcher, snapshot: &Stored, vm: &mut Vm) -> Result<(), Error> {
        let is_builtin = matches!(snapshot.purpose, Purpose::Builtin { .. });
        let rehearsal = async {
            vm.machine.resume().await?;
            vm.envd.adopt(&stand_in(), true).await?;
            if is_builtin {
                vm.envd.use_terminal().await?;
                vm.envd.run(&["-l", "-c", "echo rehearsal"], || ()).await?;
            } else {
                // A user's profile could do anything, and their guest need not have a bash that works.
                let _ = vm.envd.run(&["-c", "echo rehearsal"], || ()).await;
            }
            vm.envd.call(&Request::Freeze).await?;
            vm.envd.call(&Request::Thaw { now: jiff::Timestamp::now() }).await?;
            // A second time, since a claim also clears what the rehearsal left, and follows a pause.
            vm.machine.pause().await?;
            vm.machine.resume().await?;
            vm.envd.adopt(&stand_in(), true).await?;
            vm.envd.call(&Request::Ping).await?;
            vm.machine.pause().await
        };
        let limit = if is_builtin { launcher.patience } else { launcher.freeze_limit * USERS_REHEARSAL };
        step(&vm.process, limit, "warming the VM", rehearsal).await
    }

    /// Continues the VM and gives it its identity. After a failure it is gone.
    pub(crate) async fn claim(mut self, identity: &Identity) -> Result<Vm, Error> {
        self.vm.claim(identity).await.map(|()| self.vm)
    }
}

/// The identity of a rehearsal.
pub(crate) fn stand_in() -> Identity {
    Identity {
        sandbox_id: SandboxId::random(),
        template_id: "rehearsal".into(),
        env: BTreeMap::new(),
        default_user: "user".into(),
        default_workdir: None,
    }
}
