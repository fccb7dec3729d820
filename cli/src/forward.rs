//! `hotbed port-forward`: plain TCP from this machine to ports of a sandbox.

use std::{
    io::{self, Write},
    net::{IpAddr, Ipv4Addr, SocketAddr},
    num::NonZero,
    process::ExitCode,
    str::FromStr,
    time::Duration,
};

use anyhow::{Context, anyhow, bail};
use clap::Args;
use futures_util::future::join_all;
use hotbed_client::Client;
use hotbed_protocol::{SandboxId, route::is_envds};
use serde_json::json;
use tokio::net::{TcpListener, TcpStream};

use crate::output;

const BUFFER: usize = 64 << 10;
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

#[derive(Args)]
#[command(after_help = "Example:\n  hotbed port-forward \"$id\" 5432 2222:22 0:8000")]
pub(crate) struct PortForward {
    /// The sandbox
    id: SandboxId,
    /// A port of the sandbox, and the local one for it if that differs. 0 takes any that is free
    #[arg(required = true, value_name = "[LOCAL:]PORT")]
    ports: Vec<Pair>,
    /// The local address to listen on. Whoever reaches it reaches the ports, with no key
    #[arg(long, value_name = "IP", default_value_t = Ipv4Addr::LOCALHOST.into())]
    address: IpAddr,
    /// Print JSON, as in a pipe
    #[arg(long)]
    json: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Pair {
    local: u16,
    port: u16,
}

impl FromStr for Pair {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (local, port) = text.split_once(':').unwrap_or((text, text));
        let port = port.parse::<NonZero<u16>>().map_err(|_| "PORT must be a number from 1 to 65535")?.get();
        let local = local.parse().map_err(|_| "LOCAL must be a number from 0 to 65535")?;
        if is_envds(port) {
            Err(format!("port {port} is envd's, and cannot be forwarded"))
        } else {
            Ok(Self { local, port })
        }
    }
}

impl PortForward {
    /// Runs until a signal ends the process, or a connection finds that the sandbox is gone.
    pub(crate) fn run(self) -> anyhow::Result<ExitCode> {
        let client = crate::auth::client()?;
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(self.serve(client))
    }

    async fn serve(&self, client: Client) -> anyhow::Result<ExitCode> {
        client.get(&self.id).await?;
        let mut listeners = Vec::new();
        for &Pair { local, port } in &self.ports {
            let address = SocketAddr::new(self.address, local);
            let listener = TcpListener::bind(address)
                .await
                .with_context(|| format!("cannot listen on {address} (0:{port} takes any free port)"))?;
            listeners.push((listener.local_addr()?, listener, port));
        }
        if output::wants_json(self.json) {
            let rows: Vec<_> =
                listeners.iter().map(|(local, _, port)| json!({ "local": local, "port": port })).collect();
            // On one line, so that a script can read it while this process runs on.
            output::print(&format!("{}\n", json!(rows)))?;
        } else {
            let rows = listeners.iter().map(|(local, _, port)| [local.to_string(), port.to_string()]);
            output::print_table(["LOCAL", "PORT"], rows)?;
            let _ = writeln!(io::stderr(), "Forwarding. Ctrl-C stops.");
        }

        let gone = tokio_util::sync::CancellationToken::new();
        let accepting = listeners.iter().map(async |(_, listener, port)| {
            loop {
                let Ok((local, _)) = listener.accept().await else {
                    tokio::time::sleep(ACCEPT_BACKOFF).await;
                    continue;
                };
                let (client, id, port, gone) = (client.clone(), self.id.clone(), *port, gone.clone());
                tokio::spawn(async move {
                    match carry(&client, &id, port, local).await {
                        Err(error) if error.is_not_found() => gone.cancel(),
                        Err(error) => output::report(&anyhow!(error).context(format!("port {port}"))),
                        Ok(()) => {}
                    }
                });
            }
        });
        gone.run_until_cancelled(join_all(accepting)).await;
        bail!("sandbox {} is gone", self.id)
    }
}

async fn carry(client: &Client, id: &SandboxId, port: u16, mut local: TcpStream) -> Result<(), hotbed_client::Error> {
    let mut remote = client.open_port(id, port).await?;
    let _ = local.set_nodelay(true);
    // Either side may go away at any time, which the other then sees.
    let _ = tokio::io::copy_bidirectional_with_sizes(&mut local, &mut remote, BUFFER, BUFFER).await;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pair_is_one_port_or_two() {
        for (text, local, port) in [("80", 80, 80), ("8080:80", 8080, 80), ("0:65535", 0, 65535)] {
            assert_eq!(text.parse(), Ok(Pair { local, port }));
        }
        for text in ["", "0", "1:0", "65536", ":80", "80:", "1:2:3", "http", "1:49982"] {
            assert!(text.parse::<Pair>().is_err(), "{text}");
        }
    }
}
