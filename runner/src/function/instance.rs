//! The task that owns one instance's VM.

use std::{sync::Arc, time::Duration};

use hotbed_protocol::{ErrorKind, SnapshotId, function::Start};
use tokio::{sync::Notify, time::sleep};

use super::{
    Revived,
    link::KEEP_IDLE,
    roster::{Number, Phase},
    service::Service,
};
use crate::{
    admission::{Arrival, Seat},
    error::{Error, describe},
    library::Stored,
    node::Node,
    pressure,
    vm::{Urgency, Vm},
    working_set,
};

/// How long requests may go on once the node is stopping.
const DRAIN: Duration = Duration::from_secs(10);
/// How long the VM of an instance that has served stays, so that its last output arrives.
const LAST_WORDS: Duration = Duration::from_millis(100);

struct Instance {
    vm: Vm,
    program: Revived,
    seat: Seat,
}

pub(super) async fn live(
    node: Arc<Node>,
    service: Arc<Service>,
    snapshot: SnapshotId,
    number: Number,
    changed: Arc<Notify>,
) {
    let logbook = &node.functions.logbook;
    let life = async {
        let (mut instance, start) = start(&node, &snapshot).await?;
        logbook.count(&snapshot, |tally| {
            *if start == Start::Pool { &mut tally.pool_hits } else { &mut tally.pool_misses } += 1
        });
        service.arrive(number, &instance.program.id, &instance.program.link, start);
        node.pool.refill();
        node.news.notify_one();
        let outcome = instance.serve(&service, number, &changed).await;
        service.retire(number);
        instance.program.link.cut.cancel();
        instance.vm.process.kill().await;
        let Err(error) = outcome else { return Ok(()) };
        logbook.count(&snapshot, |tally| tally.crashes += 1);
        logbook.remark(&snapshot, Some(&instance.program.id), &format!("The instance is gone: {}", describe(&error)));
        // One that dies by itself would otherwise be replaced as fast as the node can.
        if service.look(number, false).is_some_and(|entry| entry.has_served) { Ok(()) } else { Err(error.into()) }
    };
    let stopped = async {
        node.stopping.cancelled().await;
        service.retire(number);
        sleep(DRAIN).await;
    };
    let outcome: Result<(), hotbed_protocol::Error> = tokio::select! {
        outcome = life => outcome,
        () = stopped => Ok(()),
        () = service.closed.cancelled() => Ok(()),
    };
    let failure = outcome.err().map(|mut error| {
        if error.kind != ErrorKind::Full {
            logbook.remark(&snapshot, None, &format!("An instance could not be started: {error}"));
            // The cause is for the function's owner, and a caller may be anyone.
            error.message = "the function's log says why".into();
        }
        error
    });
    service.leave(&node, number, failure);
}

async fn start(node: &Arc<Node>, snapshot: &SnapshotId) -> Result<(Instance, Start), hotbed_protocol::Error> {
    let stored = node.snapshot(snapshot).await?;
    let seat = node.admit(stored.resources, Arrival::New)?;
    let (vm, program, start) = match claim(node, &stored).await {
        Some((vm, program)) => (vm, program, Start::Pool),
        None => {
            let _first = node.pool.give_way();
            working_set::anticipate(node, &stored);
            let mut vm = node.launcher.launch(&stored.image().await?, Urgency::Now).await?;
            let program = Revived::cold(node, &stored, &mut vm).await?;
            (vm, program, Start::Restore)
        }
    };
    seat.account.attach(vm.process.pid(), vm.block_devices(), true);
    seat.account.enter(pressure::Phase::Running);
    Ok((Instance { vm, program, seat }, start))
}

async fn claim(node: &Node, stored: &Stored) -> Option<(Vm, Revived)> {
    let mut warm = node.pool.take(stored)?;
    let woken = warm.vm.carry_on().await;
    woken
        .inspect_err(|error| tracing::warn!("a warm VM failed, so the snapshot is restored: {}", describe(error)))
        .ok()?;
    Some((warm.vm, warm.program?))
}

impl Instance {
    /// Does what the roster and the node's memory say, until it is retired or fails.
    async fn serve(&mut self, service: &Arc<Service>, number: Number, changed: &Notify) -> Result<(), Error> {
        use pressure::Phase as Told;
        let Self { vm, program, seat: Seat { account, .. } } = self;
        let (mut is_paused, mut told, mut age) = (false, Told::Running, false);
        while let Some(entry) = service.look(number, std::mem::take(&mut age)) {
            let is_idle = entry.serving == 0;
            match entry.phase {
                Phase::Retiring if is_idle => {
                    if entry.has_served && !is_paused {
                        sleep(LAST_WORDS).await;
                    }
                    break;
                }
                // Its memory is all that it costs, and another is soon made.
                _ if is_idle && told != Told::Running => service.retire(number),
                Phase::Paused if !is_paused => {
                    program.link.rest();
                    vm.halt(false).await?;
                    is_paused = true;
                }
                Phase::Waking => {
                    if std::mem::take(&mut is_paused) {
                        vm.carry_on().await?;
                    }
                    service.arrive(number, &program.id, &program.link, Start::Paused);
                }
                _ => {}
            }
            tokio::select! {
                biased;
                cause = program.ended(vm) => return Err(Error::Program(cause)),
                () = changed.notified() => {}
                () = sleep(KEEP_IDLE / 2) => {
                    program.link.sweep();
                    age = true;
                }
                next = account.other_than(told) => match (told, next) {
                    (Told::Held, Told::Running) => told = vm.machine.resume().await.map(|()| next)?,
                    (Told::Running, Told::Reclaiming) => account.reclaimed(),
                    (Told::Running, _) if service.look(number, false).is_none_or(|it| it.serving == 0) => told = next,
                    (Told::Running, Told::Dozing) => account.enter(Told::Running),
                    (Told::Running, Told::Held) => told = vm.machine.pause().await.map(|()| next)?,
                    _ => return Err(Error::Program("the node ran out of memory".into())),
                },
            }
        }
        Ok(())
    }
}
