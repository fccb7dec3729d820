//! `key create`, `key ls` and `key revoke`.

use std::{io, process::ExitCode};

use anyhow::{Context, ensure};
use clap::{Args, Subcommand};
use hotbed_client::Client;
use hotbed_protocol::api::{Key, NewKey};

use super::{
    args::segment,
    report::{Format, age, print_ids, remove_each},
};
use crate::output;

#[derive(Subcommand)]
enum Action {
    /// Make a key. It is shown only this once
    Create {
        /// A note of what it is for
        name: Option<String>,
        /// Whose it is [default: the tenant of E2B_API_KEY]
        #[arg(long, value_parser = segment)]
        tenant: Option<String>,
        /// Print JSON even on a terminal
        #[arg(long)]
        json: bool,
        /// Print only the key
        #[arg(short, long, conflicts_with = "json")]
        quiet: bool,
    },
    /// List keys, newest first: a tenant's own, or for an operator everyone's
    Ls {
        /// Only this tenant's
        #[arg(long, value_parser = segment)]
        tenant: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Revoke keys, at once. The one in the node's data directory is replaced there by a new one
    Revoke {
        /// Their ids, which `hotbed key ls` shows
        #[arg(required = true, value_name = "ID", value_parser = segment)]
        ids: Vec<String>,
        /// Print JSON even on a terminal
        #[arg(long)]
        json: bool,
    },
}

#[derive(Args)]
#[command(after_help = "Example:\n  key=$(hotbed key create -q --tenant acme ci)")]
pub(crate) struct Keys {
    #[command(subcommand)]
    action: Action,
}

impl Keys {
    pub(super) async fn run(self, client: &Client) -> anyhow::Result<ExitCode> {
        match self.action {
            Action::Create { name, tenant, json, quiet } => {
                let made = client.create_key(&NewKey { name, tenant }).await?;
                let key = made.key.as_ref().context("the node's reply lacks the key")?.expose();
                if quiet {
                    print_ids([key])?;
                } else if output::wants_json(json) {
                    output::print_json(&made)?;
                } else {
                    let about = format!("Key {} of tenant {}. It is not shown again:", made.key_id, made.tenant);
                    print_ids([about.as_str(), key])?;
                }
            }
            Action::Ls { tenant, format } => print(&format, &client.keys(tenant.as_deref()).await?)?,
            Action::Revoke { ids, json } => {
                // A key must not end up in a URL or a message.
                let is_a_key = ids.iter().any(|id| id.starts_with("e2b_"));
                ensure!(!is_a_key, "give a key's id, not the key; `hotbed key ls` shows how each key ends");
                return remove_each(&ids, "keyID", json, async |id| client.revoke_key(id).await).await;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn print(format: &Format, keys: &[Key]) -> io::Result<()> {
    let row = |key: &Key| {
        let maker = key.created_by.clone().unwrap_or_else(|| "the node".to_owned());
        [
            key.key_id.clone(),
            key.tenant.clone(),
            format!("e2b_…{}", key.ends_with),
            age(key.created_at),
            maker,
            key.name.clone(),
        ]
    };
    if format.quiet {
        print_ids(keys.iter().map(|key| &key.key_id))
    } else if format.wants_json() {
        output::print_json(&keys)
    } else {
        output::print_table(["ID", "TENANT", "KEY", "AGE", "MADE BY", "NAME"], keys.iter().map(row))
    }
}
