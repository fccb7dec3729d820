//! The login for a private registry. A password is never an argument, which other users of this host could read.

use std::io::{self, Read};

use anyhow::{Context, ensure};
use clap::Args;
use hotbed_protocol::image::Credentials;

/// In bytes. A service account's key, which some registries take as a password, has a few thousand.
const MAX_PASSWORD: usize = 64 << 10;

#[derive(Args)]
#[command(next_help_heading = "Registry")]
pub(super) struct Login {
    /// Log in to the image's registry as this account
    #[arg(long, value_name = "NAME", requires = "password")]
    username: Option<String>,
    /// Read its password or token from stdin
    #[arg(long, group = "password", requires = "username")]
    pub(super) password_stdin: bool,
    /// Take its password or token from this variable
    #[arg(long, value_name = "VARIABLE", group = "password", requires = "username")]
    password_env: Option<String>,
}

impl Login {
    pub(super) fn credentials(&self) -> anyhow::Result<Option<Credentials>> {
        let Some(username) = self.username.clone() else { return Ok(None) };
        let text = match &self.password_env {
            // The name is not repeated, in case it is the password itself.
            Some(name) => std::env::var(name).ok().context("the variable that --password-env names is not set")?,
            None => {
                io::read_to_string(io::stdin().take(MAX_PASSWORD as u64 + 1)).context("cannot read the password")?
            }
        };
        let password = text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
        ensure!(!password.is_empty(), "the password is empty");
        ensure!(text.len() <= MAX_PASSWORD, "the password is longer than {} KiB", MAX_PASSWORD >> 10);
        Ok(Some(Credentials::Registry { username, password: password.to_owned().into() }))
    }
}
