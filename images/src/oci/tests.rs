//! Pulls from a registry that misbehaves on purpose.

mod archives;
mod logins;

use std::sync::atomic::{AtomicU64, Ordering};

use serde_json::{Value, json};

use super::{
    Error, Image,
    mock::{Content, Reply, Server, assert_says, registries},
};

fn one_layer(bytes: &[u8]) -> Content {
    let mut content = Content::default();
    let layer = content.layer(bytes);
    content.image("only", "amd64", &[layer]);
    content
}

async fn open(server: &Server) -> Result<Image, Error> {
    registries(|_| ()).open(&server.reference(), None, true).await
}

async fn unpacked(image: &Image, layer: usize) -> Result<Vec<u8>, Error> {
    let (told, mut out) = (AtomicU64::new(0), Vec::new());
    let on_bytes = |bytes| _ = told.fetch_add(bytes, Ordering::Relaxed);
    image.fetch(layer, &std::env::temp_dir(), &on_bytes).await?.unpack(&mut out)?;
    assert_eq!(told.into_inner(), image.layers[layer].size);
    Ok(out)
}

fn on(mut entry: Value, architecture: &str, variant: Option<&str>) -> Value {
    entry["platform"] = json!({ "os": "linux", "architecture": architecture, "variant": variant });
    entry
}

#[tokio::test]
async fn nested_indexes_lead_to_the_plain_variant_of_amd64() {
    let mut content = Content::default();
    let mut attestation = content.image("attestation", "amd64", &[]);
    attestation["annotations"] = json!({ "vnd.docker.reference.type": "attestation-manifest" });
    let inner = [
        on(content.image("arm", "arm64", &[]), "arm64", Some("v8")),
        on(content.image("v3", "amd64", &[]), "amd64", Some("v3")),
        on(content.image("plain", "amd64", &[]), "amd64", None),
    ];
    let outer =
        [attestation, content.image("unstated", "riscv64", &[]), content.document(json!({ "manifests": inner }))];
    content.document(json!({ "manifests": outer }));
    let image = open(&Server::of(content)).await.unwrap();
    assert_eq!(image.digest, inner[2]["digest"]);
    assert_eq!(image.config.env, [("NAME".into(), "plain".into())]);
    assert_eq!((image.config.user, image.config.workdir), (None, Some("/w".into())));
}

#[tokio::test]
async fn what_is_no_usable_image_is_refused_with_the_reason() {
    type Make = fn(&mut Content) -> Value;
    let cases: [(&str, Make); 8] = [
        ("only for linux/arm/v7, linux/arm64", |content| {
            let image = content.image("", "arm64", &[]);
            content.document(json!({ "manifests": [on(image.clone(), "arm64", None), on(image, "arm", Some("v7"))] }))
        }),
        ("only for linux/s390x", |content| content.image("", "s390x", &[])),
        ("not an image but a application/x-chart", |content| {
            let config = content.add("application/x-chart", "{}");
            content.document(json!({ "config": config }))
        }),
        ("257 layers", |content| {
            let layer = content.layer("x");
            content.image("", "amd64", &vec![layer; 257])
        }),
        ("lead to no image", |content| {
            let image = content.image("", "amd64", &[]);
            (0..20).fold(image, |inner, _| content.document(json!({ "manifests": [inner] })))
        }),
        ("more than 4194304 bytes", |content| content.document(json!({ "padding": " ".repeat(4 << 20) }))),
        ("neither an image's nor an index", |content| content.document(json!({}))),
        ("answered 404 Not Found: manifest unknown", |_| Value::Null),
    ];
    for (words, fill) in cases {
        let mut content = Content::default();
        fill(&mut content);
        let server = Server::of(content);
        let outcome = open(&server).await;
        let name = format!("cannot pull {}: ", server.reference());
        assert!(matches!(&outcome, Err(Error::Refused(text)) if text.starts_with(&name)), "{outcome:?}");
        assert_says(outcome, words);
    }
}

