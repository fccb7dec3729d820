//! Running the programs that build the guest.

use std::{
    collections::VecDeque,
    io::{BufRead, BufReader},
    os::unix::process::CommandExt,
    process::{Command, Stdio},
    sync::mpsc::{RecvTimeoutError, channel},
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process_group};

use super::Progress;
use crate::{Context, Error};

const LINES_IN_AN_ERROR: usize = 25;

/// A command that also finds the programs in `sbin`, which `sudo` may have dropped from the path.
pub(super) fn command(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env("PATH", format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap_or_else(|_| "/usr/bin".into())));
    command.env("LC_ALL", "C");
    command
}

/// Runs `command` to its end, and shows its output as progress.
pub(super) fn run(command: &mut Command, progress: &dyn Progress) -> Result<(), Error> {
    let program = command.get_program().to_string_lossy().into_owned();
    let (reader, writer) = std::io::pipe().context("run", &program)?;
    command.stdin(Stdio::null()).stdout(writer.try_clone().context("run", &program)?).stderr(writer);
    let spawned = command.process_group(0).spawn();
    // The pipe reaches its end only once the command lets go of its copies.
    command.stdout(Stdio::null()).stderr(Stdio::null());
    let mut child = spawned.context("run", &program)?;

    let (sender, lines) = channel();
    std::thread::spawn(move || {
        let mut lines = BufReader::new(reader).split(b'\n').map_while(Result::ok);
        lines.try_for_each(|line| sender.send(String::from_utf8_lossy(&line).trim().to_owned()))
    });
    let mut tail = VecDeque::new();
    loop {
        match lines.recv_timeout(Duration::from_millis(100)) {
            Ok(line) => {
                progress.detail(&line);
                tail.push_back(line);
                tail.drain(..tail.len().saturating_sub(LINES_IN_AN_ERROR));
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => break,
        }
        if progress.is_cancelled() {
            let _ = kill_process_group(Pid::from_child(&child), Signal::KILL);
        }
    }
    match child.wait().context("wait for", &program)? {
        _ if progress.is_cancelled() => Err(Error::Cancelled),
        status if status.success() => Ok(()),
        status => Err(Error::Tool { program, status, output: Vec::from(tail).join("\n") }),
    }
}
