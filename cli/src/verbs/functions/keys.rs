//! `fn keys`: the keys for Lambda's API.

use std::process::ExitCode;

use anyhow::Context;
use clap::Subcommand;
use hotbed_client::Client;

use crate::{
    output::{self, quote},
    verbs::{
        args::segment,
        report::{Format, age, print_ids, remove_each},
    },
};

#[derive(Subcommand)]
pub(super) enum Keys {
    /// Make a key, and print the export lines that point AWS's SDKs at this node. They are shown only this once
    #[command(after_help = "Example:\n  eval \"$(hotbed fn keys create ci)\"")]
    Create {
        /// A note of what it is for
        name: Option<String>,
        /// Print JSON instead
        #[arg(long)]
        json: bool,
    },
    /// List keys, newest first
    Ls(Format),
    /// Revoke keys, at once
    Revoke {
        /// Their ids
        #[arg(required = true, value_name = "ID", value_parser = segment)]
        ids: Vec<String>,
        /// Print JSON even on a terminal
        #[arg(long)]
        json: bool,
    },
}

impl Keys {
    pub(super) async fn run(self, client: &Client) -> anyhow::Result<ExitCode> {
        match self {
            Self::Revoke { ids, json } => {
                return remove_each(&ids, "accessKeyID", json, async |id| client.revoke_access_key(id).await).await;
            }
            Self::Create { name, json: true } => {
                output::print_json(&client.create_access_key(name.unwrap_or_default()).await?)?
            }
            Self::Create { name, json: false } => {
                let key = client.create_access_key(name.unwrap_or_default()).await?;
                let secret = key.secret_access_key.context("the node sent no secret")?;
                let variables = [
                    ("AWS_ENDPOINT_URL_LAMBDA", &*client.url()),
                    ("AWS_ACCESS_KEY_ID", &key.access_key_id),
                    ("AWS_SECRET_ACCESS_KEY", secret.expose()),
                    ("AWS_DEFAULT_REGION", "us-east-1"),
                ];
                print_ids(variables.map(|(name, value)| format!("export {name}={}", quote(value))))?;
            }
            Self::Ls(format) => match client.access_keys().await? {
                keys if format.quiet => print_ids(keys.iter().map(|key| &key.access_key_id))?,
                keys if format.wants_json() => output::print_json(&keys)?,
                keys => output::print_table(
                    ["ID", "NAME", "AGE"],
                    keys.into_iter().map(|key| [key.access_key_id, key.name, age(key.created_at)]),
                )?,
            },
        }
        Ok(ExitCode::SUCCESS)
    }
}
