//! `hotbed auth`: the cluster that the verbs use when no variable names one.

mod saved;

use std::{
    io::{self, BufRead, IsTerminal, Read},
    process::ExitCode,
};

use anyhow::{Context, ensure};
use clap::{Args, Subcommand};
use hotbed_client::{Client, Error};
use reqwest::Url;
use rustix::termios::{LocalModes, OptionalActions, tcgetattr, tcsetattr};
use serde_json::json;

use self::saved::Saved;
use crate::output::{self, quote};

const MAX_KEY_BYTES: u64 = 4096;

#[derive(Subcommand)]
enum Action {
    /// Check a key with a cluster, and keep both. The key is asked for, or read from stdin
    Login {
        /// The API's address, such as https://api.example.com
        url: String,
    },
    /// Show which cluster the verbs use, and as which tenant
    Status {
        /// Print JSON even on a terminal
        #[arg(long)]
        json: bool,
    },
    /// Print the export lines that point E2B's SDKs at the cluster that is kept
    Env,
    /// Forget the cluster and the key. The key itself stays valid
    Logout,
}

#[derive(Args)]
#[command(after_help = "Example:\n  hotbed auth login https://api.example.com\n  eval \"$(hotbed auth env)\"")]
pub(crate) struct Auth {
    #[command(subcommand)]
    action: Action,
}

/// The node that the variables name, or else the one that is kept. The two are never mixed, so a key goes only where it
/// was meant to.
pub(crate) fn client() -> anyhow::Result<Client> {
    Ok(chosen()?.0)
}

/// With what is kept, if that is what was chosen.
fn chosen() -> anyhow::Result<(Client, Option<Saved>)> {
    let has_key = std::env::var("E2B_API_KEY").is_ok_and(|key| !key.trim().is_empty());
    match Client::from_env() {
        Err(unset @ Error::Unset("E2B_API_URL")) if !has_key => {
            let saved =
                Saved::load()?.ok_or_else(|| anyhow::anyhow!("{unset}\nfor another, run: hotbed auth login URL"))?;
            Ok((Client::new(&saved.url, saved.key.expose())?, Some(saved)))
        }
        client => Ok((client?, None)),
    }
}

impl Auth {
    pub(crate) fn run(self) -> anyhow::Result<ExitCode> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let said = match self.action {
            Action::Login { url } => {
                let saved = Saved { url: base_url(&url)?, key: read_key().context("cannot read the key")?.into() };
                let tenant = runtime.block_on(Client::new(&saved.url, saved.key.expose())?.tenant(None))?.name;
                let path = saved.store()?;
                format!("Logged in to {} as tenant {tenant}. The key is in {}.", saved.url, path.display())
            }
            Action::Status { json } => {
                let (client, saved) = chosen()?;
                let (tenant, from) =
                    (runtime.block_on(client.tenant(None))?.name, saved.map_or("variables", |_| "login"));
                if output::wants_json(json) {
                    output::print_json(&json!({ "url": client.url(), "tenant": tenant, "from": from }))?;
                    return Ok(ExitCode::SUCCESS);
                }
                format!("{} as tenant {tenant}, from the {from}.", client.url())
            }
            Action::Env => {
                output::print(&exports(&Saved::load()?.context("no cluster is kept; run: hotbed auth login URL")?)?)?;
                return Ok(ExitCode::SUCCESS);
            }
            Action::Logout => if Saved::remove()? { "Logged out." } else { "No cluster was kept." }.into(),
        };
        output::print(&format!("{}\n", output::harmless(&said)))?;
        Ok(ExitCode::SUCCESS)
    }
}

/// A bare host name means HTTPS. A wrong argument is not quoted, since it may be the key.
fn base_url(text: &str) -> anyhow::Result<String> {
    let text = text.trim();
    let url = Url::parse(&if text.contains("://") { text.into() } else { format!("https://{text}") }).ok();
    let is_plain = |url: &Url| url.username().is_empty() && url.password().is_none() && url.query().is_none();
    let url = url.filter(|url| is_plain(url) && !text.starts_with("e2b_"));
    Ok(url.context("give the API's address, such as https://api.example.com")?.as_str().trim_end_matches('/').into())
}

/// It is never an argument, which other users of this host could read.
fn read_key() -> anyhow::Result<String> {
    let (stdin, mut line) = (io::stdin(), String::new());
    let usual = stdin.is_terminal().then(|| tcgetattr(&stdin)).transpose()?;
    if let Some(mut quiet) = usual.clone() {
        quiet.local_modes = (quiet.local_modes - LocalModes::ECHO) | LocalModes::ECHONL;
        tcsetattr(&stdin, OptionalActions::Now, &quiet)?;
        eprint!("API key: ");
    }
    let read = stdin.lock().take(MAX_KEY_BYTES).read_line(&mut line);
    usual.iter().try_for_each(|usual| tcsetattr(&stdin, OptionalActions::Now, usual))?;
    let key = read.map(|_| line.trim_start_matches('\u{feff}').trim())?;
    ensure!(!key.is_empty(), "it is empty");
    Ok(key.into())
}

fn exports(Saved { url, key }: &Saved) -> anyhow::Result<String> {
    let parsed = Url::parse(url)?;
    let (host, port) = (parsed.host_str().unwrap_or_default(), parsed.port().map(|port| format!(":{port}")));
    let domain = format!("{}{}", host.strip_prefix("api.").unwrap_or(host), port.unwrap_or_default());
    let variables = [("API_URL", &**url), ("SANDBOX_URL", url), ("API_KEY", key.expose()), ("DOMAIN", &domain)];
    Ok(variables.map(|(name, value)| format!("export E2B_{name}={}\n", quote(value))).concat())
}
