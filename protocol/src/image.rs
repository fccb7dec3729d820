//! The names of OCI images, and what opens a private registry.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::Secret;

/// The registry of a name that has none.
pub const DEFAULT_REGISTRY: &str = "docker.io";
const DEFAULT_HOSTS: [&str; 2] = [DEFAULT_REGISTRY, "index.docker.io"];
const DEFAULT_TAG: &str = "latest";
const MAX_NAME: usize = 255;
const MAX_TAG: usize = 128;

/// An image's name in full, as `docker pull` reads it. Each part is safe in a URL.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Reference {
    /// A host, and perhaps a port.
    pub registry: String,
    /// Such as `library/python`.
    pub repository: String,
    /// There is one unless there is a digest.
    pub tag: Option<String>,
    /// `sha256:` and 64 hex digits. It comes before the tag.
    pub digest: Option<String>,
}

/// Text that is not a [`Reference`].
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not the name of an image: {problem}")]
pub struct InvalidReference {
    text: String,
    problem: &'static str,
}

impl Reference {
    /// What picks the manifest in its repository.
    pub fn version(&self) -> &str {
        self.digest.as_deref().or(self.tag.as_deref()).unwrap_or(DEFAULT_TAG)
    }
}

/// Whether `text` is 64 hex digits in lower case.
pub fn is_hash(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

impl FromStr for Reference {
    type Err = InvalidReference;

    fn from_str(text: &str) -> Result<Self, InvalidReference> {
        let invalid = |problem| Err(InvalidReference { text: text.chars().take(MAX_NAME).collect(), problem });
        let (rest, digest) = text.split_once('@').map_or((text, None), |(rest, digest)| (rest, Some(digest)));
        let (name, tag) = match rest.rsplit_once(':') {
            Some((name, tag)) if !tag.contains('/') => (name, Some(tag)),
            _ => (rest, None),
        };
        let (registry, repository) = match name.split_once('/') {
            Some((host, path)) if DEFAULT_HOSTS.iter().any(|known| host.eq_ignore_ascii_case(known)) => {
                (DEFAULT_REGISTRY, path)
            }
            Some((host, path)) if host.contains(['.', ':']) || host == "localhost" => (host, path),
            _ => (DEFAULT_REGISTRY, name),
        };
        let made_of = |part: &str, marks: &str| part.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c));
        let is_word = |part: &str| {
            let plain = |c: char| c.is_ascii_alphanumeric();
            part.starts_with(plain) && part.ends_with(plain) && made_of(part, "._-")
        };
        let is_host = match registry.rsplit_once(':').filter(|_| !registry.ends_with(']')) {
            Some((host, port)) => is_word(port) && port.parse::<u16>().is_ok() && (is_word(host) || is_ipv6(host)),
            None => is_word(registry) || is_ipv6(registry),
        };
        // Without what completing it adds, so that a name which is accepted is accepted in full too.
        let counted =
            if registry == DEFAULT_REGISTRY { repository.strip_prefix("library/").unwrap_or(repository) } else { name };
        if text.contains("://") {
            invalid("it has no scheme, as in registry.example.com/team/app:1")
        } else if counted.len() > MAX_NAME {
            invalid("it is longer than 255 characters")
        } else if !is_host {
            invalid("its registry is not a host with an optional port")
        } else if !repository.split('/').all(is_word) || repository.contains(|c: char| c.is_ascii_uppercase()) {
            invalid("its repository must be words of small letters, digits, \".\", \"_\" and \"-\", with \"/\" between")
        } else if tag.is_some_and(|tag| !(1..=MAX_TAG).contains(&tag.len()) || tag.starts_with(['.', '-']))
            || !made_of(tag.unwrap_or_default(), "._-")
        {
            invalid("its tag must be 1 to 128 letters, digits, \".\", \"_\" and \"-\"")
        } else if digest.is_some_and(|digest| !digest.strip_prefix("sha256:").is_some_and(is_hash)) {
            invalid("its digest must be \"sha256:\" and 64 hex digits")
        } else {
            let is_official = registry == DEFAULT_REGISTRY && !repository.contains('/');
            Ok(Self {
                registry: registry.to_ascii_lowercase(),
                repository: if is_official { format!("library/{repository}") } else { repository.into() },
                tag: tag.or(digest.is_none().then_some(DEFAULT_TAG)).map(Into::into),
                digest: digest.map(Into::into),
            })
        }
    }
}

