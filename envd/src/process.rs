//! The processes that clients have started, while they run and for a while after.

mod clone;
mod launch;
mod output;
mod pump;
mod reaper;
mod service;

use std::{
    collections::VecDeque,
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    time::Duration,
};

use hotbed_protocol::envd::{
    Code, RpcError,
    process::{Config, End, ProcessInfo, Selector},
};
use parking_lot::Mutex;
use rustix::process::Pid;
use tokio::sync::{Notify, futures::Notified};

pub(crate) use self::service::call;
use self::{
    output::{Fanout, Stream},
    reaper::Reaper,
};
use crate::{clock::Moment, descriptor::Descriptor};

const MAX_RUNNING: usize = 1024;
/// How many ended processes are remembered, and for how long.
const MAX_ENDED: usize = 1024;
const RETENTION: Duration = Duration::from_secs(600);
/// The output that all processes together may hold for readers to come.
const MAX_KEPT_BYTES: usize = 16 << 20;

type InputEnd = Arc<Descriptor>;

struct Process {
    pid: Pid,
    tag: Option<String>,
    rehearsed: bool,
    has_terminal: bool,
    /// Its standard input or its terminal, until that is closed.
    input: Mutex<Option<InputEnd>>,
    /// Held through a write, so that inputs do not mix and a close waits for them.
    input_turn: tokio::sync::Mutex<()>,
    output: Mutex<Fanout>,
    /// Whether the leader has been reaped, after which its pid may name another process.
    exited: AtomicBool,
    /// Wakes readers and writers: there is more output, or the end.
    progressed: Notify,
    /// Wakes the pump: a reader came, went or took something.
    consumed: Notify,
    signalled: Notify,
}

impl Process {
    fn id(&self) -> u32 {
        self.pid.as_raw_pid().unsigned_abs()
    }

    fn is_named_by(&self, selector: &Selector) -> bool {
        match selector {
            Selector::Pid(pid) => self.id() == *pid,
            Selector::Tag(tag) => self.tag.as_ref() == Some(tag),
        }
    }

    fn set_exited(&self) {
        self.exited.store(true, Ordering::Relaxed);
    }

    fn has_exited(&self) -> bool {
        self.exited.load(Ordering::Relaxed)
    }

    /// Made before looking at the output, it misses no change that comes after.
    fn progress(&self) -> Notified<'_> {
        self.progressed.notified()
    }

    async fn ended(&self) {
        loop {
            let progress = self.progress();
            if self.output.lock().has_ended() {
                return;
            }
            progress.await;
        }
    }
}

#[derive(Default)]
pub(crate) struct Processes {
    table: Mutex<Table>,
    kept_bytes: Arc<AtomicUsize>,
    reaper: Reaper,
}

/// Oldest first.
#[derive(Default)]
struct Table {
    running: Vec<(Arc<Process>, Config)>,
    ended: VecDeque<(Arc<Process>, Moment)>,
}

impl Processes {
    pub(crate) fn start_reaping(&self) -> io::Result<()> {
        self.reaper.start()
    }

    pub(crate) fn expire(&self, now: Moment) {
        self.table.lock().ended.retain(|(_, ended)| now < *ended + RETENTION);
    }

    pub(crate) fn forget_rehearsal(&self) {
        let mut table = self.table.lock();
        table.running.retain(|(process, _)| !process.rehearsed);
        table.ended.retain(|(process, _)| !process.rehearsed);
    }

    fn is_full(&self) -> bool {
        self.table.lock().running.len() >= MAX_RUNNING
    }

    fn add(
        &self,
        pid: Pid,
        config: Config,
        tag: Option<String>,
        input: Option<InputEnd>,
        has_terminal: bool,
        rehearsed: bool,
    ) -> Arc<Process> {
        let process = Arc::new(Process {
            pid,
            tag,
            rehearsed,
            has_terminal,
            input: Mutex::new(input),
            input_turn: tokio::sync::Mutex::new(()),
            output: Mutex::new(Fanout::new(self.kept_bytes.clone())),
            exited: AtomicBool::new(false),
            progressed: Notify::new(),
            consumed: Notify::new(),
            signalled: Notify::new(),
        });
        self.table.lock().running.push((process.clone(), config));
        process
    }

    fn push(&self, process: &Process, stream: Stream, bytes: &[u8]) {
        process.output.lock().push(stream, bytes);
        process.progressed.notify_waiters();
        self.trim();
    }

    /// Gives up kept output, the oldest process's first, until the total is within its limit.
    fn trim(&self) {
        let is_over = || self.kept_bytes.load(Ordering::Relaxed) > MAX_KEPT_BYTES;
        if is_over() {
            let table = self.table.lock();
            let processes = table.ended.iter().map(|entry| &entry.0).chain(table.running.iter().map(|entry| &entry.0));
            processes.take_while(|_| is_over()).for_each(|process| process.output.lock().give_up_kept());
        }
    }

