//! Answering a registry's challenge, with a login or with a token from its token service.

use base64::{Engine, prelude::BASE64_STANDARD};
use hotbed_protocol::image::Credentials;
use http::{HeaderMap, HeaderValue, header};
use http_auth::{ChallengeParser, ChallengeRef};
use serde::Deserialize;

use super::{
    Failure, Remote,
    client::{Answer, onward},
    ecr,
};

pub(super) const MAX_TOKEN_BODY: usize = 1 << 20;

/// How a registry wants to be shown who is asking.
pub(super) enum Challenge {
    Basic,
    Bearer { realm: String, service: Option<String>, scope: Option<String> },
}

impl Challenge {
    /// The best of those in an answer that we can meet.
    pub(super) fn of(answer: &Answer) -> Option<Self> {
        let values = answer.headers().get_all(header::WWW_AUTHENTICATE).iter().filter_map(|it| it.to_str().ok());
        let offered = values.flat_map(|value| ChallengeParser::new(value).map_while(Result::ok));
        offered.filter_map(Self::known).min_by_key(|challenge| matches!(challenge, Self::Basic))
    }

    fn known(challenge: ChallengeRef<'_>) -> Option<Self> {
        let param = |name: &str| {
            challenge.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, it)| it.to_unescaped())
        };
        match challenge.scheme.to_ascii_lowercase().as_str() {
            "basic" => Some(Self::Basic),
            "bearer" => Some(Self::Bearer { realm: param("realm")?, service: param("service"), scope: param("scope") }),
            _ => None,
        }
    }
}

fn authorization(scheme: &str, secret: &str) -> Result<HeaderValue, Failure> {
    let value = HeaderValue::try_from(format!("{scheme} {secret}"));
    let mut value = value.map_err(|_| Failure::damaged("a token has characters that no header can hold"))?;
    value.set_sensitive(true);
    Ok(value)
}

impl Remote {
    /// The node's `user:password` for this registry.
    fn node_login(&self) -> Option<&str> {
        let mut logins = self.registries.settings().logins.iter();
        logins.find(|(registry, _)| self.is_on(registry)).map(|(_, login)| login.expose())
    }

    /// What a refusal most likely means.
    pub(super) fn denial(&self) -> &'static str {
        match (&self.credentials, self.node_login()) {
            (Some(_), _) => "the credentials are wrong or do not open this image",
            (None, Some(_)) => "the node's login for the registry is wrong or does not open this image",
            (None, None) => "the image needs credentials, or does not exist",
        }
    }

    async fn login(&self) -> Result<Option<HeaderValue>, Failure> {
        let encoded = match &self.credentials {
            Some(Credentials::Registry { username, password }) => {
                BASE64_STANDARD.encode(format!("{username}:{}", password.expose()))
            }
            Some(Credentials::Gcp { service_account_json }) => {
                BASE64_STANDARD.encode(format!("_json_key:{}", service_account_json.expose()))
            }
            Some(Credentials::Aws { aws_access_key_id, aws_secret_access_key, aws_region }) => {
                ecr::login(self, aws_access_key_id, aws_secret_access_key, aws_region).await?
            }
            None => match self.node_login() {
                Some(login) => BASE64_STANDARD.encode(login),
                None => return Ok(None),
            },
        };
        authorization("Basic", &encoded).map(Some)
    }

    /// The `Authorization` header that meets a challenge, if we have what it takes.
    pub(super) async fn meet(&self, challenge: Challenge) -> Result<Option<HeaderValue>, Failure> {
        #[derive(Deserialize)]
        struct Grant {
            token: Option<String>,
            access_token: Option<String>,
        }

        let login = self.login().await?;
        let Challenge::Bearer { realm, service, scope } = challenge else { return Ok(login) };
        let mut url = onward(&self.url(self.speaks_plain(), "")?, &realm)?;
        let scope = scope.unwrap_or_else(|| format!("repository:{}:pull", self.reference.repository));
        url.query_pairs_mut().extend_pairs(service.map(|name| ("service", name))).append_pair("scope", &scope);
        let headers: HeaderMap = login.into_iter().map(|login| (header::AUTHORIZATION, login)).collect();
        let answer = self.registries.get(self.reach, url, headers).await?;
        if !answer.status().is_success() {
            return Err(answer.failure(self.denial()).await);
        }
        let grant = serde_json::from_slice::<Grant>(&answer.bytes(MAX_TOKEN_BODY).await?).ok();
        let token = grant.and_then(|it| it.token.into_iter().chain(it.access_token).find(|token| !token.is_empty()));
        authorization("Bearer", &token.ok_or_else(|| Failure::passing("the token service gave no token"))?).map(Some)
    }
}
