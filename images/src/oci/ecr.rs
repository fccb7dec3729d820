//! Trading an AWS key for a login to Amazon's registry.

use std::time::SystemTime;

use aws_credential_types::Credentials;
use aws_sigv4::{
    http_request::{SignableBody, SignableRequest, SigningSettings, sign},
    sign::v4::SigningParams,
};
use hotbed_protocol::Secret;
use http::StatusCode;
use reqwest::{Request, Url};

use super::{Failure, Remote, auth::MAX_TOKEN_BODY, quote};

const HEADERS: [(&str, &str); 2] = [
    ("content-type", "application/x-amz-json-1.1"),
    ("x-amz-target", "AmazonEC2ContainerRegistry_V20150921.GetAuthorizationToken"),
];
const BODY: &str = "{}";

/// The region becomes part of a host's name, so it must not be able to end that name.
fn endpoint(region: &str) -> Result<Url, Failure> {
    let words: Vec<_> = region.split('-').collect();
    let made_of = |word: &str, test: fn(&u8) -> bool| !word.is_empty() && word.as_bytes().iter().all(test);
    let is_region = matches!(&words[..], [names @ .., number]
        if names.len() >= 2
            && names.iter().all(|name| made_of(name, u8::is_ascii_lowercase))
            && made_of(number, u8::is_ascii_digit));
    let domain = if region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" };
    let url = format!("https://api.ecr.{region}.{domain}/").parse().ok().filter(|_| is_region && region.len() <= 32);
    url.ok_or_else(|| Failure::refused(format!("{:?} is not an AWS region, such as us-east-1", quote(region))))
}

fn signed(url: &Url, id: &str, key: &Secret, region: &str) -> Result<Request, Box<dyn std::error::Error>> {
    // The signer panics at what a header cannot hold.
    if !id.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err("the key's id has spaces or other odd characters".into());
    }
    let identity = Credentials::new(id, key.expose(), None, None, "build").into();
    let params = SigningParams::builder().identity(&identity).region(region).name("ecr");
    let params = params.time(SystemTime::now()).settings(SigningSettings::default()).build()?.into();
    let signable =
        SignableRequest::new("POST", url.as_str(), HEADERS.into_iter(), SignableBody::Bytes(BODY.as_bytes()));
    let (instructions, _) = sign(signable?, &params)?.into_parts();
    let request = http::Request::post(url.as_str());
    let headers = instructions.headers().chain(HEADERS);
    Ok(headers.fold(request, |request, (name, value)| request.header(name, value)).body(BODY)?.try_into()?)
}

/// `user:password` in base64. It lasts for twelve hours.
pub(super) async fn login(remote: &Remote, id: &str, key: &Secret, region: &str) -> Result<String, Failure> {
    let url = endpoint(region)?;
    #[cfg(test)]
    let url = remote.registries.ecr_endpoint.clone().unwrap_or(url);
    let request = signed(&url, id, key, region);
    let request = request.map_err(|error| Failure::refused(format!("cannot sign with the AWS key: {error}")))?;
    let answer = remote.registries.send(remote.reach, request).await?;
    let status = answer.status();
    if !status.is_success() && status != StatusCode::BAD_REQUEST {
        return Err(answer.failure("AWS refused the key").await);
    }
    let body: serde_json::Value = serde_json::from_slice(&answer.bytes(MAX_TOKEN_BODY).await?).unwrap_or_default();
    // AWS says 400 both to a wrong key and to too many requests.
    let (kind, message) = (body["__type"].as_str().unwrap_or_default(), body["message"].as_str().unwrap_or_default());
    match body["authorizationData"][0]["authorizationToken"].as_str() {
        Some(token) => Ok(token.into()),
        None if status.is_success() || kind.contains("Throttling") => Err(Failure::passing("AWS gave no token")),
        None => {
            Err(Failure::refused(format!("unauthorised: AWS refused the key ({}: {})", quote(kind), quote(message))))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_region_can_only_name_one_of_amazons_hosts() {
        assert_eq!(endpoint("us-gov-west-1").unwrap().as_str(), "https://api.ecr.us-gov-west-1.amazonaws.com/");
        assert_eq!(endpoint("cn-north-1").unwrap().as_str(), "https://api.ecr.cn-north-1.amazonaws.com.cn/");
        for region in ["", "us-east", "US-EAST-1", "example.com/us-east-1", "a@b-c-1", "us--1", "us-east-1#"] {
            assert!(endpoint(region).is_err(), "{region:?}");
        }
    }
}
