//! A VMM's process, and the things that must outlive it.

use std::{
    collections::VecDeque, fs, os::unix::process::CommandExt, path::Path, process::Command, sync::Arc, time::Duration,
};

use hotbed_images::{Context, files};
use parking_lot::{Mutex, RwLock};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal, setpriority_process};
use tokio::{io::AsyncReadExt, net::unix::pipe, process::Child, sync::watch};
use tokio_util::{
    sync::{CancellationToken, DropGuard},
    task::task_tracker::TaskTrackerToken,
};

use crate::error::{Doing, Error};

/// Held for reading while a process is started.
pub(crate) static SPAWNING: RwLock<()> = RwLock::new(());

const PID_FILE: &str = "pid";
/// How much of the console is kept. The guest decides how much there is.
const CONSOLE_BYTES: usize = 8 << 10;
/// A guest that halts leaves its VMM running, and under Firecracker so does one that powers off.
const LAST_WORDS: [&[u8]; 3] = [b"reboot: System halted", b"reboot: Power down", b"System halted instead"];

/// A running VMM. Dropping it kills the process.
pub(crate) struct Process {
    pid: Pid,
    console: Arc<Mutex<VecDeque<u8>>>,
    exit: watch::Receiver<Option<String>>,
    kill: CancellationToken,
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

        let (console, (exited, exit)) = (Arc::default(), watch::channel(None));
        let process = Self { pid, console, exit, _kill_on_drop: kill.clone().drop_guard(), kill: kill.clone() };
        let console = process.console.clone();
        tokio::spawn(async move {
            let (how, ()) = tokio::join!(wait(child, &kill), watch_console(output, &console, &kill));
            exited.send_replace(Some(how));
            tokio::task::spawn_blocking(move || drop((held, alive)));
        });
        fs::write(dir.join(PID_FILE), pid.as_raw_nonzero().to_string()).context("write in", dir)?;
        Ok(process)
    }

    pub(crate) fn pid(&self) -> Pid {
        self.pid
    }

    pub(crate) fn is_alive(&self) -> bool {
        !self.kill.is_cancelled() && self.exit.borrow().is_none()
    }

    /// Waits for the process to end, and says how it did.
    pub(crate) async fn exited(&self) -> String {
        let mut exit = self.exit.clone();
        exit.wait_for(Option::is_some).await.ok().and_then(|how| how.clone()).unwrap_or_default()
    }

    /// Kills the process and waits until it has ended.
    pub(crate) async fn kill(&self) {
        self.kill.cancel();
        self.exited().await;
    }

    /// The last output of the guest's console and of the VMM, safe to print.
    pub(crate) fn console(&self) -> String {
        let text = String::from_utf8_lossy(self.console.lock().make_contiguous()).into_owned();
        text.chars().filter(|&c| c == '\n' || !c.is_control()).collect()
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

async fn wait(mut child: Child, kill: &CancellationToken) -> String {
    if kill.run_until_cancelled(child.wait()).await.is_none() {
        let _ = child.start_kill();
    }
    child.wait().await.map_or_else(|error| error.to_string(), |status| status.to_string())
}

async fn watch_console(mut output: pipe::Receiver, tail: &Mutex<VecDeque<u8>>, kill: &CancellationToken) {
    let mut buffer = vec![0; 4096];
    while let Ok(len @ 1..) = output.read(&mut buffer).await {
        let mut tail = tail.lock();
        tail.extend(&buffer[..len]);
        let excess = tail.len().saturating_sub(CONSOLE_BYTES);
        tail.drain(..excess);
        let text = tail.make_contiguous();
        if LAST_WORDS.iter().any(|words| text.trim_ascii_end().ends_with(words)) {
            kill.cancel();
        }
    }
}

/// Kills the VMM that an earlier runner recorded in `dir`, if it still runs, and waits for it to end.
pub(crate) fn kill_recorded(dir: &Path) -> Result<(), Error> {
    let pid = fs::read_to_string(dir.join(PID_FILE)).ok().and_then(|pid| Pid::from_raw(pid.parse().ok()?));
    let Some((pid, process)) = pid.and_then(|pid| Some((pid, pidfd_open(pid, PidfdFlags::empty()).ok()?))) else {
        return Ok(());
    };
    // The pid may have gone to another process since, which would not have the VM's random id in its arguments.
    let arguments = fs::read(format!("/proc/{}/cmdline", pid.as_raw_nonzero())).unwrap_or_default();
    let id = dir.file_name().unwrap_or_default().as_encoded_bytes();
    if arguments.split(|&byte| byte == 0).any(|argument| argument == id)
        && pidfd_send_signal(&process, Signal::KILL).is_ok()
    {
        wait_until_gone(&process, "ending a VM of the last run")?;
    }
    Ok(())
}

/// Blocks until the process behind a pidfd has ended.
pub(crate) fn wait_until_gone(process: &impl std::os::fd::AsFd, what: &'static str) -> Result<(), Error> {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};
    let limit = Timespec { tv_sec: 60, tv_nsec: 0 };
    match rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(process, PollFlags::IN)], Some(&limit))) {
        Ok(0) => Err(Error::Timeout { what, limit: Duration::from_secs(limit.tv_sec.unsigned_abs()) }),
        other => other.map(drop).doing("wait for a process"),
    }
}
