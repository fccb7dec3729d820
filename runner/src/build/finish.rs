//! The end of a build: a boot, the start command, and the capture.

use std::{sync::Arc, time::Duration};

use hotbed_images::snapshot::Purpose;
use hotbed_protocol::{
    SandboxId,
    envd::process::End,
    guest::Identity,
    node::{Durability, Resources},
};
use tokio::time::{Instant, sleep, timeout_at};

use super::{
    Job, Log, function,
    guest::{Guest, unbooted},
    origin::Draft,
};
use crate::{
    envd::{Envd, Heard},
    error::{Error, describe},
    library::{Disk, Image, Key},
    lines::{Lines, tidy},
    node::Node,
    working_set,
};

/// How long a start command is given if nothing says when it is ready.
const START_WAIT: Duration = Duration::from_secs(20);
const READY_LIMIT: Duration = Duration::from_secs(600);
const FIRST_READY_PAUSE: Duration = Duration::from_millis(250);
const LAST_READY_PAUSE: Duration = Duration::from_secs(2);
/// How much of a ready command's output is kept for the log.
const READY_OUTPUT: usize = 4096;
const WARM_UP_LIMIT: Duration = Duration::from_secs(60);

/// Boots the disks, starts what is to be running, and captures that.
pub(super) async fn boot_and_capture(
    job: &Job,
    resources: Resources,
    root: Disk,
    draft: &Draft,
) -> Result<(Image, Purpose), Error> {
    let (log, context) = (&job.log, &draft.context);
    log.info(&format!(
        "Booting with {} vCPUs, {} MiB of memory and {} MiB of disk",
        resources.vcpus, resources.memory_mib, resources.disk_mib
    ))
    .await;
    let disks = std::iter::once(root).chain(draft.drives.iter().cloned()).collect();
    let mut guest = Guest::start(job, &unbooted(job, resources, disks), false).await?;
    let identity = Identity {
        sandbox_id: SandboxId::random(),
        template_id: job.order.template_id.clone(),
        env: context.env.clone(),
        default_user: context.user.clone(),
        default_workdir: context.workdir.clone(),
    };
    let envd = guest.vm.envd.clone();
    let start = async {
        envd.adopt(&identity, false).await?;
        if let Some(order) = &job.order.function {
            return function::start(&envd, order, draft, resources, log).await;
        }
        warm_up(&envd, log).await?;
        get_ready(&envd, draft, log).await
    };
    guest.attend(start).await?;

    log.info(if job.order.function.is_some() { "Saving the snapshot" } else { "Saving the template" }).await;
    guest.vm.halt(true).await?;
    let image = guest.vm.capture_stopped(true).await?;
    drop(guest);
    let (env, build_env) = (draft.env.clone(), context.env.clone());
    let program = job.order.function.as_ref().map(|order| order.program.clone());
    Ok((image, Purpose::Built { env, build_env, start: draft.start.clone(), ready: draft.ready.clone(), program }))
}

/// Makes the order's snapshot, and waits until it is committed. If that fails or is given up on, there is none.
pub(super) async fn capture(job: &Job, resources: Resources, root: Disk, draft: &Draft) -> Result<(), Error> {
    let (node, (image, purpose)) = (&job.node, boot_and_capture(job, resources, root, draft).await?);
    let key = Key::Snapshot(job.order.snapshot.clone());
    if node.library.get(&key).is_some() {
        return Err(Error::Build(format!("snapshot {} exists already", job.order.snapshot)));
    }
    let (stored, mut unfinished) =
        (node.library.keep(key.clone(), image, purpose), Unfinished(node.clone(), Some(key)));
    match &job.order.function {
        Some(order) => function::try_out(job, &stored, &order.program).await?,
        None => working_set::record_command(node, &stored).await,
    }
    stored.reach(Durability::Committed).await?;
    unfinished.1 = None;
    node.news.notify_one();
    Ok(())
}

