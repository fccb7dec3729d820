//! A VMM's process, and the things that must outlive it.

mod watch;

use std::{
    collections::VecDeque, fs, mem::ManuallyDrop, os::unix::process::CommandExt, path::Path, process::Command,
    sync::Arc,
};

use hotbed_images::{Context, files};
use hotbed_protocol::node::Usage;
use parking_lot::{Mutex, RwLock};
use rustix::process::{Pid, setpriority_process};
use tokio::{io::AsyncReadExt, net::unix::pipe};
use tokio_util::{
    sync::{CancellationToken, DropGuard},
    task::task_tracker::TaskTrackerToken,
};

pub(crate) use self::watch::{Exit, Recorded, Watched, wait_until_gone};
use crate::{
    error::{Doing, Error},
    host::kib_field,
};

/// Held for reading while a process is started.
pub(crate) static SPAWNING: RwLock<()> = RwLock::new(());

/// How much of the console is kept. The guest decides how much there is.
const CONSOLE_BYTES: usize = 8 << 10;
/// A guest that halts leaves its VMM running, and under Firecracker so does one that powers off.
const LAST_WORDS: [&[u8]; 3] = [b"reboot: System halted", b"reboot: Power down", b"System halted instead"];

/// A running VMM. Dropping it kills the process.
pub(crate) struct Process {
    pid: Pid,
    console: Arc<Mutex<VecDeque<u8>>>,
    exit: tokio::sync::watch::Receiver<Option<Exit>>,
    kill: CancellationToken,
    leave: CancellationToken,
    _kill_on_drop: DropGuard,
}

impl Process {
    /// Starts `command` in the calling thread's namespaces, and records its pid in `dir`, whose name must be among its
    /// arguments. Its standard error is the console.
    ///
    /// `kill` ends it. Once it has ended, `held` is dropped on a thread that may block, and then `alive`.
    pub(crate) fn spawn(
        mut command: Command,
        dir: &Path,
        kill: CancellationToken,
        held: impl Send + 'static,
        alive: TaskTrackerToken,
    ) -> Result<Self, Error> {
        let (reader, writer) = std::io::pipe().doing("make a pipe for the console")?;
        let output = pipe::Receiver::from_owned_fd(reader.into()).doing("watch the console")?;
        // In a group of its own, so that Ctrl-C reaches the node alone.
        command.stdout(writer.try_clone().doing("make a pipe for the console")?).stderr(writer).process_group(0);
        let program = command.get_program().to_owned();
        let child = {
            let _spawning = SPAWNING.read();
            tokio::process::Command::from(command).spawn().context("start", program)?
        };
        let pid = child.id().and_then(|pid| Pid::from_raw(pid.cast_signed())).expect("a child that was not waited for");
        let process = Self::monitor(pid, Watched::Child(child), Some(output), kill, held, alive);
        Recorded::write(dir, pid)?;
        Ok(process)
    }

    /// Takes over a process that an earlier runner started.
    pub(crate) fn adopt(
        recorded: Recorded,
        kill: CancellationToken,
        held: impl Send + 'static,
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
        held: impl Send + 'static,
        alive: TaskTrackerToken,
    ) -> Self {
        let (exited, exit) = tokio::sync::watch::channel(None);
        let (console, leave) = (Arc::<Mutex<_>>::default(), CancellationToken::new());
        let (own_console, own_kill, own_leave) = (console.clone(), kill.clone(), leave.clone());
        // Only the process's end frees these. The runner's own end must not.
        let held = ManuallyDrop::new(held);
        tokio::spawn(async move {
            let wait = async {
                if own_kill.run_until_cancelled(watched.wait()).await.is_none() {
                    watched.kill();
                }
                watched.wait().await
            };
            tokio::select! {
                biased;
                () = own_leave.cancelled() => {}
                (how, ()) = async { tokio::join!(wait, watch_console(output, &own_console, &own_kill)) } => {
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
        let text = String::from_utf8_lossy(self.console.lock().make_contiguous()).into_owned();
        text.chars().filter(|&c| c == '\n' || !c.is_control()).collect()
    }

    /// The memory that is the process's own, which includes every page that its guest has written.
    pub(crate) fn anonymous_mib(&self) -> Option<u32> {
        let status = format!("/proc/{}/status", self.pid.as_raw_nonzero());
        (kib_field(&status, "RssAnon")? + kib_field(&status, "VmSwap")?).div_ceil(1024).try_into().ok()
    }

    /// Sets the niceness of every thread.
    pub(crate) fn set_niceness(&self, niceness: i32) -> Result<(), Error> {
        for task in files::entries(format!("/proc/{}/task", self.pid.as_raw_nonzero()).as_ref())? {
            let thread = task.file_name().and_then(|name| Pid::from_raw(name.to_str()?.parse().ok()?));
            // A thread may have ended since it was listed.
            let _ = thread.map(|thread| setpriority_process(Some(thread), niceness));
        }
        Ok(())
    }
}

/// The host memory of a process. It blocks.
pub(crate) fn usage(pid: Pid) -> Result<Usage, Error> {
    let path = format!("/proc/{}/smaps_rollup", pid.as_raw_nonzero());
    fs::metadata(&path).context("read", &path)?;
    let [rss, pss] = ["Rss", "Pss"].map(|key| kib_field(&path, key).unwrap_or(0) << 10);
    Ok(Usage { rss, pss })
}

async fn watch_console(output: Option<pipe::Receiver>, tail: &Mutex<VecDeque<u8>>, kill: &CancellationToken) {
    let (Some(mut output), mut buffer) = (output, vec![0; 4096]) else { return };
    while let Ok(len @ 1..) = output.read(&mut buffer).await {
        let mut tail = tail.lock();
        tail.extend(&buffer[..len]);
        let excess = tail.len().saturating_sub(CONSOLE_BYTES);
        tail.drain(..excess);
        let text = tail.make_contiguous();
        let ends_in_new_bytes = |words: &&[u8]| text.windows(words.len()).rev().take(len).any(|it| it == *words);
        if LAST_WORDS.iter().any(ends_in_new_bytes) {
            kill.cancel();
        }
    }
}
