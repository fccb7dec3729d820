//! `fn invoke` and `fn result`.

use std::{
    io::{self, IsTerminal, Read, Write},
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use clap::Args;
use hotbed_client::Client;
use hotbed_protocol::api::InvocationStatus;
use reqwest::{
    Method, Response,
    header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue},
};

use super::show;
use crate::{
    output,
    verbs::{args::segment, report::Format},
};

const MAX_BODY: u64 = 256 << 20;
const POLL: Duration = Duration::from_millis(250);

const HELP: &str = "\
The reply's body goes to stdout. The exit code is 1 if its status is 400 or more, or the handler failed.

Examples:
  hotbed fn invoke web /users/7
  hotbed fn invoke web /users -d '{\"name\": \"Ann\"}'
  hotbed fn invoke resize --event -d @event.json
  id=$(hotbed fn invoke -q report --async --event) && hotbed fn result --wait report \"$id\"";

#[derive(Args)]
#[command(after_help = HELP)]
pub(super) struct Invoke {
    /// The function
    #[arg(value_parser = segment)]
    name: String,
    /// The path, with any query [default: /]
    #[arg(conflicts_with = "event")]
    path: Option<String>,
    /// The body: a text, @FILE, or @- for stdin
    #[arg(short, long, value_name = "TEXT")]
    data: Option<String>,
    /// The method [default: POST with a body, else GET]
    #[arg(short = 'X', long, conflicts_with = "event")]
    method: Option<Method>,
    /// Add a header (repeatable)
    #[arg(short = 'H', long, value_name = "NAME: VALUE", value_parser = header, conflicts_with = "event")]
    header: Vec<(HeaderName, HeaderValue)>,
    /// Give a handler the body as its event, as Lambda's Invoke does, and print its result
    #[arg(long)]
    event: bool,
    /// Have it stored and run later, and print its id
    #[arg(long = "async")]
    later: bool,
    /// Send it to this version, whatever its traffic
    #[arg(long)]
    version: Option<u32>,
    /// Print the reply's status and headers to stderr
    #[arg(short, long, conflicts_with = "later")]
    include: bool,
    #[command(flatten)]
    format: Format,
}

fn header(text: &str) -> std::result::Result<(HeaderName, HeaderValue), &'static str> {
    let field =
        text.split_once(':').and_then(|(name, value)| Some((name.trim().parse().ok()?, value.trim().parse().ok()?)));
    field.ok_or("expected NAME: VALUE")
}

impl Invoke {
    pub(super) async fn run(self, client: &Client) -> anyhow::Result<ExitCode> {
        let body = self.data.as_deref().map(body).transpose()?;
        let mut headers = HeaderMap::from_iter(self.header);
        let is_stored = |name: &HeaderName| ["content-type", "idempotency-key"].contains(&name.as_str());
        ensure!(
            !self.later || headers.keys().all(is_stored),
            "with --async, the only headers are Content-Type and Idempotency-Key"
        );
        if let Some(body) = &body {
            let is_json = serde_json::from_slice::<serde::de::IgnoredAny>(body).is_ok();
            headers.entry(CONTENT_TYPE).or_insert(HeaderValue::from_static(if is_json {
                "application/json"
            } else {
                "application/octet-stream"
            }));
        }
        let method = self.method.unwrap_or(if body.is_some() { Method::POST } else { Method::GET });
        let path = self.path.map_or("/".into(), |path| if path.starts_with('/') { path } else { format!("/{path}") });
        let http = (!self.event).then_some((method, path));
        let request =
            hotbed_client::Invoke { http, headers, body: body.unwrap_or_default().into(), version: self.version };
        if self.later {
            show::invocation(&client.invoke_later(&self.name, request).await?, &self.format)?;
            return Ok(ExitCode::SUCCESS);
        }
        let response = client.invoke(&self.name, request).await?;
        let (status, has_failed) =
            (response.status(), self.event && response.headers().contains_key("x-amz-function-error"));
        if self.include {
            let fields = response
                .headers()
                .iter()
                .map(|(name, value)| format!("{name}: {}", String::from_utf8_lossy(value.as_bytes())));
            let head: String =
                [status.to_string()].into_iter().chain(fields).map(|line| output::harmless(&line) + "\n").collect();
            writeln!(io::stderr(), "{head}").map_err(output::write_failed)?;
        }
        print_body(response).await?;
        ensure!(!has_failed, "the function failed");
        ensure!(status.as_u16() < 400, "the function answered {status}");
        Ok(ExitCode::SUCCESS)
    }
}

fn body(data: &str) -> anyhow::Result<Vec<u8>> {
    let Some(name) = data.strip_prefix('@') else { return Ok(data.into()) };
    let mut bytes = Vec::new();
    let file: io::Result<Box<dyn Read>> =
        if name == "-" { Ok(Box::new(io::stdin())) } else { std::fs::File::open(name).map(|file| Box::new(file) as _) };
    file.and_then(|file| file.take(MAX_BODY + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {name}"))?;
    ensure!(bytes.len() as u64 <= MAX_BODY, "{name} is larger than {} MiB; send it with curl", MAX_BODY >> 20);
    Ok(bytes)
}

/// A pipe gets the bytes as they are, and a terminal only what cannot steer it.
async fn print_body(mut response: Response) -> anyhow::Result<()> {
    let (is_terminal, mut held, mut has_line_end) = (io::stdout().is_terminal(), Vec::new(), true);
    while let Some(piece) = response.chunk().await.context("the reply broke off")? {
        if !is_terminal {
            io::stdout().write_all(&piece).and_then(|()| io::stdout().flush()).map_err(output::write_failed)?;
            continue;
        }
        held.extend(piece);
        // A character may be split between two pieces.
        let whole = str::from_utf8(&held)
            .err()
            .filter(|error| error.error_len().is_none())
            .map_or(held.len(), |it| it.valid_up_to());
        let text = String::from_utf8_lossy(held.drain(..whole).as_slice()).replace('\t', "    ").replace("\r\n", "\n");
        has_line_end = text.ends_with('\n');
        output::print(&Vec::from_iter(text.split('\n').map(output::harmless)).join("\n"))?;
    }
    Ok(output::print(if has_line_end { "" } else { "\n" })?)
}

#[derive(Args)]
pub(super) struct Result {
    /// The function
    #[arg(value_parser = segment)]
    name: String,
    /// The invocation's id
    #[arg(value_parser = segment)]
    id: String,
    /// Wait until it has ended
    #[arg(long)]
    wait: bool,
}

impl Result {
    pub(super) async fn run(self, client: &Client) -> anyhow::Result<ExitCode> {
        let invocation = loop {
            let invocation = client.invocation(&self.name, &self.id).await?;
            match invocation.status {
                InvocationStatus::Succeeded | InvocationStatus::Failed => break invocation,
                _ if self.wait => tokio::time::sleep(POLL).await,
                _ => bail!("it has not ended yet; --wait waits for that"),
            }
        };
        if invocation.attempts.last().is_some_and(|attempt| attempt.status_code.is_some()) {
            print_body(client.invocation_result(&self.name, &self.id).await?).await?;
        }
        ensure!(invocation.status == InvocationStatus::Succeeded, "it failed: {}", show::last_attempt(&invocation));
        Ok(ExitCode::SUCCESS)
    }
}
