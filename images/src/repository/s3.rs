//! A repository in a bucket.

use std::{
    ops::Range,
    time::{Duration, SystemTime},
};

use aws_sdk_s3::{
    Client,
    config::{
        BehaviorVersion, Credentials, Region, RequestChecksumCalculation, ResponseChecksumValidation,
        StalledStreamProtectionConfig, http::HttpResponse, retry::RetryConfig,
    },
    error::{ProvideErrorMetadata, SdkError},
};
use aws_smithy_http_client::tls::{Provider, rustls_provider::CryptoMode};
use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use hotbed_protocol::ErrorKind;
use md5::{Digest, Md5};
use tokio::runtime::Handle;

use super::{Fault, Listed, Objects, RepositorySettings};
use crate::{Error, parallel::Background};

/// How many characters are kept of what a server says.
const MAX_REASON: usize = 300;

#[derive(Debug)]
pub(super) struct Bucket {
    client: Client,
    name: String,
    prefix: String,
    limit: Duration,
    runtime: Background,
}

impl Bucket {
    pub(super) fn open(settings: &RepositorySettings) -> Result<Self, Error> {
        settings.check_whole().map_err(Error::Repository)?;
        let (runtime, region) = (Background::new("s3")?, settings.region.clone().map(Region::new));
        let http =
            aws_smithy_http_client::Builder::new().tls_provider(Provider::Rustls(CryptoMode::Ring)).build_https();
        let mut config = match (&settings.access_key_id, &settings.secret_access_key) {
            (Some(id), Some(secret)) => aws_sdk_s3::Config::builder()
                .behavior_version(BehaviorVersion::latest())
                .credentials_provider(Credentials::new(id, secret.expose(), None, None, "settings")),
            _ => {
                let chain = aws_config::defaults(BehaviorVersion::latest()).http_client(http.clone());
                aws_sdk_s3::config::Builder::from(&runtime.handle().block_on(chain.region(region.clone()).load()))
            }
        };
        if let Some(endpoint) = &settings.endpoint {
            config = config.endpoint_url(endpoint.trim_end_matches('/'));
        }
        let config = config
            .http_client(http)
            .region(region)
            .force_path_style(settings.path_style)
            // Many servers know no other checksum than `Content-MD5`.
            .request_checksum_calculation(RequestChecksumCalculation::WhenRequired)
            .response_checksum_validation(ResponseChecksumValidation::WhenRequired)
            // The repository's own retries also cover a body that is cut short or damaged.
            .retry_config(RetryConfig::disabled())
            .stalled_stream_protection(StalledStreamProtectionConfig::disabled());
        Ok(Self {
            client: Client::from_conf(config.build()),
            name: settings.bucket.clone().unwrap_or_default(),
            prefix: settings.key_prefix(),
            limit: Duration::from_secs(settings.timeout_s.into()),
            runtime,
        })
    }

    fn wait<T>(&self, request: impl Future<Output = Result<T, Fault>>) -> Result<T, Fault> {
        let late = |_| Fault::Passing(format!("S3 took more than {:?}", self.limit));
        Handle::block_on(self.runtime.handle(), async {
            tokio::time::timeout(self.limit, request).await.map_err(late)?
        })
    }

    fn key(&self, key: &str) -> String {
        format!("{}{key}", self.prefix)
    }
}

impl Objects for Bucket {
    fn put(&self, key: &str, bytes: &Bytes) -> Result<(), Fault> {
        let request = self.client.put_object().bucket(&self.name).key(self.key(key)).body(bytes.clone().into());
        // The signature names the body's hash too, but not every server compares the two.
        let request = request.content_md5(STANDARD.encode(Md5::digest(bytes)));
        self.wait(async { request.send().await.map(drop).map_err(fault) })
    }

    fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Option<Bytes>, Fault> {
        let range = range.map(|range| format!("bytes={}-{}", range.start, range.end - 1));
        let request = self.client.get_object().bucket(&self.name).key(self.key(key)).set_range(range);
        self.wait(async {
            match request.send().await {
                Err(error) if error.code() == Some("NoSuchKey") => Ok(None),
                reply => {
                    let body = reply.map_err(fault)?.body.collect().await;
                    Ok(Some(body.map_err(|error| Fault::Passing(causes(&error)))?.into_bytes()))
                }
            }
        })
    }

    fn list(&self, folder: &str) -> Result<Vec<Listed>, Fault> {
        let (prefix, mut listed, mut token) = (self.key(folder) + "/", Vec::new(), None);
        loop {
            let request =
                self.client.list_objects_v2().bucket(&self.name).prefix(&prefix).set_continuation_token(token);
            let page = self.wait(async { request.send().await.map_err(fault) })?;
            for object in page.contents() {
                let read = || {
                    let modified = SystemTime::try_from(*object.last_modified()?).ok()?;
                    let name = object.key()?.strip_prefix(&prefix)?.to_owned();
                    Some(Listed { name, modified, version: format!("{:?} {modified:?}", object.e_tag()) })
                };
                listed.push(read().ok_or_else(|| Fault::Passing("S3 sent a malformed listing".into()))?);
            }
            token = match (page.is_truncated, page.next_continuation_token) {
                (Some(false), _) => return Ok(listed),
                (_, None) => return Err(Fault::Passing("S3 sent a listing that is cut short".into())),
                (_, next) => next,
            };
        }
    }

    fn delete(&self, key: &str) -> Result<(), Fault> {
        let request = self.client.delete_object().bucket(&self.name).key(self.key(key));
        self.wait(async {
            match request.send().await {
                Err(error) if error.code() != Some("NoSuchKey") => Err(fault(error)),
                _ => Ok(()),
            }
        })
    }
}

fn fault<E: std::error::Error + ProvideErrorMetadata + 'static>(error: SdkError<E, HttpResponse>) -> Fault {
    let Some(status) = error.raw_response().map(|reply| reply.status()).filter(|status| !status.is_success()) else {
        return Fault::Passing(format!("S3 gave no usable answer: {}", causes(&error)));
    };
    let said: Vec<_> = error.code().into_iter().chain(error.message()).collect();
    let said: String = said.join(": ").chars().filter(|c| !c.is_control()).take(MAX_REASON).collect();
    let reason = format!("S3 answered {} {said}", status.as_u16()).trim_end().to_owned();
    // A body that was damaged on its way gives a 400, or a signature that does not match.
    let lasts = matches!(status.as_u16(), 301 | 401 | 403 | 404) && error.code() != Some("SignatureDoesNotMatch");
    if lasts { Fault::Lasting(reason) } else { Fault::Passing(reason) }
}

fn causes(error: &dyn std::error::Error) -> String {
    hotbed_protocol::Error::from_cause(ErrorKind::Unavailable, error).message
}
