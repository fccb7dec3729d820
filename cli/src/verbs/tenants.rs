//! `tenant create`, `tenant ls`, `tenant show`, `tenant set` and `tenant rm`.

use std::{fmt::Display, io, num::NonZeroU32, process::ExitCode, str::FromStr};

use anyhow::ensure;
use clap::{Args, Subcommand};
use hotbed_client::Client;
use hotbed_protocol::api::{NewTenant, QuotaChanges, Tenant};
use indicatif::BinaryBytes;

use super::{
    args::segment,
    report::{Format, age, print_ids, remove_each},
};
use crate::output;

const UNITS: [(&str, u32); 5] = [("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10), ("", 0)];

#[derive(Subcommand)]
enum Action {
    /// Make a tenant. It has no limits but those that are given
    Create {
        /// Lowercase letters, digits, - and _
        name: String,
        #[command(flatten)]
        limits: Limits,
        #[command(flatten)]
        format: Format,
    },
    /// List tenants, with what each uses and may use
    Ls {
        #[command(flatten)]
        format: Format,
    },
    /// Show what one tenant uses and may use
    Show {
        /// Its name [default: the tenant of E2B_API_KEY]
        #[arg(value_parser = segment)]
        name: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Change the quotas that are given; `none` lifts one. Nothing that the tenant has is taken away
    Set {
        /// Its name
        #[arg(value_parser = segment)]
        name: String,
        #[command(flatten)]
        limits: Limits,
        #[command(flatten)]
        format: Format,
    },
    /// Delete tenants, with their keys
    Rm {
        /// Their names
        #[arg(required = true, value_name = "NAME", value_parser = segment)]
        names: Vec<String>,
        /// Delete their sandboxes and snapshots too
        #[arg(long)]
        force: bool,
        /// Print JSON even on a terminal
        #[arg(long)]
        json: bool,
    },
}

#[derive(Args)]
struct Limits {
    /// The most sandboxes that run at one time, with the warm VMs of its pools
    #[arg(long, value_name = "COUNT", value_parser = count::<u32>)]
    sandboxes: Option<Limit<u32>>,
    /// The most builds that it keeps; each snapshot is one
    #[arg(long, value_name = "COUNT", value_parser = count::<u32>)]
    builds: Option<Limit<u32>>,
    /// The size of its pauses and snapshots above which it gets nothing new, such as 50GiB
    #[arg(long, value_name = "SIZE", value_parser = size)]
    stored: Option<Limit<u64>>,
    /// The most API calls a second
    #[arg(long, value_name = "COUNT", value_parser = count::<NonZeroU32>)]
    rate: Option<Limit<NonZeroU32>>,
}

/// A number, or `none`.
type Limit<T> = Option<T>;

impl From<Limits> for QuotaChanges {
    fn from(Limits { sandboxes, builds, stored, rate }: Limits) -> Self {
        Self { sandboxes, builds, stored_bytes: stored, requests_per_second: rate }
    }
}

#[derive(Args)]
#[command(after_help = "\
All but `show` need an operator's key.

Example:
  hotbed tenant create acme --sandboxes 20 --stored 50GiB --rate 100
  hotbed key create --tenant acme")]
pub(crate) struct Tenants {
    #[command(subcommand)]
    action: Action,
}

impl Tenants {
    pub(super) async fn run(self, client: &Client) -> anyhow::Result<ExitCode> {
        match self.action {
            Action::Create { name, limits, format } => {
                format.one(client.create_tenant(&NewTenant { name, quotas: limits.into() }).await?, print)?;
            }
            Action::Ls { format } => print(&format, &client.tenants().await?)?,
            Action::Show { name, format } => format.one(client.tenant(name.as_deref()).await?, print)?,
            Action::Set { name, limits, format } => {
                let changes = QuotaChanges::from(limits);
                ensure!(changes != QuotaChanges::default(), "give one of --sandboxes, --builds, --stored and --rate");
                format.one(client.change_tenant(&name, changes).await?, print)?;
            }
            Action::Rm { names, force, json } => {
                return remove_each(&names, "name", json, async |name| client.delete_tenant(name, force).await).await;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn print(format: &Format, tenants: &[Tenant]) -> io::Result<()> {
    let row = |Tenant { name, operator, created_at, quotas, usage }: &Tenant| {
        [
            if *operator { format!("{name} (operator)") } else { name.clone() },
            share(usage.sandboxes, quotas.sandboxes),
            usage.paused_sandboxes.to_string(),
            usage.warm.to_string(),
            share(usage.builds, quotas.builds),
            share(BinaryBytes(usage.stored_bytes), quotas.stored_bytes.map(BinaryBytes)),
            quotas.requests_per_second.map_or("any".to_owned(), |rate| format!("{rate}/s")),
            age(*created_at),
        ]
    };
    if format.quiet {
        print_ids(tenants.iter().map(|tenant| &tenant.name))
    } else if format.wants_json() {
        output::print_json(&tenants)
    } else {
        let header = ["NAME", "SANDBOXES", "PAUSED", "WARM", "BUILDS", "STORED", "RATE", "AGE"];
        output::print_table(header, tenants.iter().map(row))
    }
}

fn share<T: Display>(used: T, most: Option<T>) -> String {
    most.map_or_else(|| used.to_string(), |most| format!("{used} of {most}"))
}

fn count<T: FromStr<Err: Display>>(text: &str) -> Result<Limit<T>, String> {
    if text == "none" {
        Ok(None)
    } else {
        text.parse().map(Some).map_err(|error| format!("{error}; `none` is no limit"))
    }
}

fn size(text: &str) -> Result<Limit<u64>, &'static str> {
    let bytes = UNITS
        .iter()
        .find_map(|(unit, shift)| text.strip_suffix(unit)?.trim_end().parse::<u64>().ok()?.checked_mul(1 << shift));
    if bytes.is_some() || text == "none" {
        Ok(bytes)
    } else {
        Err("expected bytes, a size such as 500MiB or 2TiB, or `none`")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_is_whole_bytes_or_binary_units_and_anything_unclear_is_refused() {
        let good = ["0", "1500", "3KiB", "50 GiB", "none"].map(size);
        assert_eq!(good, [Some(0), Some(1500), Some(3072), Some(50 << 30), None].map(Ok));
        for text in ["", "GiB", "5G", "5GB", "1.5GiB", "-1", "99999999TiB"] {
            assert!(size(text).is_err(), "{text:?}");
        }
    }
}
