//! Runs a command in a sandbox, and does not leave it running when this process gives up on it.

use std::{future, pin::pin, time::Duration};

use anyhow::Context;
use bytes::BytesMut;
use hotbed_client::{Envd, Process, exit_code};
use hotbed_protocol::envd::process::{Config, Input, Output, StartRequest};
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    time::{sleep, timeout},
};

use super::signals::{Stop, Stops};

/// How long a command has to end by itself once it is told to, and how long the sandbox has to take each message.
const GRACE: Duration = Duration::from_secs(5);
/// The exit code after the time limit, as `timeout(1)` has it.
const TIMED_OUT: u8 = 124;
const INPUT_CHUNK: usize = 256 << 10;

/// How a command came to its end.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Outcome {
    /// By itself, with this code.
    Ended(u8),
    /// This process was told to stop.
    Stopped(Stop),
    /// Its time limit passed.
    TimedOut,
}

impl Outcome {
    pub(super) fn exit_code(self) -> u8 {
        match self {
            Self::Ended(code) => code,
            Self::Stopped(stop) => stop.exit_code(),
            Self::TimedOut => TIMED_OUT,
        }
    }
}

/// A request for `program` with no input.
pub(super) fn request(program: &str, args: &[&str]) -> StartRequest {
    let args = args.iter().map(|arg| (*arg).to_owned()).collect();
    let process = Config { cmd: program.to_owned(), args, ..Config::default() };
    StartRequest { process, stdin: Some(false), ..StartRequest::default() }
}

/// Runs a command. `input` feeds it, and may return a reason to stop it; `output` takes what it writes. If either
/// fails, the command is killed, so it never takes a broken input for a whole one.
pub(super) async fn run(
    envd: &Envd,
    start: &StartRequest,
    limit: Option<Duration>,
    stops: &mut Stops,
    input: impl AsyncFnOnce(&Process) -> anyhow::Result<Option<Stop>>,
    mut output: impl AsyncFnMut(Output) -> anyhow::Result<()>,
) -> anyhow::Result<Outcome> {
    // envd's own limit ends only the leader, so it is set later, for the case that this process is gone by then.
    let mut starting = pin!(envd.start(start, limit.map(|limit| limit + 3 * GRACE)));
    let (process, mut events) = tokio::select! {
        started = &mut starting => started?,
        stop = stops.next() => {
            if let Ok(Ok((process, _))) = timeout(GRACE, starting).await {
                kill(&process).await?;
            }
            return Ok(Outcome::Stopped(stop));
        }
    };

    let mut ending = pin!(async {
        while let Some(data) = events.output().await? {
            output(data).await?;
        }
        anyhow::Ok(Outcome::Ended(exit_code(&events.end().await?)))
    });
    let feeding = async {
        match input(&process).await? {
            Some(stop) => Ok(Outcome::Stopped(stop)),
            None => future::pending().await,
        }
    };
    let outcome = tokio::select! {
        outcome = &mut ending => outcome,
        outcome = feeding => outcome,
        stop = stops.next() => Ok(Outcome::Stopped(stop)),
        () = sleep(limit.unwrap_or_default()), if limit.is_some() => Ok(Outcome::TimedOut),
    };

    let stop = match outcome {
        Ok(Outcome::Ended(_)) => return outcome,
        // An interactive shell ignores the other signals, and passes a hangup on to its jobs.
        Ok(_) if start.pty.is_some() => Stop::Hup,
        Ok(Outcome::Stopped(stop)) => stop,
        Ok(Outcome::TimedOut) => Stop::Term,
        Err(error) => {
            // The first error is the cause. If it is that the sandbox is gone, the kill only fails in the same way.
            let _ = kill(&process).await;
            return Err(error);
        }
    };
    let patience = async {
        if let Ok(Ok(0)) = timeout(GRACE, pass_on(envd, &process, stop)).await {
            sleep(GRACE).await;
        }
    };
    let ended = tokio::select! {
        outcome = ending => outcome.is_ok(),
        () = patience => false,
        _ = stops.next() => false,
    };
    if !ended {
        kill(&process).await?;
    }
    outcome
}

/// Signals the command's process group, as a terminal would. envd's own call cannot: it has no SIGINT.
async fn pass_on(envd: &Envd, process: &Process, stop: Stop) -> Result<u8, hotbed_client::Error> {
    let script = format!("kill -{} -{}", stop as u8, process.pid());
    let (_, events) = envd.with_user(Some("root")).start(&request("/bin/sh", &["-c", &script]), Some(GRACE)).await?;
    Ok(exit_code(&events.end().await?))
}

async fn kill(process: &Process) -> anyhow::Result<()> {
    let failed = || format!("the command may still be running, as process {}", process.pid());
    timeout(GRACE, process.kill()).await.with_context(failed)?.with_context(failed)
}

/// Copies `source` to the command's stdin until it ends or the command stops reading. The caller closes the stdin.
pub(super) async fn feed(process: &Process, mut source: impl AsyncRead + Unpin) -> anyhow::Result<()> {
    loop {
        let mut chunk = BytesMut::with_capacity(INPUT_CHUNK);
        if source.read_buf(&mut chunk).await.context("cannot read the input")? == 0
            || !process.send(Input::Stdin(chunk.freeze())).await?
        {
            return Ok(());
        }
    }
}
