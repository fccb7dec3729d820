//! `connect`: a shell in a sandbox, in this terminal.

use std::{
    io::{self, IsTerminal},
    process::ExitCode,
};

use anyhow::{Context, ensure};
use clap::Args;
use hotbed_client::{Client, Process};
use hotbed_protocol::envd::process::{Input, Pty, Size, StartRequest};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use tokio::{
    io::AsyncReadExt,
    signal::unix::{Signal, SignalKind, signal},
    sync::mpsc,
};

use super::{
    args::{Surroundings, Target},
    command, exec,
    signals::{Stop, Stops},
};

/// What E2B's clients give a terminal. The user's own TERM may name one that the guest has no description of.
const TERMINAL_VARIABLES: [(&str, &str); 3] = [("TERM", "xterm-256color"), ("LANG", "C.UTF-8"), ("LC_ALL", "C.UTF-8")];
const FALLBACK_SIZE: Size = Size { cols: 80, rows: 24 };
/// How many reads of the keyboard may wait for the sandbox.
const TYPED_AHEAD: usize = 1024;

const HELP: &str = "\
Leave with `exit`, whose code becomes this command's. If the shell hangs, type Enter ~ . to hang up.
The sandbox goes on afterwards, and its deadline does not move: see `hotbed timeout`.";

#[derive(Args)]
#[command(after_help = HELP)]
pub(crate) struct Connect {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    surroundings: Surroundings,
}

impl Connect {
    pub(super) async fn run(self, client: &Client) -> anyhow::Result<ExitCode> {
        ensure!(io::stdin().is_terminal(), "connect needs a terminal; in a script, use `hotbed exec ID -- bash`");
        let envd = self.target.open(client).await?;
        let resizes = signal(SignalKind::window_change())?;
        let mut shell = command::request("/bin/bash", &["-i", "-l"]).process;
        shell.envs = TERMINAL_VARIABLES.map(|(name, value)| (name.to_owned(), value.to_owned())).into();
        let start = StartRequest {
            process: self.surroundings.around(shell),
            pty: Some(Pty { size: size() }),
            ..Default::default()
        };

        // Signals are caught first, so that none can end this process while the terminal is raw.
        let mut stops = Stops::catch()?;
        let _raw = RawMode::enter().context("cannot put the terminal in raw mode")?;
        let input = async |process: &Process| {
            let (typed, queue) = mpsc::channel(TYPED_AHEAD);
            // The keyboard is read apart from the sending, so that hanging up works when the sandbox takes nothing.
            tokio::select! {
                () = read_keys(typed) => Ok(Some(Stop::Hup)),
                Err(error) = send_keys(process, queue, resizes) => Err(error),
            }
        };
        Ok(command::run(&envd, &start, None, &mut stops, input, exec::show).await?.exit_code().into())
    }
}

/// Returns when the user hangs up or the terminal has gone.
async fn read_keys(typed: mpsc::Sender<Vec<u8>>) {
    let (mut keyboard, mut buffer, mut escape) = (tokio::io::stdin(), [0; 4096], Escape::LineStart);
    while let Ok(len @ 1..) = keyboard.read(&mut buffer).await {
        let Some(keys) = escape.filter(&buffer[..len]) else { return };
        if !keys.is_empty() && typed.send(keys).await.is_err() {
            return;
        }
    }
}

async fn send_keys(process: &Process, mut queue: mpsc::Receiver<Vec<u8>>, mut resizes: Signal) -> anyhow::Result<()> {
    let mut batch = Vec::new();
    loop {
        tokio::select! {
            // What is typed after a resize must find the new size. A resize that fails is not worth the session.
            biased;
            _ = resizes.recv() => drop(process.resize(size()).await),
            count = queue.recv_many(&mut batch, 64) => {
                if count == 0 {
                    return Ok(());
                }
                process.send(Input::Pty(batch.drain(..).flatten().collect())).await?;
            }
        }
    }
}

fn size() -> Size {
    match tcgetwinsize(io::stdin()) {
        Ok(size) if size.ws_col > 0 && size.ws_row > 0 => Size { cols: size.ws_col.into(), rows: size.ws_row.into() },
        _ => FALLBACK_SIZE,
    }
}

/// Keeps the terminal raw until it is dropped.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> io::Result<Self> {
        let before = tcgetattr(io::stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        // This fails only if the terminal is gone.
        let _ = tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}

/// Finds ssh's escape in what is typed: `~.` at the start of a line hangs up, and `~~` there is one `~`.
#[derive(Clone, Copy)]
enum Escape {
    LineStart,
    Tilde,
    InLine,
}

impl Escape {
    /// The keys to pass on, or `None` to hang up.
    fn filter(&mut self, typed: &[u8]) -> Option<Vec<u8>> {
        let mut keys = Vec::with_capacity(typed.len() + 1);
        for &key in typed {
            match (*self, key) {
                (Self::LineStart, b'~') => {
                    *self = Self::Tilde;
                    continue;
                }
                (Self::Tilde, b'.') => return None,
                (Self::Tilde, b'~') | (Self::LineStart | Self::InLine, _) => keys.push(key),
                (Self::Tilde, _) => keys.extend([b'~', key]),
            }
            *self = if matches!(key, b'\r' | b'\n') { Self::LineStart } else { Self::InLine };
        }
        Some(keys)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What reaches the shell, which must not depend on how the keys were grouped into reads.
    fn passed_on(typed: &str) -> Option<String> {
        let mut escape = Escape::LineStart;
        let singly: Option<Vec<_>> = typed.bytes().map(|key| escape.filter(&[key])).collect();
        let at_once = Escape::LineStart.filter(typed.as_bytes());
        assert_eq!(singly.map(|keys| keys.concat()), at_once);
        at_once.map(|keys| String::from_utf8(keys).unwrap())
    }

    #[test]
    fn a_tilde_and_a_dot_hang_up_only_at_the_start_of_a_line() {
        assert_eq!(passed_on("~."), None);
        assert_eq!(passed_on("sleep 9\r~."), None);
        for text in ["ls ~.\r", "~/bin/x\r", "~\r", "\x03é"] {
            assert_eq!(passed_on(text).as_deref(), Some(text));
        }
        assert_eq!(passed_on("~~.").as_deref(), Some("~."));
    }
}
