//! The methods of `process.Process`.

use std::{
    io,
    os::fd::OwnedFd,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use bytes::Bytes;
use hotbed_protocol::envd::{
    Code, Empty, RpcError, frame,
    process::{
        Event, EventResponse, Input, ListResponse, Output, ProcessRequest, SendInputRequest, SendSignalRequest, Signal,
        StartRequest, StreamInputRequest, UpdateRequest,
    },
};
use rustix::process::{self as os, Pid};
use tokio::{io::Interest, sync::oneshot};

use super::{
    InputEnd, MAX_RUNNING, Process,
    launch::{self, Ends},
    output::{Next, ReaderId, Stream},
    pump::{Outlet, pump},
};
use crate::{
    body::{self, Request, Response},
    clock::CLOCK,
    descriptor,
    guest::Guest,
    link::Link,
    paths::Caller,
    rpc::{self, Messages, Source, Terms, exhausted, internal, invalid},
    server::no_such_method,
};

const MAX_TAG_LEN: usize = 1024;
/// How long a kill waits for its process to be gone. One that waits for a device can outlast SIGKILL.
const KILL_WAIT: Duration = Duration::from_secs(2);

pub(crate) async fn call(guest: Arc<Guest>, link: Arc<Link>, method: &str, request: Request) -> Response {
    let done = |()| body::json(200, &Empty {});
    let (guest, processes) = (&guest, &guest.processes);
    match method {
        "Start" => rpc::server_stream(request, |terms, request| start(guest.clone(), link, terms, request)).await,
        "Connect" => {
            let connect = |_, request: ProcessRequest| async move {
                processes.running_or_ended(&request.process).map(|process| Reader::attach(guest.clone(), link, process))
            };
            rpc::server_stream(request, connect).await
        }
        "List" => {
            let list = |_, Empty {}| async { Ok(body::json(200, &ListResponse { processes: processes.list() })) };
            rpc::unary(request, list).await
        }
        "Update" => rpc::unary(request, |_, request| async move { resize(guest, &request).map(done) }).await,
        "SendInput" => {
            let send = |_, request: SendInputRequest| async move {
                write(&*processes.running(&request.process)?, &request.input).await.map(done)
            };
            rpc::unary(request, send).await
        }
        "StreamInput" => rpc::client_stream(request, async |messages| stream_input(guest, messages).await).await,
        "SendSignal" => rpc::unary(request, |_, request| async move { signal(guest, request).await.map(done) }).await,
        "CloseStdin" => {
            rpc::unary(request, |_, request| async move { close_stdin(guest, request).await.map(done) }).await
        }
        _ => no_such_method(method),
    }
}

async fn start(
    guest: Arc<Guest>,
    link: Arc<Link>,
    terms: Terms,
    request: StartRequest,
) -> Result<(Bytes, Reader), RpcError> {
    if request.tag.as_ref().is_some_and(|tag| tag.len() > MAX_TAG_LEN) {
        return Err(invalid(format!("a tag has at most {MAX_TAG_LEN} bytes")));
    }
    if guest.processes.is_full() {
        return Err(exhausted(format!("the sandbox has reached its limit of {MAX_RUNNING} running commands")));
    }
    // In a task of its own, so that a client that leaves cannot leave a child unattended.
    let (started, outcome) = oneshot::channel();
    tokio::spawn(async move {
        match spawn(&guest, link, terms, request).await {
            Ok((first, running)) => {
                let _ = started.send(Ok(first));
                running.await;
            }
            Err(error) => {
                guest.log.warn("process not started", [("error", error.message.clone())]);
                let _ = started.send(Err(error));
            }
        }
    });
    outcome.await.map_err(|_| internal("envd failed while it started the process"))?
}

/// Gives the first reader, and the work of following the process to its end.
async fn spawn(
    guest: &Arc<Guest>,
    link: Arc<Link>,
    terms: Terms,
    request: StartRequest,
) -> Result<((Bytes, Reader), impl Future<Output = ()>), RpcError> {
    let (pid, exit) = guest.processes.reaper.expect();
    let (shared, life) = (guest.clone(), guest.life());
    let rehearsal = life.rehearsal;
    let launched = body::blocking(move || {
        let caller = Caller::find(life, terms.user.as_deref())?;
        let ends = launch::launch(&request, &caller, shared.cgroup(rehearsal), &pid)?;
        let pid = Pid::from_raw(pid.load(Ordering::Acquire)).ok_or_else(|| internal("the kernel gave no pid"))?;
        Ok((request, caller.user.name, pid, ends))
    });
    let (request, user, pid, ends) = launched.await??;
    let (input, outlets) = register(ends).map_err(|error| {
        let _ = os::kill_process_group(pid, os::Signal::KILL);
        internal(format!("cannot follow the process: {error}"))
    })?;

    // Arguments stay out of the log, since they often hold credentials.
    guest
        .log
        .info("process started", [("pid", pid.to_string()), ("program", request.process.cmd.clone()), ("user", user)]);
    let process = guest.processes.add(pid, request.process, request.tag, input, request.pty.is_some(), rehearsal);
    let first = Reader::attach(guest.clone(), link, process.clone());
    let running = async move {
        let end = pump(&guest.processes, &process, outlets, exit, terms.deadline).await;
        let status = end.status.clone();
        if guest.processes.finish(&process, end, CLOCK.now()) {
            guest.log.info("process ended", [("pid", pid.to_string()), ("status", status)]);
        }
    };
    Ok((first, running))
}

fn register(ends: Ends) -> io::Result<(Option<InputEnd>, [Option<Outlet>; 2])> {
    let register = |fd: OwnedFd, interest| descriptor::register(fd, interest).map(Arc::new);
    let outlet = |stream, fd| register(fd, Interest::READABLE).map(|fd| Some(Outlet { stream, fd }));
    Ok(match ends {
        Ends::Pipes { stdin, stdout, stderr } => (
            stdin.map(|fd| register(fd, Interest::WRITABLE)).transpose()?,
            [outlet(Stream::Stdout, stdout)?, outlet(Stream::Stderr, stderr)?],
        ),
        Ends::Terminal(fd) => {
            let fd = register(fd, Interest::READABLE | Interest::WRITABLE)?;
            (Some(fd.clone()), [Some(Outlet { stream: Stream::Pty, fd }), None])
        }
    })
}

/// One client's place in a process's output.
struct Reader {
    guest: Arc<Guest>,
    link: Arc<Link>,
    process: Arc<Process>,
    id: ReaderId,
    finished: bool,
}

fn event(event: Event) -> Bytes {
    frame::message(&EventResponse { event })
}

impl Reader {
    fn attach(guest: Arc<Guest>, link: Arc<Link>, process: Arc<Process>) -> (Bytes, Self) {
        let mut output = process.output.lock();
        let (id, lost) = (output.attach(), output.take_lost());
        drop(output);
        if lost > 0 {
            guest.log.warn(
                "output dropped with nobody attached",
                [("pid", process.pid.to_string()), ("bytes", lost.to_string())],
            );
        }
        process.consumed.notify_one();
        (event(Event::Start { pid: process.id() }), Self { guest, link, process, id, finished: false })
    }

    /// The frame for `data`, which returns to the process if a pause keeps it from the host.
    fn lend(&self, start: u64, data: Output) -> Bytes {
        let (frame, process) = (event(Event::Data(data.clone())), Arc::downgrade(&self.process));
        self.link.follow(frame.len(), move || {
            if let Some(process) = process.upgrade() {
                process.output.lock().give_back(start, &data);
            }
        });
        frame
    }
}

impl Source for Reader {
    async fn next(&mut self) -> Result<Option<Bytes>, RpcError> {
        while !self.finished {
            let progress = self.process.progress();
            let start = self.process.output.lock().unread_from(self.id);
            if start.is_some() {
                self.link.flushed().await;
            }
            let next = self.process.output.lock().next(self.id);
            match next {
                Next::Data(data) => {
                    self.process.consumed.notify_one();
                    return Ok(Some(self.lend(start.unwrap_or_default(), data)));
                }
                Next::End(end) => {
                    self.finished = true;
                    return Ok(Some(event(Event::End(end))));
                }
                Next::CutOff => {
                    let message = "this stream fell too far behind another reader of the process, and was cut off";
                    return Err(RpcError::new(Code::DataLoss, message));
                }
                Next::Wait => progress.await,
            }
        }
        Ok(None)
    }

    fn keepalive(&self) -> Bytes {
        event(Event::Keepalive(Empty {}))
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.process.output.lock().detach(self.id);
        self.process.consumed.notify_one();
        self.guest.processes.trim();
    }
}

async fn write(process: &Process, input: &Input) -> Result<(), RpcError> {
    let pid = process.pid;
    let mut bytes = match (input, process.has_terminal) {
        (Input::Stdin(bytes), false) | (Input::Pty(bytes), true) => &bytes[..],
        (Input::Stdin(_), true) => {
            return Err(internal(format!("process {pid} runs in a terminal: send it pty input")));
        }
        (Input::Pty(_), false) => return Err(internal(format!("process {pid} has no terminal: send it stdin"))),
    };
    let closed = || internal(format!("the stdin of process {pid} is closed, or the process was started without one"));
    let writing = async {
        let _turn = process.input_turn.lock().await;
        let fd = process.input.lock().clone().ok_or_else(closed)?;
        while !bytes.is_empty() {
            let mut ready = fd.writable().await.map_err(internal)?;
            match rustix::io::write(fd.get_ref(), bytes) {
                Ok(len) => bytes = &bytes[len..],
                Err(rustix::io::Errno::AGAIN) if !ready.ready().is_write_closed() => ready.clear_ready(),
                Err(_) => return Err(closed()),
            }
        }
        Ok(())
    };
    tokio::select! {
        biased;
        result = writing => result,
        () = process.ended() => Err(internal(format!("process {pid} ended before it took all of the input"))),
    }
}

async fn stream_input(guest: &Guest, messages: &mut Messages) -> Result<Empty, RpcError> {
    let mut target = None;
    while let Some(message) = messages.next().await? {
        match message {
            StreamInputRequest::Start { process } => target = Some(guest.processes.running(&process)?),
            StreamInputRequest::Data { input } => {
                write(
                    target.as_ref().ok_or_else(|| invalid("the stream must name its process before any data"))?,
                    &input,
                )
                .await?;
            }
            StreamInputRequest::Keepalive(_) => {}
        }
    }
    Ok(Empty {})
}

async fn close_stdin(guest: &Guest, request: ProcessRequest) -> Result<(), RpcError> {
    let process = guest.processes.running(&request.process)?;
    if process.has_terminal {
        return Err(internal(format!("process {} runs in a terminal: send it Ctrl-D (0x04) instead", process.pid)));
    }
    let _turn = process.input_turn.lock().await;
    process.input.lock().take();
    Ok(())
}

fn resize(guest: &Guest, request: &UpdateRequest) -> Result<(), RpcError> {
    let process = guest.processes.running(&request.process)?;
    let Some(pty) = request.pty else { return Ok(()) };
    let terminal = process.input.lock().clone().filter(|_| process.has_terminal);
    let terminal = terminal.ok_or_else(|| internal(format!("process {} has no terminal", process.pid)))?;
    rustix::termios::tcsetwinsize(terminal.get_ref(), launch::window(pty.size)?)
        .map_err(|error| internal(format!("cannot resize the terminal: {error}")))
}

async fn signal(guest: &Guest, request: SendSignalRequest) -> Result<(), RpcError> {
    let process = guest.processes.running(&request.process)?;
    let (pid, exited) = (process.pid, process.has_exited());
    // A failure means that there is nobody left to signal.
    let _ = match request.signal {
        Signal::Unspecified => return Err(invalid("the signal must be SIGNAL_SIGTERM or SIGNAL_SIGKILL")),
        Signal::Term if !exited => os::kill_process(pid, os::Signal::TERM),
        // A pid is not given out again while its group has a member. So if it has been, the group is a stranger's.
        Signal::Kill if !exited || os::test_kill_process(pid).is_err() => os::kill_process_group(pid, os::Signal::KILL),
        Signal::Term | Signal::Kill => Ok(()),
    };
    process.signalled.notify_one();
    if request.signal == Signal::Kill {
        let _ = tokio::time::timeout(KILL_WAIT, process.ended()).await;
    }
    Ok(())
}