#[tokio::test]
async fn a_download_that_is_cut_goes_on_where_it_stopped_for_as_long_as_it_makes_headway() {
    let bytes: Vec<u8> = (0..=250).collect::<Vec<_>>().repeat(20_000);
    let content = one_layer(&bytes);
    let server = Server::new(move |request| Reply { cut: 1_500_000, ..content.answer(request) });
    let image = open(&server).await.unwrap();
    server.take_requests();
    assert!(unpacked(&image, 0).await.unwrap() == bytes);
    let requests = server.take_requests();
    let ranges: Vec<_> = requests.iter().filter_map(|request| request.header("range")).collect();
    assert_eq!(ranges, ["bytes=1500000-5019999", "bytes=3000000-5019999", "bytes=4500000-5019999"]);
}

#[tokio::test]
async fn a_registry_that_ignores_ranges_sends_the_layer_again() {
    let (content, mut cut) = (one_layer(&[7; 9000]), Some(5000));
    let server = Server::new(move |request| match content.answer(request) {
        reply if reply.status == 206 => Reply::new(200, [7; 9000]),
        reply if reply.body.len() == 9000 => Reply { cut: cut.take().unwrap(), ..reply },
        reply => reply,
    });
    assert_eq!(unpacked(&open(&server).await.unwrap(), 0).await.unwrap(), [7; 9000]);
}

#[tokio::test]
async fn damaged_bytes_are_fetched_again_and_in_the_end_named() {
    // The first request is for the manifest, the second for the configuration and the third for the layer.
    for first in 0..3 {
        for times in [1, 2] {
            let (content, mut requests) = (one_layer(b"layer"), 0..);
            let server = Server::new(move |request| {
                let mut reply = content.answer(request);
                reply.body[3] ^= u8::from((first..first + times).contains(&requests.next().unwrap()));
                reply
            });
            let outcome = async { unpacked(&open(&server).await?, 0).await }.await;
            match times {
                1 => assert_eq!(outcome.unwrap(), b"layer"),
                _ => assert_says(outcome, "the registry sent damaged bytes"),
            }
        }
    }
}

#[tokio::test]
async fn a_busy_registry_is_tried_again_and_one_that_refuses_is_not() {
    for (status, requests) in [(503, 2), (429, 2), (404, 1), (400, 1)] {
        let server = Server::new(move |_| Reply::new(status, ""));
        let outcome = open(&server).await;
        assert_eq!(matches!(outcome, Err(Error::Unavailable(_))), requests > 1, "{status}");
        assert_eq!(server.take_requests().len(), requests, "{status}");
    }
    let server = Server::new(|_| Reply::new(429, "").with("Retry-After", 900));
    assert_says(open(&server).await, "asks to wait for 900 s");
    let server = Server::new(|request| Reply::new(307, "").with("Location", &request.path));
    assert_says(open(&server).await, "redirects more than 10 times");
}

#[tokio::test]
async fn a_tenant_reaches_a_private_registry_only_if_it_is_listed() {
    let server = Server::of(one_layer(b"layer"));
    let port = server.host.split_once(':').unwrap().1;
    for host in ["127.0.0.1", "localhost", "0x7f.1"] {
        let (registry, other) = (format!("{host}:{port}"), format!("{host}:1"));
        let reference = format!("{registry}/team/app").parse().unwrap();
        let closed = registries(|settings| settings.private = vec![other]);
        // The operator's connection is not there for the taking.
        closed.open(&reference, None, true).await.unwrap();
        server.take_requests();
        assert_says(closed.open(&reference, None, false).await, "is on a private address");
        assert_eq!(server.take_requests().len(), 0);
        registries(|settings| settings.private = vec![registry]).open(&reference, None, false).await.unwrap();
    }
}

#[test]
fn no_redirect_or_token_service_leaves_tls() {
    let from = "https://registry.test/v2/".parse().unwrap();
    assert!(super::client::onward(&from, "https://storage.test/a").is_ok());
    for location in ["http://storage.test/a", "file:///etc/passwd", "https://["] {
        assert!(super::client::onward(&from, location).is_err(), "{location}");
    }
}
