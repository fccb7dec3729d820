//! The `command` benchmark: what the edge adds to a trivial command and to file transfers.
//!
//! The baseline is the same client in the sandbox's network namespace, where it reaches envd by the guest's address.

use std::{
    fmt,
    fs::File,
    os::fd::AsFd,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use clap::{Args, value_parser};
use hotbed_client::{Client, Envd, exit_code};
use hotbed_protocol::{
    api::Sandbox,
    envd::process::{Config, StartRequest},
    guest::{ENVD_PORT, GUEST_ADDR},
};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use serde::Serialize;
use tokio_util::{bytes::Bytes, sync::CancellationToken};

use crate::{
    aim::Aim,
    bench::{Bench, Conditions},
    noise,
    outcome::{Findings, Plot},
    pace, say,
    stats::{self, Summary, median},
};

const AIM_MS: f64 = 1.0;
const FILE: &str = "transferred";
/// Not timed: they open the connection, and have an emulator translate the code.
const FIRST_CALLS: u32 = 5;

#[derive(Args)]
pub(crate) struct Options {
    /// Commands a second each way, from 0.01 to 10000
    #[arg(long, default_value_t = 10.0, value_parser = pace::rate)]
    rate: f64,
    /// How many commands to time each way
    #[arg(long, default_value_t = 300, value_parser = value_parser!(u32).range(1..=1_000_000))]
    count: u32,
    /// The size of the file that is uploaded and downloaded
    #[arg(long, default_value_t = 64, value_parser = value_parser!(u32).range(1..=4096))]
    mib: u32,
    /// How many transfers each figure is the median of
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u32).range(1..=1000))]
    rounds: u32,
}

#[derive(Serialize)]
pub(crate) struct Report {
    #[serde(flatten)]
    conditions: Conditions,
    rate_per_s: f64,
    file_mib: u32,
    edge: Way,
    direct: Way,
    aims: Vec<Aim>,
}

#[derive(Serialize)]
struct Way {
    command: Summary,
    upload_mib_per_s: f64,
    download_mib_per_s: f64,
}

pub(crate) async fn run(bench: &Bench, &Options { rate, count, mib, rounds }: &Options) -> anyhow::Result<Report> {
    let sandbox = bench.create_here().await?;
    let (edge, namespace) = (bench.client.envd(&sandbox)?, bench.namespace_of(&sandbox.sandbox_id)?);

    say(format_args!("timing {count} commands each way"));
    // Half a period apart, so that the two ways take turns, and share any drift in the host's speed.
    let (start, stop) = (Instant::now() + Duration::from_secs(2), bench.stop.clone());
    let later = start + Duration::from_secs_f64(0.5 / rate);
    let (through, straight) = tokio::try_join!(
        commands(&edge, start, rate, count, &bench.stop),
        directly(&namespace, &sandbox, async move |envd| commands(&envd, later, rate, count, &stop).await),
    )?;

    say(format_args!("timing {rounds} transfers of {mib} MiB each way"));
    let mut content = vec![0; (mib as usize) << 20];
    noise::fill(&mut content, 0);
    let (content, mut rates) = (Bytes::from(content), [Vec::new(), Vec::new()]);
    // The first gives the guest the pages that the later ones reuse.
    bench.unless_stopped(transfer(&edge, content.clone())).await??;
    for _ in 0..rounds {
        let own = content.clone();
        rates[0].push(bench.unless_stopped(transfer(&edge, own.clone())).await??);
        rates[1].push(directly(&namespace, &sandbox, async move |envd| transfer(&envd, own).await).await?);
    }
    let way = |command, rates: &[[f64; 2]]| {
        let [upload_mib_per_s, download_mib_per_s] =
            [0, 1].map(|it| median(rates.iter().map(|pair| pair[it]).collect()));
        Way { command, upload_mib_per_s, download_mib_per_s }
    };
    let (edge, direct) = (way(through, &rates[0]), way(straight, &rates[1]));
    let aims = vec![Aim::at_most_ms_more("A command through the edge: p50", through.p50_ms, straight.p50_ms, AIM_MS)];
    Ok(Report { conditions: bench.conditions.clone(), rate_per_s: rate, file_mib: mib, edge, direct, aims })
}

/// Runs `work` on a thread that never leaves the sandbox's namespace, so that nothing is sent on the host's network.
async fn directly<T: Send + 'static>(
    namespace: &File,
    sandbox: &Sandbox,
    work: impl AsyncFnOnce(Envd) -> anyhow::Result<T> + Send + 'static,
) -> anyhow::Result<T> {
    let (namespace, sandbox) = (namespace.try_clone()?, Sandbox { envd_access_token: None, ..sandbox.clone() });
    let inside = thread::spawn(move || {
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?;
        let envd = Client::new(&format!("http://{GUEST_ADDR}:{ENVD_PORT}"), "")?.envd(&sandbox)?;
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work(envd))
    });
    let outcome = tokio::task::spawn_blocking(|| inside.join()).await?;
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic)).context("a call straight to envd failed")
}

async fn commands(
    envd: &Envd,
    at: Instant,
    rate: f64,
    count: u32,
    stop: &CancellationToken,
) -> anyhow::Result<Summary> {
    let process = Config { cmd: "/bin/true".into(), ..Config::default() };
    let start = StartRequest { process, stdin: Some(false), ..StartRequest::default() };
    let run = async || {
        let end = envd.start(&start, None).await?.1.end().await?;
        ensure!(exit_code(&end) == 0, "/bin/true ended with {end:?}");
        Ok(())
    };
    for _ in 0..FIRST_CALLS {
        run().await?;
    }
    tokio::time::sleep_until(at.into()).await;
    pace::time(rate, count, stop, run).await
}

/// The MiB a second of an upload, and of its download.
async fn transfer(envd: &Envd, content: Bytes) -> anyhow::Result<[f64; 2]> {
    let (began, mut rest) = (Instant::now(), &content[..]);
    envd.upload(FILE, content.clone().into()).await?;
    let (upload, mut download) = (began.elapsed(), envd.download(FILE).await?);
    while let Some(piece) = download.next().await? {
        rest = rest.strip_prefix(&piece[..]).context("a download differs from its upload")?;
    }
    ensure!(rest.is_empty(), "a download is shorter than its upload");
    Ok([upload, began.elapsed() - upload].map(|took| (content.len() >> 20) as f64 / took.as_secs_f64()))
}

impl Report {
    fn ways(&self) -> [(&'static str, &Way); 2] {
        [("through the edge", &self.edge), ("straight to envd (baseline)", &self.direct)]
    }
}

impl Findings for Report {
    fn aims(&self) -> &[Aim] {
        &self.aims
    }

    fn plots(&self) -> Vec<Plot> {
        vec![Plot::new("/bin/true, until it has ended", self.ways().map(|(name, way)| (name, Some(way.command))))]
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { conditions, rate_per_s, file_mib, .. } = self;
        writeln!(f, "{conditions}\nLoad:  {rate_per_s} commands a second each way, and a file of {file_mib} MiB\n")?;
        writeln!(f, "{}{:>14}{:>16}", stats::heading("/bin/true"), "upload MiB/s", "download MiB/s")?;
        self.ways().iter().try_for_each(|(name, Way { command, upload_mib_per_s: up, download_mib_per_s: down })| {
            writeln!(f, "{}{up:>14.1}{down:>16.1}", stats::row(name, Some(*command)))
        })
    }
}
