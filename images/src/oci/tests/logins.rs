//! Challenges, tokens, and who gets to see them.

use std::sync::Arc;

use base64::{Engine, prelude::BASE64_STANDARD};
use hotbed_protocol::image::Credentials;
use parking_lot::Mutex;
use serde_json::{from_value, json};

use super::*;

fn basic(login: &str) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(login))
}

fn password(password: &str) -> Credentials {
    from_value(json!({ "type": "registry", "username": "me", "password": password })).unwrap()
}

/// A registry that takes whichever header `wanted` holds, and challenges only those who show none, as Amazon's does.
fn guarded(wanted: Arc<Mutex<String>>) -> Server {
    let content = one_layer(b"layer");
    Server::new(move |request| match request.header("authorization") {
        Some(shown) if shown == *wanted.lock() => content.answer(request),
        Some(_) => Reply::new(403, ""),
        None => Reply::new(401, "").with("WWW-Authenticate", r#"Basic realm="test""#),
    })
}

#[tokio::test]
async fn the_clients_credentials_come_before_the_nodes() {
    let wanted = Arc::new(Mutex::new(basic("me:right")));
    let server = guarded(wanted.clone());
    let reference = server.reference();
    assert_says(open(&server).await, "unauthorised: the image needs credentials");
    let node = |registry: &str| registries(|it| it.logins = [(registry.into(), "me:right".to_owned().into())].into());
    assert_says(node("other.test").open(&reference, None, true).await, "the image needs credentials");
    let node = node(&server.host);
    node.open(&reference, None, true).await.unwrap();
    assert_says(node.open(&reference, Some(&password("wrong")), true).await, "the credentials are wrong");

    *wanted.lock() = basic(r#"_json_key:{"a":1}"#);
    let key = from_value(json!({ "type": "gcp", "serviceAccountJson": r#"{"a":1}"# })).unwrap();
    node.open(&reference, Some(&key), true).await.unwrap();
}

#[tokio::test]
async fn a_token_is_renewed_when_it_expires_and_never_follows_a_redirect() {
    let valid = Arc::new(AtomicU64::new(1));
    let (content, current) = (one_layer(b"layer"), valid.clone());
    let tokens = Server::new(move |request| match request.header("authorization") {
        Some(shown) if shown == basic("me:right") => {
            Reply::new(200, json!({ "access_token": format!("t{}", current.load(Ordering::Relaxed)) }).to_string())
        }
        _ => Reply::new(401, ""),
    });
    let storage = Server::of(content.clone());
    let challenge = format!(r#"Basic realm="x", bearer realm="http://{}/token?a=b",service="the hub""#, tokens.host);
    let (current, storage_host) = (valid.clone(), storage.host.clone());
    let server = Server::new(move |request| {
        if request.header("authorization") != Some(&format!("Bearer t{}", current.load(Ordering::Relaxed))) {
            Reply::new(401, "").with("WWW-Authenticate", &challenge)
        } else if request.path.contains("/blobs/") {
            Reply::new(307, "").with("Location", format!("http://{storage_host}{}", request.path))
        } else {
            content.answer(request)
        }
    });

    let (node, reference) = (registries(|_| ()), server.reference());
    let image = node.open(&reference, Some(&password("right")), true).await.unwrap();
    valid.store(2, Ordering::Relaxed);
    assert_eq!(unpacked(&image, 0).await.unwrap(), b"layer");
    let asked: Vec<_> = tokens.take_requests().into_iter().map(|request| request.path).collect();
    assert_eq!(asked, ["/token?a=b&service=the+hub&scope=repository%3Ateam%2Fapp%3Apull"; 2]);
    let stored: Vec<_> = storage.take_requests().iter().map(|it| it.header("authorization").is_some()).collect();
    assert_eq!(stored, [false, false]);
    assert_says(node.open(&reference, Some(&password("wrong")), true).await, "the credentials are wrong");
}

#[tokio::test]
async fn a_challenge_from_behind_a_redirect_gets_no_credentials() {
    let stranger = Server::new(|request| {
        let realm = format!(r#"Bearer realm="http://{}/token""#, request.header("host").unwrap());
        Reply::new(401, "").with("WWW-Authenticate", realm)
    });
    let place = format!("http://{}/", stranger.host);
    let server = Server::new(move |_| Reply::new(302, "").with("Location", &place));
    assert_says(registries(|_| ()).open(&server.reference(), Some(&password("right")), true).await, "unauthorised");
    assert_eq!(stranger.take_requests().iter().map(|it| it.header("authorization")).collect::<Vec<_>>(), [None]);
}

#[tokio::test]
async fn an_aws_key_is_traded_for_a_login_and_again_when_that_expires() {
    let wanted = Arc::new(Mutex::new(basic("AWS:first")));
    let (server, current) = (guarded(wanted.clone()), wanted.clone());
    let amazon = Server::new(move |request| {
        if request.header("authorization").unwrap().starts_with("AWS4-HMAC-SHA256 Credential=KNOWN/") {
            let token = current.lock().replace("Basic ", "");
            Reply::new(200, json!({ "authorizationData": [{ "authorizationToken": token }] }).to_string())
        } else {
            Reply::new(400, r#"{"__type":"UnrecognizedClientException","message":"no such key"}"#)
        }
    });
    let mut node = registries(|_| ());
    node.ecr_endpoint = Some(format!("http://{}/", amazon.host).parse().unwrap());
    let pull = async |id: &str| {
        let key = json!({ "type": "aws", "awsAccessKeyId": id, "awsSecretAccessKey": "s", "awsRegion": "eu-west-1" });
        node.open(&server.reference(), Some(&from_value(key).unwrap()), true).await
    };

    let image = pull("KNOWN").await.unwrap();
    *wanted.lock() = basic("AWS:second");
    assert_eq!(unpacked(&image, 0).await.unwrap(), b"layer");
    let [request, _] = &amazon.take_requests()[..] else { panic!("not two logins") };
    assert_eq!(request.header("x-amz-target"), Some("AmazonEC2ContainerRegistry_V20150921.GetAuthorizationToken"));
    let scope = "/eu-west-1/ecr/aws4_request, SignedHeaders=content-type;host;x-amz-date;x-amz-target, Signature=";
    assert!(request.header("authorization").unwrap().contains(scope), "{request:?}");
    assert_says(pull("OTHER").await, "AWS refused the key (UnrecognizedClientException: no such key)");
    assert_says(pull("A\nB").await, "odd characters");
}
