//! `network`, and the flags that `start` shares with it.

use std::{fmt::Display, net::Ipv4Addr, process::ExitCode};

use anyhow::Context;
use clap::Args;
use hotbed_client::Client;
use hotbed_protocol::{
    SandboxId,
    api::{NewNetwork, SetNetwork},
};
use serde_json::json;

use super::report::{describe, print_ids};
use crate::output;

/// What a sandbox may reach.
#[derive(Args)]
#[command(next_help_heading = "Network")]
pub(super) struct Outbound {
    /// Let it reach nothing but what --allow names
    #[arg(long)]
    no_internet: bool,
    /// Let it reach this address, range, domain or *.domain. Without --deny, it reaches nothing else (repeatable)
    #[arg(long, value_name = "DESTINATION", value_delimiter = ',')]
    allow: Vec<String>,
    /// Keep it from this address or range, except where --allow says otherwise (repeatable)
    #[arg(long, value_name = "RANGE", value_delimiter = ',')]
    deny: Vec<String>,
    /// With a domain in --allow, let it reach this resolver besides the node's (repeatable)
    #[arg(long, value_name = "IP", value_delimiter = ',')]
    dns: Vec<Ipv4Addr>,
}

impl From<Outbound> for SetNetwork {
    fn from(Outbound { no_internet, allow, deny, dns }: Outbound) -> Self {
        let only_allowed = no_internet || (!allow.is_empty() && deny.is_empty());
        Self {
            allow_internet_access: only_allowed.then_some(false),
            allow_out: unless_empty(allow),
            deny_out: unless_empty(deny),
            dns_servers: unless_empty(dns.iter().map(ToString::to_string).collect()),
            ..Self::default()
        }
    }
}

/// How a sandbox's ports are reached. It is fixed at its start.
#[derive(Args)]
#[command(next_help_heading = "Network")]
pub(super) struct Inbound {
    /// Make its ports demand a token, which `hotbed network ID --token` prints
    #[arg(long)]
    private_ports: bool,
    /// Keep servers that listen only on its loopback out of reach
    #[arg(long)]
    hide_localhost: bool,
    /// Give its servers this Host header; ${PORT} stands for the port
    #[arg(long, value_name = "HOST")]
    mask_host: Option<String>,
    /// Speak TLS to this port of it (repeatable)
    #[arg(long, value_name = "PORT", value_delimiter = ',')]
    https_port: Vec<u16>,
}

impl Inbound {
    /// The `network` field of a create.
    pub(super) fn with(self, outbound: SetNetwork) -> NewNetwork {
        NewNetwork {
            allow_out: outbound.allow_out,
            deny_out: outbound.deny_out,
            dns_servers: outbound.dns_servers,
            allow_public_traffic: self.private_ports.then_some(false),
            expose_localhost_ports: self.hide_localhost.then_some(false),
            mask_request_host: self.mask_host,
            https_ports: unless_empty(self.https_port),
            ..NewNetwork::default()
        }
    }
}

#[derive(Args)]
#[command(after_help = "\
Without a flag it shows the settings. The flags replace all of the outbound ones, so repeat those that are to stay.

Example:
  hotbed network ID --allow pypi.org --allow '*.pythonhosted.org'
  hotbed exec ID -- pip install numpy
  hotbed network ID --no-internet")]
pub(crate) struct Network {
    /// The sandbox's id
    id: SandboxId,
    /// Print only the token for its private ports, which goes in the header E2B-Traffic-Access-Token
    #[arg(long, conflicts_with_all = ["Outbound", "open", "json"])]
    token: bool,
    /// Print JSON even on a terminal
    #[arg(long)]
    json: bool,
    /// Clear its outbound settings, so that it reaches all that its node allows
    #[arg(long, conflicts_with = "Outbound", help_heading = "Network")]
    open: bool,
    #[command(flatten)]
    outbound: Outbound,
}

impl Network {
    pub(super) async fn run(self, client: &Client) -> anyhow::Result<ExitCode> {
        if self.token {
            let token = client.get(&self.id).await?.sandbox.traffic_access_token;
            print_ids([token
                .context("its ports are public, so it has no token; see `hotbed start --private-ports`")?
                .expose()])?;
            return Ok(ExitCode::SUCCESS);
        }
        let change = SetNetwork::from(self.outbound);
        let detail = if self.open || change != SetNetwork::default() {
            client.set_network(&self.id, &change).await?;
            describe(client, &self.id).await?
        } else {
            client.get(&self.id).await?
        };
        let network = detail.network.context("the node shows no network settings")?;
        let internet = detail.allow_internet_access != Some(false);
        if output::wants_json(self.json) {
            let mut shown = json!(network);
            shown["allowInternetAccess"] = json!(internet);
            output::print_json(&shown)?;
        } else {
            let either = |yes, then: &str, otherwise: &str| if yes { then } else { otherwise }.to_owned();
            let rows = [
                ("deny", if internet { joined(&network.deny_out, "nothing") } else { "everything".to_owned() }),
                ("allow", joined(&network.allow_out, "-")),
                ("dns servers", joined(&network.dns_servers, "-")),
                ("ports", either(network.allow_public_traffic, "public", "private")),
                ("localhost", either(network.expose_localhost_ports, "reachable", "hidden")),
                ("mask host", joined(network.mask_request_host.as_slice(), "-")),
                ("https ports", joined(&network.https_ports, "-")),
            ];
            output::print_table(["SETTING", "VALUE"], rows.map(|(name, value)| [name.to_owned(), value]))?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn unless_empty<T>(list: Vec<T>) -> Option<Vec<T>> {
    Some(list).filter(|list| !list.is_empty())
}

fn joined(list: &[impl Display], if_empty: &str) -> String {
    if list.is_empty() {
        if_empty.to_owned()
    } else {
        list.iter().map(ToString::to_string).collect::<Vec<_>>().join(" ")
    }
}
