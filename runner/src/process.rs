//! A VMM's process, and the things that must outlive it.

mod console;
mod spawn;
mod watch;

use std::{fs, mem::ManuallyDrop, os::fd::AsFd, path::Path, pin::pin, sync::Arc, time::Duration};

use hotbed_images::Context;
use hotbed_protocol::node::Usage;
use parking_lot::RwLock;
use rustix::process::Pid;
use tokio::net::unix::pipe;
use tokio_util::{
    sync::{CancellationToken, DropGuard},
    task::task_tracker::TaskTrackerToken,
};

use self::console::Console;
pub(crate) use self::{
    spawn::{Entrance, Program, SOCKET_FD},
    watch::{Exit, Recorded, Suspended, Watched, wait_until_gone},
};
use crate::{
    error::{Doing, Error},
    host::kib_field,
};

/// Held for reading while a process is started.
pub(crate) static SPAWNING: RwLock<()> = RwLock::new(());

/// How long the console is read after the VMM's end. It may have passed its end of the pipe on.
const LAST_OUTPUT: Duration = Duration::from_millis(500);
/// When the host runs out of memory, the kernel takes one VM before it takes the store or the runner, and so all.
const OOM_SCORE: &str = "500";

/// A VMM that has not ended this long after it was killed waits for one of its disks.
const STUCK: Duration = Duration::from_millis(500);

/// What a VMM needs for as long as it lives.
pub(crate) trait Holdings: Send + 'static {
    /// Gives what fails the VMM's waiting requests, so that it can end. That may block.
    fn unblocker(&self) -> Box<dyn Fn() + Send + Sync>;
}

/// A running VMM. Dropping it kills the process.
pub(crate) struct Process {
    pid: Pid,
    console: Arc<Console>,
    exit: tokio::sync::watch::Receiver<Option<Exit>>,
    kill: CancellationToken,
    leave: CancellationToken,
    _kill_on_drop: DropGuard,
}

impl Process {
    /// Starts `program` in a cgroup, with the calling thread's network and mounts, and records it in `dir`. Its output is
    /// the console.
    ///
    /// `kill` ends it. Once it has ended, `held` is dropped on a thread that may block, and then `alive`.
    pub(crate) fn spawn(
        program: &Program,
        cgroup: &[Entrance],
        dir: &Path,
        kill: CancellationToken,
        held: impl Holdings,
        alive: TaskTrackerToken,
    ) -> Result<Self, Error> {
        let (reader, writer) = std::io::pipe().doing("make a pipe for the console")?;
        let output = pipe::Receiver::from_owned_fd(reader.into()).doing("watch the console")?;
        let (pid, descriptor) = {
            let _spawning = SPAWNING.read();
            program.spawn(writer.as_fd(), cgroup).context("start", program.path())?
        };
        let watched = Watched::other(descriptor).inspect_err(|_| watch::kill_child(pid))?;
        let process = Self::monitor(pid, watched, Some(output), kill, held, alive);
        Recorded::write(dir, pid)?;
        let _ = fs::write(format!("/proc/{}/oom_score_adj", pid.as_raw_nonzero()), OOM_SCORE);
        Ok(process)
    }

    /// Takes over a process that an earlier runner started.
    pub(crate) fn adopt(
        recorded: Recorded,
        kill: CancellationToken,
        held: impl Holdings,
        alive: TaskTrackerToken,
    ) -> Result<Self, Error> {
        // Opening a pipe by this name gives its other end, if that is the one asked for.
        let output =
            pipe::OpenOptions::new().open_receiver(format!("/proc/{}/fd/2", recorded.pid.as_raw_nonzero())).ok();
        Ok(Self::monitor(recorded.pid, Watched::other(recorded.descriptor)?, output, kill, held, alive))
    }

    fn monitor(
        pid: Pid,
        mut watched: Watched,
        output: Option<pipe::Receiver>,
        kill: CancellationToken,
        held: impl Holdings,
        alive: TaskTrackerToken,
    ) -> Self {
        let (exited, exit) = tokio::sync::watch::channel(None);
        let (console, leave) = (Arc::<Console>::default(), CancellationToken::new());
        let (own_console, own_kill, own_leave) = (console.clone(), kill.clone(), leave.clone());
        // Only the process's end frees these. The runner's own end must not.
        let (unblock, held) = (Arc::<dyn Fn() + Send + Sync>::from(held.unblocker()), ManuallyDrop::new(held));
        tokio::spawn(async move {
            let wait = async {
                if own_kill.run_until_cancelled(watched.wait()).await.is_none() {
                    watched.kill();
                    while tokio::time::timeout(STUCK, watched.wait()).await.is_err() {
                        let unblock = unblock.clone();
                        let _ = tokio::task::spawn_blocking(move || unblock()).await;
                    }
                }
                watched.wait().await
            };
            let follow = async {
                if let Some(output) = output {
                    own_console.follow(output, || own_kill.cancel()).await;
                }
            };
            let end = async {
                let (mut wait, mut follow) = (pin!(wait), pin!(follow));
                tokio::select! {
                    () = &mut follow => wait.await,
                    how = &mut wait => {
                        let _ = tokio::time::timeout(LAST_OUTPUT, follow).await;
                        how
                    }
                }
            };
            tokio::select! {
                biased;
                () = own_leave.cancelled() => {}
                how = end => {
                    exited.send_replace(Some(how));
                    tokio::task::spawn_blocking(move || drop((ManuallyDrop::into_inner(held), alive)));
                }
            }
        });
        Self { pid, console, exit, _kill_on_drop: kill.clone().drop_guard(), kill, leave }
    }

    pub(crate) fn pid(&self) -> Pid {
        self.pid
    }

    pub(crate) fn is_alive(&self) -> bool {
        !self.kill.is_cancelled() && self.exit.borrow().is_none()
    }

    /// Waits for the process to end. The future outlives this handle.
    pub(crate) fn exited(&self) -> impl Future<Output = Exit> + use<> {
        let mut exit = self.exit.clone();
        async move { exit.wait_for(Option::is_some).await.ok().and_then(|how| how.clone()).unwrap_or_default() }
    }

    /// Kills the process and waits until it has ended.
    pub(crate) async fn kill(&self) {
        self.kill.cancel();
        self.exited().await;
    }

    /// Lets the process run on, and frees nothing.
    pub(crate) fn leave(self) {
        self.leave.cancel();
        self._kill_on_drop.disarm();
    }

    /// The last output of the guest's console and of the VMM, safe to print.
    pub(crate) fn console(&self) -> String {
        self.console.quoted()
    }

    /// The memory that is the process's own, which includes every page that its guest has written and still has. With
    /// `peak`, an estimate of the most that it has been.
    pub(crate) fn anonymous_mib(&self, peak: bool) -> Option<u32> {
        let kib = |key| kib_field(&format!("/proc/{}/status", self.pid.as_raw_nonzero()), key);
        let most = if peak { kib("VmHWM")?.saturating_sub(kib("RssFile")?) } else { 0 };
        (kib("RssAnon")?.max(most) + kib("VmSwap")?).div_ceil(1024).try_into().ok()
    }
}

/// The host memory of a process. It blocks.
pub(crate) fn usage(pid: Pid) -> Result<Usage, Error> {
    let path = format!("/proc/{}/smaps_rollup", pid.as_raw_nonzero());
    fs::metadata(&path).context("read", &path)?;
    let [rss, pss] = ["Rss", "Pss"].map(|key| kib_field(&path, key).unwrap_or(0) << 10);
    Ok(Usage { rss, pss })
}
