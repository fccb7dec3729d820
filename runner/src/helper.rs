//! The processes that a runner starts from its own program, and that outlive it: the store and the egress proxy.

use std::{
    os::{fd::AsFd, unix::process::CommandExt},
    process::{Command, Stdio},
    time::Duration,
};

use hotbed_images::store::Connection;
use tokio::process::Child;

use crate::error::{Doing, Error, within};

const START_LIMIT: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(2);

/// Starts a helper, and repeats `greet` until that gives something. Its standard input is the store's FUSE connection,
/// if there is one. After a failure no process is left.
pub(crate) async fn start<T, F: Future<Output = Result<Option<T>, Error>>>(
    name: &'static str,
    mut command: Command,
    connection: Option<&Connection>,
    greet: impl Fn() -> F,
) -> Result<(Child, T), Error> {
    let input = connection.map(|it| it.as_fd().try_clone_to_owned()).transpose().doing("pass the FUSE mount on")?;
    // In a group of its own, so that Ctrl-C does not take it from under the VMs.
    command.process_group(0).stdin(input.map_or_else(Stdio::null, Stdio::from)).stdout(Stdio::null());
    let mut child = tokio::process::Command::from(command).spawn().doing("start a helper process")?;
    let ready = async {
        loop {
            if let Some(status) = child.try_wait().doing("wait for a helper process")? {
                return Err(Error::Setting(format!("{name} ended as it started ({status})")));
            }
            if let Some(greeting) = greet().await? {
                return Ok(greeting);
            }
            tokio::time::sleep(POLL).await;
        }
    };
    match within(START_LIMIT, name, ready).await {
        Ok(greeting) => Ok((child, greeting)),
        Err(error) => {
            let _ = child.kill().await;
            Err(error)
        }
    }
}
