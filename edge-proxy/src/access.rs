//! Who may reach a guest. The check is made here so that no token has to enter a guest, where a fork would inherit it.

use hotbed_protocol::{
    api::API_KEY_HEADER,
    envd::{Code, RpcError},
    route::{Route, SignedUrl},
};
use http::{HeaderName, Method, header::AUTHORIZATION};
use jiff::Timestamp;
use pingora_http::RequestHeader;

use crate::{
    failure::Failure,
    target::{PORT_HEADERS, SANDBOX_HEADERS},
};

pub(crate) const FILES_PATH: &str = "/files";
/// What never reaches a guest.
pub(crate) const HOTBEDS_HEADERS: [&str; 7] = [
    TOKEN_HEADER,
    API_KEY_HEADER,
    TRAFFIC_TOKEN_HEADER,
    SANDBOX_HEADERS[0],
    SANDBOX_HEADERS[1],
    PORT_HEADERS[0],
    PORT_HEADERS[1],
];
const TOKEN_HEADER: &str = "x-access-token";
const TRAFFIC_TOKEN_HEADER: &str = "e2b-traffic-access-token";
/// Where E2B's envd takes its identity. Hotbed's takes it on the control port.
const IDENTITY_PATH: &str = "/init";
const SIGNATURE: &str = "signature";
const EXPIRATION: &str = "signature_expiration";
/// The longest path that Linux takes. It bounds the text that a search hashes for each sandbox.
const MAX_SIGNED_BYTES: usize = 4096;

/// What let a request in.
#[derive(Debug)]
pub(crate) enum Pass {
    /// The token, or the lack of any need for one.
    Whole,
    /// Nothing: anyone may check health, though not wake a sandbox by it.
    Health,
    /// A signature, which is good for one path, user and direction.
    Signed(SignedUrl),
}

/// For any port but envd's.
pub(crate) fn admit_traffic(request: &RequestHeader, route: &Route) -> Result<(), Failure> {
    let Some(token) = &route.ingress.traffic_token else { return Ok(()) };
    let problem = match request.headers.get(TRAFFIC_TOKEN_HEADER) {
        Some(presented) if token.matches(presented) => return Ok(()),
        Some(_) => "the traffic access token is not this sandbox's",
        None => "the sandbox's ports are not public: send its trafficAccessToken as E2B-Traffic-Access-Token",
    };
    Err(Failure::new(403, problem).with("sandboxId", route.sandbox.as_str()))
}

/// For envd. If the token is there, it alone decides.
pub(crate) fn admit(request: &RequestHeader, route: &Route, now: Timestamp) -> Result<Pass, Failure> {
    let path = request.uri.path();
    if path == IDENTITY_PATH {
        return Err(Failure::new(404, format!("envd has no route {} {path}", request.method)));
    }
    let Some(token) = &route.envd_token else { return Ok(Pass::Whole) };
    let problem = match request.headers.get(TOKEN_HEADER) {
        Some(presented) if token.matches(presented) => return Ok(Pass::Whole),
        _ if request.method == Method::GET && path == "/health" => return Ok(Pass::Health),
        Some(_) => "the access token is not this sandbox's",
        None => match signed_url(request)? {
            None => "the access token is missing: send X-Access-Token",
            Some(url) if !url.is_signed_by(token) => "invalid signature",
            // E2B's tests compare this whole body.
            Some(url) if url.expiration.is_some_and(|end| end < now.as_second()) => "signature is already expired",
            Some(url) => return Ok(Pass::Signed(url)),
        },
    };
    if path.starts_with("/process.Process/") || path.starts_with("/filesystem.Filesystem/") {
        Err(Failure::rpc(&RpcError::new(Code::Unauthenticated, problem)))
    } else {
        Err(Failure::new(401, problem))
    }
}

/// What the request claims to be signed, if it is a download or upload with a signature.
pub(crate) fn signed_url(request: &RequestHeader) -> Result<Option<SignedUrl>, Failure> {
    let write = request.method == Method::POST;
    if request.uri.path() != FILES_PATH || !write && request.method != Method::GET {
        return Ok(None);
    }
    let param = |wanted| {
        let mut params = form_urlencoded::parse(request.uri.query().unwrap_or_default().as_bytes());
        params.find(|(name, _)| name == wanted).map(|(_, value)| value.into_owned())
    };
    let Some(signature) = param(SIGNATURE) else { return Ok(None) };
    let expiration = param(EXPIRATION).map(|text| text.parse()).transpose();
    let url = SignedUrl {
        path: param("path").unwrap_or_default(),
        write,
        username: param("username").unwrap_or_default(),
        expiration: expiration.map_err(|_| Failure::new(400, format!("{EXPIRATION} must be in Unix seconds")))?,
        signature,
    };
    if url.path.len() + url.username.len() + url.signature.len() > MAX_SIGNED_BYTES {
        let message = format!("a signed URL's path, username and signature are limited to {MAX_SIGNED_BYTES} bytes");
        return Err(Failure::new(400, message));
    }
    // The signed text joins its parts with colons, so one in the user's name would let it be cut in another place.
    if url.username.contains(':') {
        return Err(Failure::new(400, "a username cannot hold a colon"));
    }
    Ok(Some(url))
}

