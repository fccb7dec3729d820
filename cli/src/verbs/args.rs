//! Arguments that several verbs share.

use anyhow::ensure;
use clap::{
    Args,
    builder::{PossibleValuesParser, TypedValueParser},
};
use hotbed_client::{Client, Envd};
use hotbed_protocol::{
    SandboxId,
    api::SandboxState,
    envd::process::Config,
    node::{Durability, PauseCause},
};

const UNITS: [(char, u32); 4] = [('d', 86_400), ('h', 3600), ('m', 60), ('s', 1)];

/// A sandbox, and who to be in it.
#[derive(Args)]
pub(super) struct Target {
    /// The sandbox's id
    id: SandboxId,
    /// The user in the sandbox [default: the template's, which is `user` in base]
    #[arg(short, long, value_parser = user)]
    user: Option<String>,
}

impl Target {
    pub(super) async fn open(&self, client: &Client) -> anyhow::Result<Envd> {
        let detail = client.get(&self.id).await?;
        // The edge would say only that the sandbox was not found, which is the wording that E2B's clients need.
        let answers = detail.state == SandboxState::Running
            || detail.pause_cause == Some(PauseCause::MemoryExhausted)
            || detail.lifecycle.is_some_and(|it| it.auto_resume);
        ensure!(answers, "sandbox {0} is paused; run `hotbed resume {0}`", self.id);
        Ok(client.envd(&detail.sandbox)?.with_user(self.user.as_deref()))
    }
}

/// Where a command runs.
#[derive(Args)]
pub(super) struct Surroundings {
    /// The folder to run in [default: the user's home]
    #[arg(short = 'w', long, value_name = "DIR")]
    cwd: Option<String>,
    /// Set a variable; NAME alone passes on its value here (repeatable)
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = variable)]
    env: Vec<(String, String)>,
}

impl Surroundings {
    pub(super) fn around(self, config: Config) -> Config {
        Config { cwd: self.cwd, envs: config.envs.into_iter().chain(self.env).collect(), ..config }
    }
}

fn user(text: &str) -> Result<String, &'static str> {
    // Basic authentication, which carries the name, would cut it at the colon.
    if text.is_empty() || text.contains(':') { Err("expected a user's name or number") } else { Ok(text.to_owned()) }
}

/// A name that goes into a URL's path, where these would mean another route.
pub(super) fn segment(text: &str) -> Result<String, &'static str> {
    if matches!(text, "" | "." | "..") { Err("expected a name") } else { Ok(text.to_owned()) }
}

pub(super) fn durability() -> impl TypedValueParser<Value = Durability> {
    PossibleValuesParser::new(["resident", "local", "committed"]).try_map(|level| serde_json::from_value(level.into()))
}

/// `KEY=VALUE`, split at the first `=`.
pub(super) fn pair(text: &str) -> Result<(String, String), String> {
    match text.split_once('=') {
        Some((key, value)) if !key.is_empty() => Ok((key.to_owned(), value.to_owned())),
        _ => Err("expected KEY=VALUE".into()),
    }
}

/// `NAME=VALUE`, or the name of a variable of this process.
pub(super) fn variable(text: &str) -> Result<(String, String), String> {
    if text.contains('=') {
        return pair(text);
    }
    let value = std::env::var(text).map_err(|error| format!("{error}; write NAME=VALUE"))?;
    Ok((text.to_owned(), value))
}

/// Plain seconds, or parts such as `1h30m`.
pub(super) fn seconds(text: &str) -> Result<u32, &'static str> {
    let part = |part: &str| {
        let (number, unit) = UNITS.iter().find_map(|(name, unit)| Some((part.strip_suffix(*name)?, *unit)))?;
        number.parse::<u32>().ok()?.checked_mul(unit)
    };
    let parts = || text.split_inclusive(char::is_alphabetic).try_fold(0, |sum: u32, text| sum.checked_add(part(text)?));
    let seconds = text.parse().ok().or_else(parts).filter(|seconds| *seconds > 0);
    seconds.ok_or("expected whole seconds from 1 up, or a time such as 90s, 15m, 1h30m or 2d")
}

/// The two largest units of a time, in the form that [`seconds`] reads.
pub(super) fn span(seconds: i64) -> String {
    let mut rest = u32::try_from(seconds.max(0)).unwrap_or(u32::MAX);
    let largest = UNITS.iter().position(|(_, unit)| rest >= *unit).unwrap_or(UNITS.len() - 1);
    let mut text = String::new();
    for (name, unit) in UNITS.iter().skip(largest).take(2) {
        if rest >= *unit || text.is_empty() {
            text.push_str(&format!("{}{name}", rest / unit));
        }
        rest %= unit;
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_seconds_unless_it_names_its_units() {
        assert_eq!(["90", "90s", "15m", "1h30m", "2d"].map(seconds), [90, 90, 900, 5400, 172_800].map(Ok));
    }

    #[test]
    fn a_time_that_is_unclear_or_out_of_range_is_refused() {
        for text in ["", "0", "-1", "1.5", "5ms", "1h30", "m", "5M", "5é", "99999d", "4294967296"] {
            assert!(seconds(text).is_err(), "{text:?}");
        }
    }

    #[test]
    fn a_span_shows_its_two_largest_units() {
        assert_eq!([-5, 0, 59, 60, 299, 3601, 90_061].map(span), ["0s", "0s", "59s", "1m", "4m59s", "1h", "1d1h"]);
    }

    #[test]
    fn a_value_may_be_empty_or_hold_equals_signs_but_a_key_may_not() {
        assert_eq!(pair("a=b=c"), Ok(("a".into(), "b=c".into())));
        assert_eq!(pair("a="), Ok(("a".into(), String::new())));
        assert!(pair("=b").is_err() && pair("a").is_err());
    }
}