fn is_ipv6(host: &str) -> bool {
    let inner = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
    inner.is_some_and(|address| address.parse::<std::net::Ipv6Addr>().is_ok())
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.registry, self.repository)?;
        self.tag.iter().try_for_each(|tag| write!(f, ":{tag}"))?;
        self.digest.iter().try_for_each(|digest| write!(f, "@{digest}"))
    }
}

impl TryFrom<String> for Reference {
    type Error = InvalidReference;

    fn try_from(text: String) -> Result<Self, InvalidReference> {
        text.parse()
    }
}

impl From<Reference> for String {
    fn from(reference: Reference) -> Self {
        reference.to_string()
    }
}

/// What opens a private registry, in the forms that E2B's clients send.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(tag = "type", rename_all = "lowercase", deny_unknown_fields)]
pub enum Credentials {
    /// Any registry.
    Registry {
        /// The account.
        username: String,
        /// Its password or token.
        password: Secret,
    },
    /// Amazon ECR.
    #[serde(rename_all = "camelCase")]
    Aws {
        /// The key's id.
        aws_access_key_id: String,
        /// The key.
        aws_secret_access_key: Secret,
        /// The registry's region.
        aws_region: String,
    },
    /// Google Artifact Registry.
    #[serde(rename_all = "camelCase")]
    Gcp {
        /// The text of a service account's key file.
        service_account_json: Secret,
    },
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_name_is_completed_as_docker_does() {
        let digest = format!("sha256:{}", "a".repeat(64));
        for (short, full) in [
            ("python", "docker.io/library/python:latest"),
            ("index.docker.io/python:3.12", "docker.io/library/python:3.12"),
            ("Docker.IO/python", "docker.io/library/python:latest"),
            (&"a".repeat(MAX_NAME), &format!("docker.io/library/{}:latest", "a".repeat(MAX_NAME))),
            ("team/app:V1_x", "docker.io/team/app:V1_x"),
            ("localhost/app", "localhost/app:latest"),
            ("Mirror.example:5000/a/b/c", "mirror.example:5000/a/b/c:latest"),
            ("[::1]:5000/app:1", "[::1]:5000/app:1"),
            (&format!("app@{digest}"), &format!("docker.io/library/app@{digest}")),
        ] {
            assert_eq!(short.parse::<Reference>().unwrap().to_string(), full);
            assert_eq!(full.parse::<Reference>(), short.parse());
        }
    }

    #[test]
    fn a_name_that_could_change_a_url_is_refused() {
        let names =
            ["", "App", "a/../b", "a//b", "a:", "a:b?c", "a b", "u@h.io/a", "h.io:x/a", "a@sha256:1", "http://a.b/c"];
        for name in names.into_iter().chain(["h.io:+1/a", &"a".repeat(MAX_NAME + 1)]) {
            assert!(name.parse::<Reference>().is_err(), "{name:?}");
        }
    }

    #[test]
    fn fuzzed_image_names_are_refused_or_read_back_the_same_and_are_safe_in_a_url() {
        let seeds = ["python", "[::1]:5000/a/b:V1", &format!("Mirror.example/app:1@sha256:{}", "a".repeat(64))];
        hotbed_fuzz::fuzz(&seeds, |text| {
            let Ok(reference) = String::from_utf8_lossy(text).parse::<Reference>() else { return false };
            let full = reference.to_string();
            assert!(full.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-/:@[]".contains(&byte)), "{full}");
            assert_eq!(full.parse(), Ok(reference));
            true
        });
    }
}