/// Takes Hotbed's credentials and routing out of a request to a guest. `pass` is set for envd only, so the query of a
/// request to a user's port stays as it is.
pub(crate) fn strip(request: &mut RequestHeader, pass: Option<&Pass>) -> pingora_core::Result<()> {
    let is_ours = |name: &&HeaderName| HOTBEDS_HEADERS.contains(&name.as_str());
    while let Some(name) = request.headers.keys().find(is_ours).cloned() {
        request.remove_header(&name);
    }
    let query = match (pass, request.uri.query()) {
        (None, _) | (_, None) => return Ok(()),
        (Some(Pass::Whole | Pass::Health), Some(query)) => {
            let is_secret = |pair: &&str| {
                form_urlencoded::parse(pair.as_bytes()).any(|(name, _)| name == SIGNATURE || name == EXPIRATION)
            };
            query.split('&').filter(|pair| !is_secret(pair)).collect::<Vec<_>>().join("&")
        }
        // envd gets exactly what was verified, so it cannot read a repeated parameter differently.
        (Some(Pass::Signed(url)), Some(_)) => {
            request.remove_header(&AUTHORIZATION);
            let pairs = [("path", &url.path), ("username", &url.username)];
            let given = pairs.into_iter().filter(|(_, value)| !value.is_empty());
            form_urlencoded::Serializer::new(String::new()).extend_pairs(given).finish()
        }
    };
    if Some(query.as_str()) == request.uri.query() {
        return Ok(());
    }
    request.set_raw_path(format!("{}?{query}", request.uri.path()).as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Signs reading `/home/user/a.txt` with the token `tok`.
    const READ: &str = "path=/home/user/a.txt&signature=v1_Zkbb3914oLJLvMBzCAHQhm2ydBLxbSx2eQUR%2FkLdvIY";
    /// Signs writing it as `user` until 1800000000.
    const WRITE: &str = "path=/home/user/a.txt&username=user&signature_expiration=1800000000\
                         &signature=v1_RILJP%2Bu%2BV2TrzSN%2F%2FUNA35RHYTKFfaMR23Fb5%2Bdr6JA";

    /// What envd would be asked, or the status of the refusal.
    fn forwarded(method: &str, uri: &str, token: Option<&str>, now: i64) -> Result<String, u16> {
        let (sandbox, runner) = ("a".parse().unwrap(), "127.0.0.1:1".parse().unwrap());
        let route = Route {
            sandbox,
            epoch: 1,
            runner,
            envd_token: Some("tok".to_owned().into()),
            auto_resume: false,
            paused: false,
            moving: false,
            is_node_silent: false,
            ingress: Default::default(),
        };
        let mut request = RequestHeader::build(method, uri.as_bytes(), None).unwrap();
        if let Some(token) = token {
            request.insert_header("X-Access-Token", token).unwrap();
        }
        let pass = admit(&request, &route, Timestamp::from_second(now).unwrap()).map_err(|failure| failure.status)?;
        strip(&mut request, Some(&pass)).unwrap();
        assert!(request.headers.is_empty());
        Ok(request.uri.to_string())
    }

    #[test]
    fn only_the_health_check_needs_no_token() {
        assert!(forwarded("GET", "/health", None, 0).is_ok());
        for (method, uri) in
            [("POST", "/health"), ("GET", "/health/../envs"), ("GET", "/files?path=a"), ("GET", "/envs")]
        {
            assert_eq!(forwarded(method, uri, None, 0), Err(401), "{method} {uri}");
            assert_eq!(forwarded(method, uri, Some("wrong"), 0), Err(401));
            assert_eq!(forwarded(method, uri, Some("tok"), 0).as_deref(), Ok(uri));
        }
    }

    #[test]
    fn a_signature_is_good_for_its_own_path_user_and_direction_only() {
        let signed = Ok("/files?path=%2Fhome%2Fuser%2Fa.txt".to_owned());
        assert_eq!(forwarded("GET", &format!("/files?{READ}"), None, 0), signed);
        assert_eq!(forwarded("GET", &format!("/files?{READ}&path=/etc/shadow"), None, 0), signed);
        for (method, uri) in [
            ("GET", format!("/files?path=/etc/shadow&{READ}")),
            ("GET", format!("/files?{READ}&username=root")),
            ("POST", format!("/files?{READ}")),
            ("POST", format!("/files/compose?{WRITE}")),
        ] {
            assert_eq!(forwarded(method, &uri, None, 0), Err(401), "{method} {uri}");
        }
    }

    #[test]
    fn a_signature_expires_after_its_last_second() {
        assert!(forwarded("POST", &format!("/files?{WRITE}"), None, 1_800_000_000).is_ok());
        assert_eq!(forwarded("POST", &format!("/files?{WRITE}"), None, 1_800_000_001), Err(401));
    }

    #[test]
    fn a_token_overrules_a_signature_and_neither_reaches_the_guest() {
        let uri = format!("/files?{WRITE}");
        assert_eq!(forwarded("POST", &uri, Some("wrong"), 0), Err(401));
        assert_eq!(forwarded("POST", &uri, Some("tok"), 0).unwrap(), "/files?path=/home/user/a.txt&username=user");
    }
}
