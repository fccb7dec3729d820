//! A function's program in a VM that has been restored: it is given an identity, followed, and told of the restore.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use hotbed_protocol::{SandboxId, function::Program, guest::Identity, network::Egress};
use tokio_util::task::AbortOnDropHandle;

use super::{Link, PROGRAM_TAG};
use crate::{
    envd::{Envd, Heard},
    error::{Doing, Error, describe},
    library::Stored,
    lines::{Lines, tidy},
    node::Node,
    pool::stand_in,
    vm::{Urgency, Vm},
};

/// How long the hook after a restore, or a warm-up request, may take.
const HOOK_LIMIT: Duration = Duration::from_secs(120);

pub(crate) struct Revived {
    pub(super) id: SandboxId,
    pub(super) link: Arc<Link>,
    /// How the program ended.
    end: Arc<OnceLock<String>>,
    _following: AbortOnDropHandle<()>,
}

impl Revived {
    /// Readies a VM that has just been restored, for a request that waits.
    pub(super) async fn cold(node: &Node, snapshot: &Stored, vm: &mut Vm) -> Result<Self, Error> {
        let unfit = || Error::Unsupported(format!("snapshot {} is no function's", snapshot.id));
        let (program, id) = (snapshot.purpose.program().ok_or_else(unfit)?, SandboxId::random());
        let (logbook, names) = (node.functions.logbook.clone(), (snapshot.id.clone(), id.clone()));
        let revived = Self::adopt(vm, id, program, move |line| logbook.output(&names.0, &names.1, line)).await?;
        revived.unless_it_ends(vm, revived.link.after_restore(HOOK_LIMIT)).await?;
        Ok(revived)
    }

    /// Readies one for the pool, and stops it. What a claim and a request do has then been done once, so that they find
    /// their pages mapped and, under emulation, their code translated.
    pub(crate) async fn warm(node: &Node, snapshot: &Stored, vm: &mut Vm) -> Result<Self, Error> {
        let warm = async {
            let revived = Self::cold(node, snapshot, vm).await?;
            vm.halt(false).await?;
            vm.carry_on().await?;
            revived.unless_it_ends(vm, revived.link.warm_up(HOOK_LIMIT)).await?;
            revived.link.rest();
            vm.halt(false).await.map(|()| revived)
        };
        let outcome = warm.await;
        if let Err(Error::Program(cause)) = &outcome {
            node.functions.logbook.remark(&snapshot.id, None, &format!("No warm VM could be made: {cause}"));
        }
        outcome
    }

    /// Takes a new snapshot through a restore, its hook and its warm-up request. `hear` gets its output, for which a
    /// failure waits `last_words`.
    pub(crate) async fn try_out(
        node: &Node,
        snapshot: &Arc<Stored>,
        program: &Program,
        hear: impl Fn(String) + Send + 'static,
        last_words: Duration,
    ) -> Result<(), Error> {
        let mut vm = node.launcher.launch(&snapshot.image().await?, Urgency::Now).await?;
        let revived = Self::adopt(&mut vm, SandboxId::random(), program, hear).await?;
        let hooks = async {
            revived.link.after_restore(HOOK_LIMIT).await?;
            revived.link.warm_up(HOOK_LIMIT).await
        };
        let outcome = revived.unless_it_ends(&vm, hooks).await;
        if outcome.is_err() {
            tokio::time::sleep(last_words).await;
        }
        outcome
    }

    /// Waits until the program or its VM ends, and says how.
    pub(super) async fn ended(&self, vm: &Vm) -> String {
        tokio::select! {
            biased;
            () = vm.ended() => vm.cause_of_end().await,
            () = self.link.cut.cancelled() => self.end.get().cloned().unwrap_or_default(),
        }
    }

    async fn adopt(
        vm: &mut Vm,
        id: SandboxId,
        program: &Program,
        hear: impl Fn(String) + Send + 'static,
    ) -> Result<Self, Error> {
        vm.envd.slot().open_egress(&Egress::default()).await.doing("give the instance its network")?;
        vm.claim(&Identity { sandbox_id: id.clone(), template_id: "function".into(), ..stand_in() }).await?;
        let (link, end) = (Arc::new(Link::new(vm.envd.clone(), program.clone())), Arc::<OnceLock<_>>::default());
        let (envd, cut, told) = (vm.envd.clone(), link.cut.clone(), end.clone());
        let following = tokio::spawn(async move {
            let cause = follow(&envd, hear).await;
            told.get_or_init(|| cause.unwrap_or_else(|error| format!("its output broke off: {}", describe(&error))));
            cut.cancel();
        });
        Ok(Self { id, link, end, _following: AbortOnDropHandle::new(following) })
    }

    async fn unless_it_ends(&self, vm: &Vm, work: impl Future<Output = Result<(), Error>>) -> Result<(), Error> {
        tokio::select! {
            biased;
            cause = self.ended(vm) => Err(Error::Program(format!("{cause}, just after its restore"))),
            outcome = work => outcome,
        }
    }
}

/// Passes on the program's output, and says how it ended.
async fn follow(envd: &Envd, hear: impl Fn(String)) -> Result<String, Error> {
    let (mut command, mut lines) = (envd.attach(PROGRAM_TAG).await?, Lines::default());
    loop {
        match command.next().await? {
            Heard::Output(bytes) => lines.push(&bytes).into_iter().for_each(&hear),
            Heard::End(end) => {
                lines.rest().into_iter().for_each(&hear);
                return Ok(format!("the program ended, with {}", tidy(&end.status)));
            }
        }
    }
}
