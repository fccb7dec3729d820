//! Collects every process that ends: the ones that envd started, and the orphans that fall to PID 1.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicI32, Ordering},
    },
};

use hotbed_protocol::envd::process::End;
use parking_lot::Mutex;
use rustix::process::{WaitOptions, WaitStatus, wait};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::oneshot,
};

/// The kernel writes a child's pid here before the child runs, so that it is known however soon the child ends.
pub(super) type PidSlot = Arc<AtomicI32>;

#[derive(Default, Clone)]
pub(super) struct Reaper(Arc<Mutex<Vec<Expected>>>);

struct Expected {
    pid: PidSlot,
    status: oneshot::Sender<WaitStatus>,
}

impl Reaper {
    pub(super) fn start(&self) -> io::Result<()> {
        let mut ended = signal(SignalKind::child())?;
        let reaper = self.clone();
        tokio::spawn(async move {
            while ended.recv().await.is_some() {
                while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
                    reaper.deliver(pid.as_raw_pid(), status);
                    tokio::task::coop::consume_budget().await;
                }
            }
        });
        Ok(())
    }

    /// Announces a child that is about to be made.
    pub(super) fn expect(&self) -> (PidSlot, oneshot::Receiver<WaitStatus>) {
        let (pid, (status, receiver)) = (PidSlot::default(), oneshot::channel());
        let mut expected = self.0.lock();
        expected.retain(|child| !child.status.is_closed());
        expected.push(Expected { pid: pid.clone(), status });
        (pid, receiver)
    }

    fn deliver(&self, pid: i32, status: WaitStatus) {
        let mut expected = self.0.lock();
        if let Some(index) = expected.iter().position(|child| child.pid.load(Ordering::Acquire) == pid) {
            let _ = expected.swap_remove(index).status.send(status);
        }
    }
}

/// Clients match on these words, which are Go's.
pub(super) fn describe(status: WaitStatus) -> End {
    const SIGNALS: [&str; 31] = [
        "hangup",
        "interrupt",
        "quit",
        "illegal instruction",
        "trace/breakpoint trap",
        "aborted",
        "bus error",
        "floating point exception",
        "killed",
        "user defined signal 1",
        "segmentation fault",
        "user defined signal 2",
        "broken pipe",
        "alarm clock",
        "terminated",
        "stack fault",
        "child exited",
        "continued",
        "stopped (signal)",
        "stopped",
        "stopped (tty input)",
        "stopped (tty output)",
        "urgent I/O condition",
        "CPU time limit exceeded",
        "file size limit exceeded",
        "virtual timer expired",
        "profiling timer expired",
        "window changed",
        "I/O possible",
        "power failure",
        "bad system call",
    ];
    if let Some(exit_code) = status.exit_status() {
        let status = format!("exit status {exit_code}");
        return End { exit_code, exited: true, error: (exit_code != 0).then(|| status.clone()), status };
    }
    let number = status.terminating_signal().unwrap_or(0);
    let status = match usize::try_from(number - 1).ok().and_then(|index| SIGNALS.get(index)) {
        Some(name) => format!("signal: {name}"),
        None => format!("signal: signal {number}"),
    };
    End { exit_code: -1, exited: false, error: Some(status.clone()), status }
}
