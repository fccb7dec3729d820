//! The `[repository]` and `[cache]` sections of the settings.

use std::path::{Path, PathBuf};

use hotbed_protocol::Secret;
use serde::{Deserialize, Serialize};

/// What holds a repository.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Backend {
    /// A folder, which may be on a shared filesystem.
    #[default]
    PosixFs,
    /// A bucket.
    #[serde(alias = "oss")]
    S3,
}

/// Where committed snapshots are kept. `hotbed.toml` says more of each key.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RepositorySettings {
    /// What holds it.
    pub backend: Backend,
    /// The folder. Unset, `repository` in the data directory.
    pub path: Option<PathBuf>,
    /// The bucket, which must exist.
    pub bucket: Option<String>,
    /// The bucket's region.
    pub region: Option<String>,
    /// What the objects' keys begin with.
    pub prefix: String,
    /// The URL of a server other than AWS's.
    pub endpoint: Option<String>,
    /// Whether the bucket is named in the path, and not in the host name.
    pub path_style: bool,
    /// With `secret_access_key`, it is used in place of the usual chain of credentials.
    pub access_key_id: Option<String>,
    /// The secret of `access_key_id`.
    pub secret_access_key: Option<Secret>,
    /// How long one request to S3 may take, in seconds.
    pub timeout_s: u32,
    /// How often a request is tried.
    pub attempts: u32,
    /// How long a cached step of a build is kept unused, in seconds.
    pub keep_steps_s: u32,
}

impl Default for RepositorySettings {
    fn default() -> Self {
        Self {
            backend: Backend::PosixFs,
            path: None,
            bucket: None,
            region: None,
            prefix: String::new(),
            endpoint: None,
            path_style: false,
            access_key_id: None,
            secret_access_key: None,
            timeout_s: 20,
            attempts: 8,
            keep_steps_s: 14 * 86_400,
        }
    }
}

impl RepositorySettings {
    /// Says what is wrong, if one value is.
    pub fn check(&self) -> Result<(), String> {
        let is_url = |text: &String| {
            text.parse::<http::Uri>().is_ok_and(|url| matches!(url.scheme_str(), Some("http" | "https")))
        };
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_./".contains(&byte);
        let problem = if !(1..=120).contains(&self.timeout_s) {
            "repository.timeout_s must be from 1 to 120"
        } else if !(1..=1000).contains(&self.attempts) {
            "repository.attempts must be from 1 to 1000"
        } else if self.keep_steps_s == 0 {
            "repository.keep_steps_s must be at least 1"
        } else if self.path.as_ref().is_some_and(|path| !path.is_absolute()) {
            "repository.path must be an absolute path"
        } else if self.endpoint.as_ref().is_some_and(|url| !is_url(url)) {
            "repository.endpoint must be a URL that begins with http:// or https://"
        } else if self.bucket.as_ref().is_some_and(|name| name.is_empty() || name.contains('/')) {
            "repository.bucket must be a bucket's name alone; a folder in it goes in repository.prefix"
        } else if !self.prefix.bytes().all(is_plain) || self.prefix.split('/').any(|part| matches!(part, "." | "..")) {
            "repository.prefix may have letters, digits, \"-\", \"_\", \".\" and \"/\", and no \"..\""
        } else {
            return Ok(());
        };
        Err(problem.into())
    }

    /// Says what is wrong, if the values do not fit together.
    pub fn check_whole(&self) -> Result<(), String> {
        let problem = match self.backend {
            Backend::S3 if self.bucket.is_none() || self.region.is_none() => {
                "the s3 backend needs repository.bucket and repository.region"
            }
            Backend::S3 if self.access_key_id.is_some() != self.secret_access_key.is_some() => {
                "set both repository.access_key_id and repository.secret_access_key, or neither"
            }
            Backend::PosixFs if self.bucket.is_some() => {
                "repository.bucket is set, but repository.backend is not \"s3\""
            }
            _ => return self.check(),
        };
        Err(problem.into())
    }

    /// Tells this repository from others, in words for the operator.
    pub fn location(&self) -> String {
        match (self.backend, &self.path) {
            (Backend::PosixFs, None) => "the folder `repository` in the data directory".into(),
            (Backend::PosixFs, Some(path)) => path.display().to_string(),
            (Backend::S3, _) => {
                let server = self.endpoint.as_ref().map(|url| format!(" at {url}")).unwrap_or_default();
                format!("s3://{}/{}{server}", self.bucket.as_deref().unwrap_or_default(), self.key_prefix())
            }
        }
    }

    pub(super) fn folder(&self, data_dir: &Path) -> PathBuf {
        self.path.clone().unwrap_or_else(|| data_dir.join("repository"))
    }

    /// Empty, or ending in a slash.
    pub(super) fn key_prefix(&self) -> String {
        self.prefix.split('/').filter(|part| !part.is_empty()).flat_map(|part| [part, "/"]).collect()
    }
}

/// How much of the repository a node keeps.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct CacheSettings {
    /// The most data that is kept although it could be fetched again, in MiB.
    pub size_mib: u32,
    /// The most committed snapshots and steps whose records are kept while nothing uses them.
    pub max_snapshots: u32,
}

impl Default for CacheSettings {
    fn default() -> Self {
        Self { size_mib: 32 << 10, max_snapshots: 2000 }
    }
}

impl CacheSettings {
    /// Says what is wrong, if a value is out of range.
    pub fn check(&self) -> Result<(), String> {
        if self.size_mib < 16 { Err("cache.size_mib must be at least 16".into()) } else { Ok(()) }
    }
}
