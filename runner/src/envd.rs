//! The host's side of envd. Whatever comes from it is bounded in size and in time.

mod command;
mod control;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, time::Duration};

use hotbed_protocol::{
    envd::process::{Pty, Size},
    guest::{CONTROL_PORT, ENVD_PORT, Identity, Reply, Request},
    random_bytes,
};
use tokio::{io::BufReader, net::TcpStream, sync::Mutex};

pub(crate) use self::command::{Command, Heard};
use crate::{
    error::{Doing, Error, describe, within},
    net::NetSlot,
};

const REPLY_LIMIT: Duration = Duration::from_secs(30);

/// The message that starts a guest's next life, as of now.
pub(crate) fn adoption(identity: &Identity, rehearsal: bool) -> Request {
    Request::Adopt { identity: identity.clone(), now: jiff::Timestamp::now(), seed: random_bytes(), rehearsal }
}

fn span_name(request: &Request) -> &'static str {
    match request {
        Request::Adopt { .. } => "envd adopt",
        Request::Freeze => "envd freeze",
        Request::Thaw { .. } => "envd thaw",
        Request::Sync => "envd sync",
        Request::Mount { .. } => "envd mount",
        _ => "envd ask",
    }
}

/// The way into one guest.
pub(crate) struct Envd {
    slot: NetSlot,
    /// Empty during a call, so that a call which fails or is given up on takes its connection with it.
    control: Mutex<Option<BufReader<TcpStream>>>,
}

impl Envd {
    pub(crate) fn new(slot: NetSlot) -> Self {
        Self { slot, control: Mutex::default() }
    }

    pub(crate) fn slot(&self) -> &NetSlot {
        &self.slot
    }

    /// Waits, for as long as the caller does, until envd answers. Returns the version of its control channel.
    pub(crate) async fn wait_until_up(&self) -> Result<u32, Error> {
        loop {
            match self.exchange(&Request::Ping).await {
                Ok(Reply::Pong { version }) => return Ok(version),
                Ok(_) => return Err(Error::Envd("it answered a ping with something else".into())),
                Err(_) => tokio::time::sleep(Duration::from_millis(20)).await,
            }
        }
    }

    /// Gives a restored guest the time, fresh randomness and an identity.
    pub(crate) async fn adopt(&self, identity: &Identity, rehearsal: bool) -> Result<(), Error> {
        self.call(&adoption(identity, rehearsal)).await.map(drop)
    }

    pub(crate) async fn call(&self, request: &Request) -> Result<Reply, Error> {
        self.call_within(REPLY_LIMIT, request).await
    }

    pub(crate) async fn call_within(&self, limit: Duration, request: &Request) -> Result<Reply, Error> {
        let exchange = hotbed_observe::call(span_name(request), self.exchange(request));
        let reply = match within(limit, "the answer of envd", exchange).await {
            Ok(Reply::Failed(reason)) => Err(Error::Envd(reason)),
            other => other,
        };
        // A client asked for these, and should learn that its guest is at fault and not the node.
        let is_for_a_client = matches!(request, Request::Metrics | Request::Logs);
        reply.map_err(|error| if is_for_a_client { Error::Unresponsive(describe(&error)) } else { error })
    }

    async fn exchange(&self, request: &Request) -> Result<Reply, Error> {
        let mut kept = self.control.lock().await;
        let mut connection = match kept.take() {
            Some(connection) => connection,
            None => BufReader::new(self.slot.connect(CONTROL_PORT).await.doing("talk to envd")?),
        };
        let reply = control::exchange(&mut connection, request).await.doing("talk to envd")?;
        *kept = Some(connection);
        Ok(reply)
    }

    /// Runs bash to its end as an SDK would, for as long as the caller waits. It must succeed.
    pub(crate) async fn run(&self, arguments: &[&str], on_output: impl FnMut() + Send) -> Result<(), Error> {
        self.start(arguments, None, on_output).await
    }

    /// Starts a user's command in a login shell, with the identity's user, folder and variables.
    pub(crate) async fn spawn(&self, script: &str) -> Result<Command, Error> {
        Command::login(self.connect().await?, script, None, BTreeMap::new()).await
    }

    /// The same with more variables, and a tag by which a copy of the guest finds it.
    pub(crate) async fn spawn_tagged(
        &self,
        script: &str,
        tag: &str,
        envs: BTreeMap<String, String>,
    ) -> Result<Command, Error> {
        Command::login(self.connect().await?, script, Some(tag), envs).await
    }

    pub(crate) async fn attach(&self, tag: &str) -> Result<Command, Error> {
        Command::attach(self.connect().await?, tag).await
    }

    async fn connect(&self) -> Result<TcpStream, Error> {
        self.slot.connect(ENVD_PORT).await.doing("connect to envd")
    }

    /// Has an interactive shell on a terminal read one command.
    pub(crate) async fn use_terminal(&self) -> Result<(), Error> {
        let script = "TERM=xterm-256color LC_ALL=C.UTF-8 HISTFILE= exec bash -i -l <<< 'echo $TERM'";
        self.start(&["-c", script], Some(Pty { size: Size { cols: 80, rows: 24 } }), || ()).await
    }

    async fn start(&self, arguments: &[&str], pty: Option<Pty>, on_output: impl FnMut() + Send) -> Result<(), Error> {
        command::bash(self.connect().await?, arguments, pty, on_output).await
    }
}
