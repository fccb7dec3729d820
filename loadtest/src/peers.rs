//! The `peers` benchmark: what S3 sends when several empty runners start one snapshot at once.
//!
//! The cluster is on loopback. Each case has new runners, with room for one sandbox each.

use std::{fmt, net::TcpListener, time::Instant};

use anyhow::{Context, ensure};
use clap::{Args, value_parser};
use futures_util::future::try_join_all;
use hotbed_client::Client;
use hotbed_protocol::{
    api::{BASE_TEMPLATE, NewSandbox, NewSnapshot, Sandbox},
    node::REPORT_INTERVAL,
    random_bytes,
};
use serde::Serialize;

use crate::{
    aim::Aim,
    bench::{LIFETIME_S, shell},
    host::Host,
    node::{API_KEY_FILE, Nodes, START_LIMIT, Server},
    outcome::Findings,
    runner::Runner,
    s3::{self, Link, S3},
    say,
    site::Site,
};

const AIM: f64 = 1.3;
const SNAPSHOT: &str = "noise";
const READ: &str = "dd if=noise iflag=direct bs=1M status=none | cksum";

#[derive(Args)]
pub(crate) struct Options {
    /// How many runners start it at once
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u32).range(2..=64))]
    runners: u32,
    /// How many MiB of random bytes each guest reads from its disk
    #[arg(long, default_value_t = 48, value_parser = value_parser!(u32).range(1..=16_384))]
    mib: u32,
    #[command(flatten)]
    s3: s3::Options,
}

#[derive(Serialize)]
pub(crate) struct Report {
    vmm: String,
    emulated: bool,
    host: Host,
    file_mib: u32,
    cases: Vec<Case>,
    aims: Vec<Aim>,
}

#[derive(Serialize)]
struct Case {
    runners: u32,
    peers: bool,
    from_s3_mib: f64,
    /// Until every guest has read the file.
    seconds: f64,
}

pub(crate) async fn run(site: &Site, options: &Options) -> anyhow::Result<Report> {
    let mut nodes = site.nodes()?;
    let (s3, manager) = (S3::start(&options.s3, &mut nodes).await?, free_address()?);
    let secret = || random_bytes::<32>().map(|byte| format!("{byte:02x}")).concat();
    let token = secret();
    nodes.variables.extend([
        ("HOTBED_POOL_MANAGERS", format!("[{manager:?}]")),
        ("HOTBED_CLUSTER_TOKEN", token.clone()),
        ("HOTBED_SECRET_KEY", secret()),
        ("HOTBED_RUNNER_MAX_SANDBOXES", "1".into()),
    ]);
    let mut manager = nodes.serve("pool-manager", &manager, nodes.data_dir()?)?;
    let mut edge = nodes.serve("edge", "127.0.0.1:0", nodes.data_dir()?)?;
    let client = Client::new(&edge.read("endpoint").await?, &manager.read(API_KEY_FILE).await?)?;

    say(format_args!("taking a snapshot with {} MiB of random bytes", options.mib));
    let maker = start_runners(&nodes, &token, 1).await?;
    let source = create(&client, BASE_TEMPLATE).await?;
    let write =
        format!("head -c {}M /dev/urandom | dd of=noise oflag=direct iflag=fullblock bs=1M status=none", options.mib);
    let expected = shell(&client, &source, &format!("{write} && {READ}")).await?;
    client.snapshot(&source.sandbox_id, &NewSnapshot { name: Some(SNAPSHOT.into()), ..Default::default() }).await?;
    client.kill(&source.sandbox_id).await?;
    let node = retire(&client, maker).await?;

    let mut cases = Vec::new();
    for (runners, peers) in [(1, false), (options.runners, false), (options.runners, true)] {
        say(format_args!("starting it on {runners} runners, {} peers", if peers { "with" } else { "without" }));
        nodes.variables.push(("HOTBED_PEERS_ENABLED", peers.to_string()));
        let servers = start_runners(&nodes, &token, runners).await?;
        let (from_s3_mib, seconds) = read_at_once(&client, &s3.link, runners, &expected).await?;
        cases.push(Case { runners, peers, from_s3_mib, seconds });
        retire(&client, servers).await?;
    }
    let name = format!("What {} runners with peers read from S3", options.runners);
    let aims = vec![Aim::at_most(&name, [cases[2].from_s3_mib, cases[0].from_s3_mib], "MiB", AIM)];
    Ok(Report { vmm: node.vmm, emulated: node.emulated, host: Host::this(), file_mib: options.mib, cases, aims })
}

fn free_address() -> anyhow::Result<String> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?.to_string())
}

async fn start_runners(nodes: &Nodes, token: &str, count: u32) -> anyhow::Result<Vec<Server>> {
    let start = async |_| {
        let address = free_address()?;
        let (mut server, runner) = (nodes.serve("runner", &address, nodes.data_dir()?)?, Runner::at(&address, token)?);
        server.process.until(START_LIMIT, async || runner.report().await.ok()).await.map(|_| server)
    };
    let servers = try_join_all((0..count).map(start)).await?;
    // With its first report a runner joins, and with the next it learns of the others.
    tokio::time::sleep(4 * REPORT_INTERVAL).await;
    Ok(servers)
}

/// Stops runners, of which the pool manager must then try none. Gives one of them.
async fn retire(client: &Client, servers: Vec<Server>) -> anyhow::Result<hotbed_protocol::api::Node> {
    let mut last = None;
    for mut server in servers {
        last = Some(client.cordon(&server.read("node-id").await?.parse()?).await?);
    }
    last.context("there was no runner")
}

async fn create(client: &Client, template: &str) -> anyhow::Result<Sandbox> {
    let new = NewSandbox { template_id: template.into(), timeout: Some(LIFETIME_S), ..NewSandbox::default() };
    Ok(client.create(&new).await.context("a create failed")?.sandbox)
}

async fn read_at_once(client: &Client, link: &Link, count: u32, expected: &str) -> anyhow::Result<(f64, f64)> {
    let (before, began) = (link.received(), Instant::now());
    let read = async |_| {
        let sandbox = create(client, SNAPSHOT).await?;
        ensure!(shell(client, &sandbox, READ).await? == expected, "a guest reads wrong bytes");
        Ok(sandbox)
    };
    let (sandboxes, seconds) = (try_join_all((0..count).map(read)).await?, began.elapsed().as_secs_f64());
    link.until_quiet().await?;
    let sent = link.received() - before;
    try_join_all(sandboxes.iter().map(|sandbox| client.kill(&sandbox.sandbox_id))).await?;
    Ok((sent as f64 / f64::from(1 << 20), seconds))
}

impl Findings for Report {
    fn aims(&self) -> &[Aim] {
        &self.aims
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { vmm, emulated, host, file_mib, cases, .. } = self;
        writeln!(f, "VMM:  {vmm}, {}", if *emulated { "emulated" } else { "on KVM" })?;
        writeln!(f, "Host: {host}\n")?;
        writeln!(f, "{:<38}{:>14}{:>10}", format!("Each reads {file_mib} MiB"), "MiB from S3", "seconds")?;
        cases.iter().try_for_each(|Case { runners, peers, from_s3_mib, seconds }| {
            let name = format!("{runners} at once{}", if *peers { ", with peers" } else { " (baseline)" });
            writeln!(f, "  {name:<36}{from_s3_mib:>14.1}{seconds:>10.1}")
        })
    }
}
