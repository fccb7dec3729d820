//! Commands in a sandbox.

use std::time::Duration;

use hotbed_protocol::envd::{
    Code, Empty, KEEPALIVE_HEADER, STREAM_CONTENT_TYPE, TIMEOUT_HEADER,
    frame::{self, Decoder, Frame},
    process::{
        End, Event, EventResponse, Input, Output, ProcessRequest, Pty, Selector, SendInputRequest, SendSignalRequest,
        Signal, Size, StartRequest, UpdateRequest,
    },
};
use reqwest::{Response, header::CONTENT_TYPE};
use serde::Serialize;

use crate::{
    Envd, Error,
    http::{CALL_TIMEOUT, MAX_REPLY, send},
};

const SERVICE: &str = "process.Process";
/// Short enough for the proxies that drop a connection after an idle minute.
const KEEPALIVE_SECONDS: u32 = 30;

/// How envd names the signals from 1 up. The reply has no number.
#[rustfmt::skip]
const SIGNAL_NAMES: [&str; 31] = [
    "hangup", "interrupt", "quit", "illegal instruction", "trace/breakpoint trap", "aborted", "bus error",
    "floating point exception", "killed", "user defined signal 1", "segmentation fault", "user defined signal 2",
    "broken pipe", "alarm clock", "terminated", "stack fault", "child exited", "continued", "stopped (signal)",
    "stopped", "stopped (tty input)", "stopped (tty output)", "urgent I/O condition", "CPU time limit exceeded",
    "file size limit exceeded", "virtual timer expired", "profiling timer expired", "window changed", "I/O possible",
    "power failure", "bad system call",
];

/// What a shell would report for this end: the exit code, or 128 plus the signal. 255 if it is neither.
pub fn exit_code(end: &End) -> u8 {
    let signal = || {
        let name = end.status.strip_prefix("signal: ")?.trim_end_matches(" (core dumped)");
        let named = (1..).zip(SIGNAL_NAMES).find(|(_, known)| *known == name).map(|(number, _)| number);
        named.or_else(|| name.strip_prefix("signal ")?.parse::<u8>().ok())?.checked_add(128)
    };
    if end.exited { u8::try_from(end.exit_code).ok() } else { signal() }.unwrap_or(u8::MAX)
}

impl Envd {
    /// Starts a command. After `limit`, envd kills it even if this client has gone.
    pub async fn start(&self, start: &StartRequest, limit: Option<Duration>) -> Result<(Process, Events), Error> {
        let request = self.rpc(SERVICE, "Start").header(CONTENT_TYPE, STREAM_CONTENT_TYPE);
        let request = request.header(KEEPALIVE_HEADER, KEEPALIVE_SECONDS).body(frame::message(start));
        let request =
            limit.iter().fold(request, |request, limit| request.header(TIMEOUT_HEADER, limit.as_millis().to_string()));
        let started = async {
            let mut events = Events { response: send(request).await?, decoder: Decoder::new(MAX_REPLY), end: None };
            match events.event().await? {
                Some(Event::Start { pid }) => Ok((Process { envd: self.clone(), pid }, events)),
                _ => Err(Error::malformed("the command's stream does not begin with its start")),
            }
        };
        let late = |_| Error::Broken("the sandbox did not answer in time".into());
        tokio::time::timeout(CALL_TIMEOUT, started).await.map_err(late)?
    }
}

/// What a command writes, and how it ends.
#[derive(Debug)]
pub struct Events {
    response: Response,
    decoder: Decoder,
    end: Option<End>,
}

impl Events {
    /// The next output, or `None` once the command is over.
    pub async fn output(&mut self) -> Result<Option<Output>, Error> {
        while self.end.is_none() {
            match self.event().await? {
                Some(Event::Data(output)) => return Ok(Some(output)),
                Some(Event::End(end)) => self.end = Some(end),
                Some(Event::Start { .. } | Event::Keepalive(_)) => {}
                None => return Err(Error::Broken("the stream ended before the command did".into())),
            }
        }
        Ok(None)
    }

    /// Waits until the command is over, and drops the output that was not read.
    pub async fn end(mut self) -> Result<End, Error> {
        while self.output().await?.is_some() {}
        Ok(self.end.expect("the output ends only with the command"))
    }

    async fn event(&mut self) -> Result<Option<Event>, Error> {
        loop {
            match self.decoder.next_frame().map_err(Error::malformed)? {
                Some(Frame::Message(json)) => {
                    let EventResponse { event } = serde_json::from_slice(&json).map_err(Error::malformed)?;
                    return Ok(Some(event));
                }
                Some(Frame::End(failure)) => return failure.map_or(Ok(None), |error| Err(error.into())),
                None => match self.response.chunk().await? {
                    Some(chunk) => self.decoder.push(&chunk),
                    None => return Ok(None),
                },
            }
        }
    }
}

/// A command that was started. Since it may end at any moment, acting on one that has ended is no error.
#[derive(Debug)]
pub struct Process {
    envd: Envd,
    pid: u32,
}

impl Process {
    /// Its id in the guest, which is also that of its process group.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// Writes to it, and waits for as long as it takes to read. Returns false if it takes no more input.
    pub async fn send(&self, input: Input) -> Result<bool, Error> {
        let request = SendInputRequest { process: Selector::Pid(self.pid), input };
        match send(self.envd.rpc(SERVICE, "SendInput").json(&request)).await {
            // Reading the reply to its end frees the connection for the next write.
            Ok(response) => crate::http::json(response).await.map(|Empty {}| true),
            Err(error) if matches!(error.code(), Some(Code::NotFound | Code::Internal)) => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Ends its standard input.
    pub async fn close_stdin(&self) -> Result<(), Error> {
        self.call("CloseStdin", &ProcessRequest { process: Selector::Pid(self.pid) }).await
    }

    /// Changes the size of its terminal.
    pub async fn resize(&self, size: Size) -> Result<(), Error> {
        self.call("Update", &UpdateRequest { process: Selector::Pid(self.pid), pty: Some(Pty { size }) }).await
    }

    /// Kills it and its process group.
    pub async fn kill(&self) -> Result<(), Error> {
        self.call("SendSignal", &SendSignalRequest { process: Selector::Pid(self.pid), signal: Signal::Kill }).await
    }

    async fn call(&self, method: &str, message: &impl Serialize) -> Result<(), Error> {
        match self.envd.unary::<Empty>(SERVICE, method, message).await {
            Err(error) if error.code() != Some(Code::NotFound) => Err(error),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_end_gives_the_code_that_a_shell_would() {
        let exited = |code| exit_code(&End { exit_code: code, exited: true, ..End::default() });
        assert_eq!([0, 7, 255, 256, -1].map(exited), [0, 7, 255, 255, 255]);
        let signalled = |name| exit_code(&End { exit_code: -1, status: format!("signal: {name}"), ..End::default() });
        let names =
            ["hangup", "killed", "segmentation fault (core dumped)", "bad system call", "signal 34", "signal 200", "?"];
        assert_eq!(names.map(signalled), [129, 137, 139, 159, 162, 255, 255]);
    }
}
