//! How a sandbox's task begins with a VM that an earlier runner left. Each waits for its own VMM alone.

use std::time::Duration;

use hotbed_protocol::node::EndReason;

use super::{
    note::Doing,
    paused::Hold,
    task::{Next, Task},
};
use crate::{error::longer, vm::Inherited};

impl Task {
    pub(super) async fn adopt(&mut self, inherited: Inherited, doing: Doing) -> Next {
        self.exit = Some(Box::pin(inherited.process.exited()));
        let mut vm = match self.wait_for_vmm(inherited.connect()).await {
            Some(Some(machine)) => Box::new(inherited.into_vm(machine)),
            Some(None) => return Next::End(EndReason::Lost("its guest or its VMM stopped".into())),
            None => {
                inherited.leave();
                return self.leave_unsaved();
            }
        };
        self.follow(&vm);
        self.connect(&vm, doing).await;
        let pause = match doing {
            Doing::Running { deadline } => return Next::Run(vm, deadline),
            Doing::Paused(pause) => pause,
        };
        let stop = async {
            let mut backoff = Duration::ZERO;
            while vm.stop().await.is_err() && vm.process.is_alive() {
                backoff = longer(backoff);
                tokio::time::sleep(backoff).await;
            }
        };
        if self.wait_for_vmm(stop).await.is_none() {
            vm.leave();
            return self.leave_unsaved();
        }
        vm.allow_overdraft(true).await;
        Next::Pause(pause, Hold::lingering(vm, Duration::ZERO))
    }
}
