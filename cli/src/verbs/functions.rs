//! `fn`: the verbs for functions.

mod deploy;
mod file;
mod invoke;
mod keys;
mod logs;
mod options;
mod recipe;
mod show;
#[cfg(test)]
mod tests;

use std::process::ExitCode;

use anyhow::{Context, bail};
use clap::{Args, Subcommand};
use hotbed_client::Client;
use hotbed_protocol::api::InvocationStatus;

use super::{
    args::{pair, seconds, segment},
    report::{Format, remove_each},
};

const HELP: &str = "\
Examples:
  hotbed fn deploy hello ./hello --handler app.handler
  hotbed fn invoke hello '/?name=Ann'
  hotbed fn logs -f hello";

#[derive(Subcommand)]
enum Action {
    /// Build a new version, snapshot it while it listens, and give it the traffic
    Deploy(Box<deploy::Deploy>),
    /// List functions, or one function's versions
    Ls {
        /// The function whose versions to list
        #[arg(value_parser = segment)]
        name: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Send a function a request or an event, and print its reply
    Invoke(invoke::Invoke),
    /// Print what a function's instances have printed
    Logs(logs::Logs),
    /// Show a function's requests, errors and latency
    Metrics {
        #[command(flatten)]
        of: Named,
        /// Over how long
        #[arg(long, value_name = "TIME", value_parser = seconds, default_value = "1h")]
        last: u32,
        /// Of this version alone
        #[arg(long)]
        version: Option<u32>,
    },
    /// Change a function's access, scaling or schedules, with no new version
    Set {
        #[command(flatten)]
        of: Named,
        #[command(flatten)]
        settings: options::Settings,
    },
    /// Share a function's requests among its versions
    #[command(after_help = "Example:\n  hotbed fn traffic hello 3=90 4=10")]
    Traffic {
        #[command(flatten)]
        of: Named,
        /// The shares, which add up to 100
        #[arg(required = true, value_name = "VERSION=PERCENT", value_parser = pair)]
        shares: Vec<(String, String)>,
    },
    /// Give all requests to the version that served before, or to another
    Rollback {
        #[command(flatten)]
        of: Named,
        /// The version to go to
        version: Option<u32>,
    },
    /// List a function's asynchronous invocations, newest first
    Invocations {
        #[command(flatten)]
        of: Named,
        /// Only those that will not be tried again
        #[arg(long)]
        failed: bool,
    },
    /// Print the reply to an asynchronous invocation
    Result(invoke::Result),
    /// Queue an asynchronous invocation again that has failed
    Retry {
        #[command(flatten)]
        of: Named,
        /// The invocation's id
        #[arg(value_parser = segment)]
        id: String,
    },
    /// Delete functions, or with NAME:VERSION one version
    Rm {
        /// Their names
        #[arg(required = true, value_name = "NAME", value_parser = segment)]
        names: Vec<String>,
        /// Print JSON even on a terminal
        #[arg(long)]
        json: bool,
    },
    /// Make, list and revoke the keys that AWS's SDKs sign with
    #[command(subcommand)]
    Keys(keys::Keys),
}

#[derive(Args)]
struct Named {
    /// The function
    #[arg(value_parser = segment)]
    name: String,
    #[command(flatten)]
    format: Format,
}

#[derive(Args)]
#[command(after_help = HELP)]
pub(crate) struct Functions {
    #[command(subcommand)]
    action: Action,
}

impl Functions {
    pub(super) fn is_dry_run(&self) -> bool {
        matches!(&self.action, Action::Deploy(deploy) if deploy.dry_run)
    }

    pub(super) fn print_plan(self) -> anyhow::Result<ExitCode> {
        let Action::Deploy(deploy) = self.action else { bail!("only a deploy has a plan") };
        deploy.plan()?.print()
    }

    pub(super) async fn run(self, client: &Client) -> anyhow::Result<ExitCode> {
        match self.action {
            Action::Deploy(deploy) => return deploy.plan()?.run(client).await,
            Action::Invoke(invoke) => return invoke.run(client).await,
            Action::Result(result) => return result.run(client).await,
            Action::Keys(keys) => return keys.run(client).await,
            Action::Rm { names, json } => {
                return remove_each(&names, "name", json, async |name| remove(client, name).await).await;
            }
            Action::Logs(logs) => logs.run(client).await?,
            Action::Ls { name: None, format } => show::functions(client, &client.functions().await?, &format)?,
            Action::Ls { name: Some(name), format } => show::versions(&client.versions(&name).await?, &format)?,
            Action::Metrics { of, last, version } => {
                show::metrics(&client.function_metrics(&of.name, version, last.div_ceil(60)).await?, &of.format)?;
            }
            Action::Set { of, settings } => {
                show::function(client, &client.change_function(&of.name, &settings.change()?).await?, &of.format)?;
            }
            Action::Traffic { of, shares } => {
                let share = |(version, percent): &(String, String)| {
                    Some((version.parse().ok()?, percent.trim_end_matches('%').parse().ok()?))
                };
                let traffic =
                    shares.iter().map(share).collect::<Option<_>>().context("a share is two numbers, such as 3=90")?;
                show::function(client, &client.set_traffic(&of.name, &traffic).await?, &of.format)?;
            }
            Action::Rollback { of, version } => {
                show::function(client, &client.roll_back_function(&of.name, version).await?, &of.format)?;
            }
            Action::Invocations { of, failed } => {
                show::invocations(
                    &client.invocations(&of.name, failed.then_some(InvocationStatus::Failed)).await?,
                    &of.format,
                )?;
            }
            Action::Retry { of, id } => show::invocation(&client.retry_invocation(&of.name, &id).await?, &of.format)?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

async fn remove(client: &Client, name: &str) -> Result<(), hotbed_client::Error> {
    let Some((name, version)) = name.split_once(':') else { return client.delete_function(name).await };
    let wrong = |_| hotbed_client::Error::Invalid("a version is a number".into());
    client.delete_version(name, version.parse().map_err(wrong)?).await
}
