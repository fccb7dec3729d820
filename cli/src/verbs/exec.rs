//! `exec`: a command in a sandbox, used as if it ran here.

use std::{io, process::ExitCode, time::Duration};

use anyhow::anyhow;
use clap::Args;
use hotbed_client::Client;
use hotbed_protocol::envd::process::{Config, Output, StartRequest};
use tokio::io::{AsyncWrite, AsyncWriteExt, stderr, stdin, stdout};

use super::{
    args::{Surroundings, Target, seconds},
    command::{self, Outcome},
    signals::Stops,
};
use crate::output;

const HELP: &str = "\
No shell reads the arguments. For pipes or variables, ask for one:
  hotbed exec ID -- bash -lc 'ls | wc -l'

Exit code: the command's, or 128+N if signal N ended it; 124 after --timeout; 125 if hotbed itself failed.
Ctrl-C is passed on. The command is killed 5 seconds later, or at a second Ctrl-C.";

#[derive(Args)]
#[command(after_help = HELP)]
pub(crate) struct Exec {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    surroundings: Surroundings,
    /// End the command after this long: seconds, or a time such as 15m [default: never]
    #[arg(short, long, value_name = "TIME", value_parser = seconds)]
    timeout: Option<u32>,
    /// Leave stdin unread, and give the command /dev/null
    #[arg(short, long)]
    no_stdin: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

impl Exec {
    pub(super) async fn run(mut self, client: &Client) -> anyhow::Result<ExitCode> {
        let envd = self.target.open(client).await?;
        let config = Config { cmd: self.command.remove(0), args: self.command, ..Config::default() };
        let start = StartRequest {
            process: self.surroundings.around(config),
            stdin: Some(!self.no_stdin),
            ..Default::default()
        };
        let limit = self.timeout.map(|seconds| Duration::from_secs(seconds.into()));
        let input = async |process: &_| {
            if !self.no_stdin {
                command::feed(process, stdin()).await?;
                process.close_stdin().await?;
            }
            Ok(None)
        };
        let outcome = command::run(&envd, &start, limit, &mut Stops::catch()?, input, show).await?;
        if outcome == Outcome::TimedOut {
            output::report(&anyhow!("the command reached its --timeout, and was ended"));
        }
        Ok(outcome.exit_code().into())
    }
}

/// Writes a command's output to the same stream of this process.
pub(super) async fn show(output: Output) -> anyhow::Result<()> {
    match output {
        Output::Stdout(bytes) | Output::Pty(bytes) => Ok(write(stdout(), &bytes).await?),
        Output::Stderr(bytes) => Ok(write(stderr(), &bytes).await?),
    }
}

/// Writes to stdout or stderr without blocking the runtime, so that a stuck reader does not hold up Ctrl-C.
pub(super) async fn write(mut stream: impl AsyncWrite + Unpin, bytes: &[u8]) -> io::Result<()> {
    stream.write_all(bytes).await.map_err(output::write_failed)?;
    stream.flush().await.map_err(output::write_failed)
}