    /// Returns false if the process was forgotten meanwhile.
    fn finish(&self, process: &Process, end: End, now: Moment) -> bool {
        process.input.lock().take();
        process.output.lock().finish(end);
        process.progressed.notify_waiters();
        let mut table = self.table.lock();
        let Some(index) = table.running.iter().position(|entry| std::ptr::eq(&*entry.0, process)) else { return false };
        let (process, _) = table.running.remove(index);
        if table.ended.len() == MAX_ENDED {
            table.ended.pop_front();
        }
        table.ended.push_back((process, now));
        true
    }

    /// The newest match, since pids and tags come round again.
    fn running(&self, selector: &Selector) -> Result<Arc<Process>, RpcError> {
        let table = self.table.lock();
        let found = table.running.iter().map(|entry| &entry.0).rfind(|process| process.is_named_by(selector));
        found.cloned().ok_or_else(|| {
            let message = match selector {
                Selector::Pid(pid) => format!("process with pid {pid} not found"),
                Selector::Tag(tag) => format!("process with tag {tag:?} not found"),
            };
            RpcError::new(Code::NotFound, message)
        })
    }

    fn running_or_ended(&self, selector: &Selector) -> Result<Arc<Process>, RpcError> {
        self.running(selector).or_else(|error| {
            let table = self.table.lock();
            table
                .ended
                .iter()
                .map(|entry| &entry.0)
                .rfind(|process| process.is_named_by(selector))
                .cloned()
                .ok_or(error)
        })
    }

    fn list(&self) -> Vec<ProcessInfo> {
        let info = |(process, config): &(Arc<Process>, Config)| ProcessInfo {
            config: config.clone(),
            pid: process.id(),
            tag: process.tag.clone(),
        };
        self.table.lock().running.iter().map(info).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::{output::Next, *};

    /// An entry with no process behind it. Nothing here sends a signal.
    fn add(processes: &Processes, pid: usize, rehearsed: bool) -> Arc<Process> {
        processes.add(Pid::from_raw(pid as i32).unwrap(), Config::default(), Some("job".into()), None, false, rehearsed)
    }

    fn is_known(processes: &Processes, pid: u32) -> bool {
        processes.running_or_ended(&Selector::Pid(pid)).is_ok()
    }

    #[test]
    fn an_ended_process_is_remembered_for_ten_minutes() {
        let (processes, now) = (Processes::default(), Moment::default());
        processes.finish(&add(&processes, 2, false), End::default(), now);
        assert!(processes.list().is_empty() && processes.running(&Selector::Pid(2)).is_err());
        processes.expire(now + Duration::from_secs(599));
        assert!(is_known(&processes, 2));
        processes.expire(now + Duration::from_secs(600));
        assert!(!is_known(&processes, 2));
    }

    #[test]
    fn the_oldest_processes_give_way_when_too_much_is_kept() {
        let processes = Processes::default();
        let last = MAX_ENDED + 1;
        for pid in 1..=last {
            let process = add(&processes, pid, false);
            processes.push(&process, Stream::Stdout, &[0; output::CHUNK_LEN]);
            processes.finish(&process, End::default(), Moment::default());
            assert!(processes.kept_bytes.load(Ordering::Relaxed) <= MAX_KEPT_BYTES);
        }
        let first_event = |pid| {
            let process = processes.running_or_ended(&Selector::Pid(pid)).unwrap();
            let mut output = process.output.lock();
            let reader = output.attach();
            output.next(reader)
        };
        assert!(!is_known(&processes, 1));
        assert!(matches!(first_event(2), Next::End(_)));
        assert!(matches!(first_event(last as u32), Next::Data(_)));
    }

    #[test]
    fn a_tag_names_the_newest_process_that_still_runs() {
        let processes = Processes::default();
        let [_, _, ended] = [2, 3, 4].map(|pid| add(&processes, pid, false));
        processes.finish(&ended, End::default(), Moment::default());
        assert_eq!(processes.running_or_ended(&Selector::Tag("job".into())).unwrap().id(), 3);
    }

    #[test]
    fn a_new_life_forgets_the_rehearsal_and_keeps_the_templates_processes() {
        let processes = Processes::default();
        let [_, ended, straggler] =
            [(2, false), (3, true), (4, true)].map(|(pid, rehearsed)| add(&processes, pid, rehearsed));
        processes.finish(&ended, End::default(), Moment::default());
        processes.forget_rehearsal();
        assert!(!processes.finish(&straggler, End::default(), Moment::default()));
        assert_eq!([2, 3, 4].map(|pid| is_known(&processes, pid)), [true, false, false]);
    }
}
