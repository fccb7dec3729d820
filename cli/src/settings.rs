//! A node's settings: one TOML file, overridden by `HOTBED_*` variables, then by flags.
//!
//! Each source is read into a list of [`Assignment`]s. Each of those is checked alone, so that an error can name the
//! line, variable or flag that caused it, even where a later source would have overridden it.

mod file;
mod keys;
mod variables;

use std::{
    ffi::OsString,
    io,
    net::SocketAddr,
    path::{Path, PathBuf},
};

use hotbed_protocol::Secret;
use serde::{Deserialize, Serialize};
use toml::{Table, Value};

use self::keys::Key;

/// Read when no file is named, if it exists.
const SYSTEM_FILE: &str = "/etc/hotbed/hotbed.toml";
const LOG_LEVELS: [&str; 6] = ["off", "error", "warn", "info", "debug", "trace"];

/// Everything that an operator can set. `hotbed.toml` describes each key.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Settings {
    /// Where the node keeps everything. Absolute once loaded.
    pub(crate) data_dir: PathBuf,
    /// A level, then any number of `target=level`, with commas between them.
    pub(crate) log: String,
    pub(crate) log_format: hotbed_observe::LogFormat,
    /// What the roles show each other. Unset, it is kept in the data directory.
    pub(crate) cluster_token: Option<Secret>,
    /// What encrypts secrets. Unset, it is kept in the data directory.
    pub(crate) secret_key: Option<Secret>,
    /// With any, this host is one of a cluster.
    pub(crate) pool_managers: Vec<SocketAddr>,
    pub(crate) edge: hotbed_edge_proxy::Settings,
    pub(crate) pool_manager: hotbed_pool_manager::Settings,
    pub(crate) runner: hotbed_runner::Settings,
    pub(crate) guest: hotbed_runner::GuestSettings,
    pub(crate) network: hotbed_runner::NetworkSettings,
    pub(crate) limits: hotbed_runner::LimitSettings,
    pub(crate) memory: hotbed_runner::MemorySettings,
    pub(crate) builds: hotbed_pool_manager::BuildSettings,
    pub(crate) registries: hotbed_images::oci::RegistrySettings,
    pub(crate) repository: hotbed_images::repository::RepositorySettings,
    pub(crate) cache: hotbed_images::repository::CacheSettings,
    pub(crate) peers: hotbed_images::peers::PeerSettings,
    pub(crate) telemetry: hotbed_observe::Settings,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            data_dir: "/var/lib/hotbed".into(),
            log: "info".into(),
            log_format: Default::default(),
            cluster_token: None,
            secret_key: None,
            pool_managers: Vec::new(),
            edge: Default::default(),
            pool_manager: Default::default(),
            runner: Default::default(),
            guest: Default::default(),
            network: Default::default(),
            limits: Default::default(),
            memory: Default::default(),
            builds: Default::default(),
            registries: Default::default(),
            repository: Default::default(),
            cache: Default::default(),
            peers: Default::default(),
            telemetry: Default::default(),
        }
    }
}

/// A command-line flag that overrides a key.
#[derive(Debug)]
pub(crate) struct Flag {
    /// As the user types it, such as `--listen`.
    pub(crate) name: &'static str,
    /// What it sets, such as `edge.listen`.
    pub(crate) key: &'static str,
    pub(crate) value: String,
}

/// Why the settings cannot be used.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("cannot read the settings file {}", path.display())]
    Unreadable { path: PathBuf, source: io::Error },
    /// `origin` is a file and line, a variable or a flag.
    #[error("{origin}: {problem}")]
    Invalid { origin: String, problem: String },
}

impl Error {
    fn invalid(origin: &str, problem: impl Into<String>) -> Self {
        Self::Invalid { origin: origin.to_owned(), problem: problem.into() }
    }
}

impl Settings {
    /// Reads every source. `config` is the file that the command line names.
    pub(crate) fn load(config: Option<PathBuf>, flags: &[Flag]) -> Result<Self, Error> {
        let named = || std::env::var_os(variables::CONFIG).filter(|path| !path.is_empty()).map(PathBuf::from);
        // A system file that may exist but cannot be reached is an error: going on without it would hide that.
        let system = || Path::new(SYSTEM_FILE).try_exists().unwrap_or(true).then(|| SYSTEM_FILE.into());
        Self::merge(config.or_else(named).or_else(system).as_deref(), std::env::vars_os(), flags)
    }

    fn merge(
        config: Option<&Path>,
        environment: impl IntoIterator<Item = (OsString, OsString)>,
        flags: &[Flag],
    ) -> Result<Self, Error> {
        let keys = keys::all();
        let mut assignments = config.map_or(Ok(Vec::new()), |path| file::read(path, &keys))?;
        assignments.extend(variables::read(environment, &keys)?);
        for flag in flags {
            assignments.push(Assignment::from_text(flag.name, Key::from_dotted(flag.key), &flag.value)?);
        }

        let mut table = Table::new();
        for assignment in assignments {
            assignment.apply(&mut table);
        }
        let mut settings: Self = table.try_into().map_err(|error| Error::invalid("settings", explain(&error)))?;
        settings.data_dir = std::path::absolute(&settings.data_dir)
            .map_err(|error| Error::invalid("data_dir", format!("cannot make the path absolute: {error}")))?;
        Ok(settings)
    }

