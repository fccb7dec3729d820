//! Checks AWS's signature version 4, by making it again.

use std::time::SystemTime;

use aws_credential_types::Credentials;
use aws_sigv4::{
    http_request::{SignableBody, SignableRequest, SigningSettings, sign},
    sign::v4::SigningParams,
};
use hotbed_protocol::Secret;
use http::header::{AUTHORIZATION, HOST};
use jiff::{SignedDuration, Timestamp, civil::DateTime, tz::Offset};
use pingora_http::RequestHeader;

const SCHEME: &str = "AWS4-HMAC-SHA256 ";
const DATE_HEADER: &str = "x-amz-date";
/// For how long a request can be sent again by whoever has seen it.
const MAX_SKEW: SignedDuration = SignedDuration::from_mins(5);

/// What a request's `Authorization` says.
pub(crate) struct Signature {
    pub(crate) access_key: String,
    region: String,
    signed_headers: String,
    signature: String,
}

impl Signature {
    /// Gives nothing unless it is a signature for Lambda.
    pub(crate) fn of(request: &RequestHeader) -> Option<Self> {
        let fields = request.headers.get(AUTHORIZATION)?.to_str().ok()?.strip_prefix(SCHEME)?;
        let field = |name: &str| fields.split(',').find_map(|field| field.trim().strip_prefix(name)?.strip_prefix('='));
        let [access_key, _, region, "lambda", "aws4_request"] = Vec::from_iter(field("Credential")?.split('/'))[..]
        else {
            return None;
        };
        let (signed_headers, signature) = (field("SignedHeaders")?.into(), field("Signature")?.into());
        Some(Self { access_key: access_key.into(), region: region.into(), signed_headers, signature })
    }

    /// Says what is wrong, unless the holder of `secret` has just signed this very request.
    pub(crate) fn check(
        &self,
        request: &RequestHeader,
        body: &[u8],
        secret: &Secret,
        now: Timestamp,
    ) -> Result<(), String> {
        let date = request
            .headers
            .get(DATE_HEADER)
            .and_then(|date| DateTime::strptime("%Y%m%dT%H%M%SZ", date.as_bytes()).ok());
        let date =
            date.and_then(|date| Offset::UTC.to_timestamp(date).ok()).ok_or("X-Amz-Date is missing or malformed")?;
        if now.duration_since(date).abs() > MAX_SKEW {
            return Err(format!(
                "Signature expired: {date} is more than {MAX_SKEW:#} from the server's time, {now:.0}"
            ));
        }
        let names = Vec::from_iter(self.signed_headers.split(';'));
        let amazons = request.headers.keys().map(|name| name.as_str()).filter(|name| name.starts_with("x-amz-"));
        if let Some(unsigned) = amazons.chain([HOST.as_str()]).find(|name| !names.contains(name)) {
            return Err(format!("the header {unsigned} is not signed"));
        }
        let signature = self.make(request, body, secret, date.into(), &names);
        if signature.is_some_and(|signature| Secret::from(signature).matches(&self.signature)) {
            return Ok(());
        }
        Err("the signature does not match; check the secret access key".into())
    }

    fn make(
        &self,
        request: &RequestHeader,
        body: &[u8],
        secret: &Secret,
        time: SystemTime,
        names: &[&str],
    ) -> Option<String> {
        let host =
            request.uri.authority().map(|host| host.as_str()).or_else(|| request.headers.get(HOST)?.to_str().ok())?;
        let mut headers = vec![("host", host)];
        for &name in names.iter().filter(|name| !["host", DATE_HEADER].contains(name)) {
            for value in request.headers.get_all(name) {
                headers.push((name, value.to_str().ok()?));
            }
        }
        let (identity, mut settings) = (
            Credentials::new(&self.access_key, secret.expose(), None, None, "hotbed").into(),
            SigningSettings::default(),
        );
        settings.excluded_headers = None;
        let params = SigningParams::builder()
            .identity(&identity)
            .region(&self.region)
            .name("lambda")
            .time(time)
            .settings(settings);
        let uri = format!("http://{host}{}", request.uri.path_and_query()?);
        let signable =
            SignableRequest::new(request.method.as_str(), uri, headers.into_iter(), SignableBody::Bytes(body)).ok()?;
        Some(sign(signable, &params.build().ok()?.into()).ok()?.signature().into())
    }
}
