//! One repository of a registry, and what opens it.

use std::{collections::HashMap, sync::OnceLock};

use hotbed_link::reach::{Reach, is_loopback};
use hotbed_protocol::image::{Credentials, DEFAULT_REGISTRY, Reference};
use http::{HeaderMap, HeaderValue, StatusCode, header};
use reqwest::Url;

use super::{
    Error, Failure, Registries,
    auth::Challenge,
    client::Answer,
    manifest::{MAX_DOCUMENT, digest_of},
    retry::Attempts,
};

const DOCKER_HUB: &str = "registry-1.docker.io";
const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";

/// Tokens are never shared between two of these, so nobody pulls with another's rights.
#[derive(Debug)]
pub(crate) struct Remote {
    pub(crate) reference: Reference,
    pub(crate) credentials: Option<Credentials>,
    pub(crate) trusted: bool,
    pub(super) registries: Registries,
    pub(super) reach: Reach,
    /// Whether it speaks plain HTTP. On loopback that is found out by trying.
    plain: OnceLock<bool>,
    authorization: tokio::sync::Mutex<Option<HeaderValue>>,
    /// Where the registry last sent us for each blob.
    pub(super) storage: parking_lot::Mutex<HashMap<String, Url>>,
}

impl Remote {
    pub(crate) fn new(
        registries: &Registries,
        reference: &Reference,
        credentials: Option<&Credentials>,
        trusted: bool,
    ) -> Self {
        let mut remote = Self {
            reference: reference.clone(),
            credentials: credentials.cloned(),
            trusted,
            registries: registries.clone(),
            reach: Reach::Public,
            plain: OnceLock::new(),
            authorization: Default::default(),
            storage: Default::default(),
        };
        let settings = registries.settings();
        let [private, insecure] =
            [&settings.private, &settings.insecure].map(|it| it.iter().any(|it| remote.is_on(it)));
        if trusted || private || insecure {
            remote.reach = Reach::Private;
        }
        if insecure || !remote.url(false, "").is_ok_and(|url| is_loopback(&url)) {
            remote.plain = insecure.into();
        }
        remote
    }

    pub(crate) fn verifies_overlaybd(&self) -> bool {
        self.registries.settings().verify_overlaybd
    }

    pub(super) fn is_on(&self, registry: &str) -> bool {
        registry.eq_ignore_ascii_case(&self.reference.registry)
    }

    pub(super) fn speaks_plain(&self) -> bool {
        self.plain.get() == Some(&true)
    }

    pub(super) fn attempts(&self) -> Attempts {
        Attempts::new(self.registries.settings().attempts)
    }

    pub(super) fn url(&self, plain: bool, path: &str) -> Result<Url, Failure> {
        let Reference { registry, repository, .. } = &self.reference;
        let host = if registry == DEFAULT_REGISTRY { DOCKER_HUB } else { registry };
        let url = format!("{}://{host}/v2/{repository}/{path}", if plain { "http" } else { "https" }).parse();
        url.map_err(|error| Failure::refused(format!("{registry} is not a host: {error}")))
    }

    async fn send(&self, path: &str, headers: HeaderMap) -> Result<Answer, Failure> {
        let get = |plain| {
            let (url, headers) = (self.url(plain, path), headers.clone());
            async move {
                let answer = self.registries.get(self.reach, url?, headers).await?;
                self.plain.get_or_init(|| plain);
                Ok(answer)
            }
        };
        match self.plain.get() {
            Some(&plain) => get(plain).await,
            None => match get(false).await {
                Err(Failure::Passing(..)) => get(true).await,
                other => other,
            },
        }
    }

    /// Whether the registry itself gave the answer, and not a host that it redirected to.
    pub(super) fn gave(&self, answer: &Answer) -> bool {
        self.url(self.speaks_plain(), "").is_ok_and(|own| own.origin() == answer.url().origin())
    }

    /// One attempt at a successful answer, logging in anew if the registry wants that.
    pub(super) async fn get(&self, path: &str, headers: HeaderMap) -> Result<Answer, Failure> {
        let mut shown = self.authorization.lock().await.clone();
        let mut is_fresh = false;
        loop {
            let mut headers = headers.clone();
            headers.extend(shown.clone().map(|value| (header::AUTHORIZATION, value)));
            let answer = self.send(path, headers).await?;
            if answer.status().is_success() {
                return Ok(answer);
            }
            let is_denial = matches!(answer.status(), StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN);
            if is_fresh || !is_denial || !self.gave(&answer) {
                return Err(answer.failure(self.denial()).await);
            }
            match Challenge::of(&answer) {
                Some(challenge) => {
                    (shown, is_fresh) = (self.renew(challenge, shown).await?, true);
                    if shown.is_none() {
                        return Err(answer.failure(self.denial()).await);
                    }
                }
                // Amazon denies an expired login without a challenge. Asking with none brings one.
                None if shown.is_some() => {
                    self.authorization.lock().await.take_if(|held| Some(&*held) == shown.as_ref());
                    shown = None;
                }
                None => return Err(answer.failure(self.denial()).await),
            }
        }
    }

    /// Requests that were refused together share one new token.
    async fn renew(&self, challenge: Challenge, refused: Option<HeaderValue>) -> Result<Option<HeaderValue>, Failure> {
        let held = match self.authorization.try_lock() {
            Ok(held) => Ok(held),
            Err(_) => Err(self.authorization.lock().await.clone()),
        };
        match held {
            Ok(held) if held.is_some() && *held != refused => Ok(held.clone()),
            Ok(mut held) => {
                *held = self.meet(challenge).await?;
                Ok(held.clone())
            }
            Err(newer) if newer.is_some() && newer != refused => Ok(newer),
            // The other's try failed. Queueing for the lock would add up the timeouts of all who wait.
            Err(_) => {
                let own = self.meet(challenge).await?;
                self.authorization.lock().await.clone_from(&own);
                Ok(own)
            }
        }
    }

    /// The digest and the text of the manifest or index with this tag or digest.
    pub(super) async fn manifest(&self, version: &str) -> Result<(String, Vec<u8>), Error> {
        let mut attempts = self.attempts();
        loop {
            match self.try_manifest(version).await {
                Ok(manifest) => return Ok(manifest),
                Err(failure) => attempts.after(failure).await?,
            }
        }
    }

    async fn try_manifest(&self, version: &str) -> Result<(String, Vec<u8>), Failure> {
        let accept = HeaderMap::from_iter([(header::ACCEPT, HeaderValue::from_static(MANIFEST_TYPES))]);
        let answer = self.get(&format!("manifests/{version}"), accept).await?;
        // Its digest leaves its signature out, so it would pass for damaged.
        if answer.header(header::CONTENT_TYPE).is_some_and(|kind| kind.contains("distribution.manifest.v1")) {
            return Err(Failure::refused("its manifest is of Docker's schema 1; push it again with a newer tool"));
        }
        let claims = [Some(version), answer.header("docker-content-digest")];
        let expected = claims.into_iter().flatten().find(|it| it.starts_with("sha256:")).map(str::to_owned);
        let text = answer.bytes(MAX_DOCUMENT as usize).await?;
        let digest = digest_of(&text);
        if expected.is_some_and(|expected| expected != digest) {
            return Err(Failure::damaged("the manifest does not have its digest"));
        }
        Ok((digest, text))
    }
}