    /// The rules that the top-level keys' types do not express.
    fn check(&self) -> Result<(), String> {
        let is_level = |text: &str| LOG_LEVELS.iter().any(|level| level.eq_ignore_ascii_case(text));
        let is_token = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic());
        if self.data_dir.as_os_str().is_empty() {
            Err("the path is empty".into())
        } else if self.data_dir.starts_with("~") {
            Err("\"~\" is not expanded here; write the whole path".into())
        } else if !self.log.split(',').all(|part| is_level(part.split_once('=').map_or(part, |(_, level)| level))) {
            Err(format!(
                "{:?} is not one of {}, or a list such as info,hotbed_runner=debug",
                self.log,
                LOG_LEVELS.join(", ")
            ))
        } else if self.cluster_token.as_ref().is_some_and(|token| !is_token(token.expose())) {
            Err("a token is one or more printable ASCII characters, without spaces".into())
        } else if self.secret_key.as_ref().is_some_and(|key| !is_token(key.expose()) || key.expose().len() < 32) {
            Err("a key is at least 32 printable ASCII characters, without spaces; `openssl rand -hex 32` makes one"
                .into())
        } else if let Some(address) = self.pool_managers.iter().find(|it| it.ip().is_unspecified() || it.port() == 0) {
            Err(format!("{address} is not an address at which a pool manager can be reached"))
        } else {
            Ok(())
        }
    }
}

/// A value that its key accepts.
#[derive(Debug, Clone)]
struct Assignment {
    key: Key,
    value: Value,
}

impl Assignment {
    fn new(origin: &str, key: Key, value: Value) -> Result<Self, Error> {
        let assignment = Self { key, value };
        let mut alone = Table::new();
        assignment.clone().apply(&mut alone);
        let wrong = |problem| Error::invalid(origin, format!("wrong value for {}: {problem}", assignment.key));
        let settings: Settings = alone.try_into().map_err(|error| wrong(explain(&error)))?;
        settings.check().map_err(wrong)?;
        // The sections' own messages name the key.
        let sections = settings.pool_manager.check().and(settings.runner.check()).and(settings.guest.check());
        let sections = sections.and(settings.network.check()).and(settings.limits.check()).and(settings.memory.check());
        let sections = sections.and(settings.builds.check()).and(settings.registries.check());
        let sections =
            sections.and(settings.repository.check()).and(settings.cache.check()).and(settings.peers.check());
        sections.and(settings.telemetry.check()).map_err(|problem| Error::invalid(origin, problem))?;
        Ok(assignment)
    }

    /// Reads unquoted text as the first thing that the key accepts: a string, a TOML value, or a list with commas.
    fn from_text(origin: &str, key: Key, text: &str) -> Result<Self, Error> {
        let text = text.trim();
        let attempt = |value: Value| Self::new(origin, key.clone(), value);
        attempt(text.into()).or_else(|as_string| match text.parse::<Value>() {
            Ok(value) => attempt(value),
            Err(_) if text.is_empty() || text.starts_with(['[', '{']) => Err(as_string),
            Err(_) => attempt(text.split(',').map(str::trim).collect::<Vec<_>>().into()).map_err(|_| as_string),
        })
    }

    fn apply(self, table: &mut Table) {
        let table = match self.key.section {
            Some(section) => table.entry(section).or_insert_with(|| Table::new().into()).as_table_mut(),
            None => Some(table),
        };
        table.expect("no key has a section's name").insert(self.key.name, self.value);
    }
}

/// The message of a failed conversion, with Rust's names for types put into words.
fn explain(error: &toml::de::Error) -> String {
    let message = error.message().replace("invalid socket address syntax", "expected socket address");
    let Some((found, expected)) = message.rsplit_once("expected ") else {
        return message;
    };
    let expected = match expected {
        "u8" => "a whole number from 0 to 255",
        "u16" => "a whole number from 0 to 65535",
        "u32" => "a whole number from 0 to 4294967295",
        "u64" | "usize" => "a whole number from 0 up",
        "f64" => "a number",
        "a sequence" => "a list, such as [\"a\", \"b\"]",
        "a map" => "a table, such as { name = 1 }",
        "socket address" => "an IP address and a port, such as \"127.0.0.1:8080\"",
        other if other.starts_with("a nonzero u") => "a whole number from 1 up",
        other => other,
    };
    format!("{}expected {expected}", found.replace("unknown variant", "unknown choice"))
}

#[cfg(test)]
mod tests;