/// Removes a snapshot when it is dropped.
struct Unfinished(Arc<Node>, Option<Key>);

impl Drop for Unfinished {
    fn drop(&mut self) {
        let Some(key) = self.1.take() else { return };
        let library = self.0.library.clone();
        self.0.tasks.spawn(async move {
            if let Err(error) = library.discard(key).await {
                tracing::warn!("cannot remove the snapshot of an unfinished build: {}", describe(&error));
            }
        });
    }
}

/// What a login shell reads is then in the snapshot's memory, once for all sandboxes.
async fn warm_up(envd: &Envd, log: &Log) -> Result<(), Error> {
    match tokio::time::timeout(WARM_UP_LIMIT, run(envd, "exit 0")).await {
        Ok(Ok((end, _))) if end.exit_code == 0 => {}
        Ok(Ok((end, output))) => {
            log.output(Lines::default().push(&output)).await;
            log.warn(&format!("A login shell fails in this template, with {}", end.status)).await;
        }
        Ok(Err(Error::Envd(reason))) => return Err(Error::Build(format!("no command can be started: {reason}"))),
        Ok(Err(error)) => return Err(error),
        Err(_) => log.warn(&format!("A login shell takes more than {WARM_UP_LIMIT:?} in this template")).await,
    }
    Ok(())
}

async fn get_ready(envd: &Envd, draft: &Draft, log: &Log) -> Result<(), Error> {
    let ready = async {
        match (&draft.ready, &draft.start) {
            (Some(ready), _) => repeat_until_it_succeeds(envd, ready, log).await?,
            (None, Some(_)) => sleep(START_WAIT).await,
            (None, None) => {}
        }
        Ok(())
    };
    let Some(start) = &draft.start else { return ready.await };
    log.info(&format!("Starting {start}")).await;
    let (mut command, mut lines) = (envd.spawn(start).await?, Lines::default());
    let follow = async {
        let end = loop {
            match command.next().await? {
                Heard::Output(bytes) => log.output(lines.push(&bytes)).await,
                Heard::End(end) => break end,
            }
        };
        log.output(lines.rest()).await;
        if end.exit_code != 0 {
            return Err(Error::Build(format!("the start command failed, with {}", tidy(&end.status))));
        }
        // It has left a daemon, or has done all that it was to do.
        std::future::pending().await
    };
    tokio::select! {
        biased;
        failure = follow => failure,
        ready = ready => ready,
    }
}

async fn repeat_until_it_succeeds(envd: &Envd, script: &str, log: &Log) -> Result<(), Error> {
    log.info(&format!("Waiting for {script}")).await;
    let (deadline, mut pause, mut last) = (Instant::now() + READY_LIMIT, FIRST_READY_PAUSE, None);
    while let Ok(outcome) = timeout_at(deadline, run(envd, script)).await {
        match outcome? {
            (end, _) if end.exit_code == 0 => return Ok(()),
            failure => last = Some(failure),
        }
        sleep(pause).await;
        pause = LAST_READY_PAUSE.min(pause * 2);
    }
    let how = last.as_ref().map_or("it never ended".into(), |(end, _)| format!("it last gave {}", tidy(&end.status)));
    log.output(Lines::default().push(&last.map(|(_, output)| output).unwrap_or_default())).await;
    Err(Error::Build(format!("the ready command did not succeed within {READY_LIMIT:?}; {how}")))
}

/// How a command ended, and the start of its output as whole lines.
async fn run(envd: &Envd, script: &str) -> Result<(End, Vec<u8>), Error> {
    let (mut command, mut output) = (envd.spawn(script).await?, Vec::new());
    loop {
        match command.next().await? {
            Heard::Output(bytes) => output.extend(bytes.iter().take(READY_OUTPUT - output.len())),
            Heard::End(end) => {
                output.extend(output.last().is_some_and(|&last| last != b'\n').then_some(b'\n'));
                return Ok((end, output));
            }
        }
    }
}
