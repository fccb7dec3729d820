//! Plays the host and the runtime, over loopback.

use std::net::SocketAddr;

use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;

#[derive(Clone, Copy)]
struct Rig {
    host: SocketAddr,
    runtime: SocketAddr,
}

async fn rig() -> Rig {
    let lambda = Arc::new(Lambda::new(HeaderValue::from_static("arn")));
    let (host, runtime) =
        (TcpListener::bind("127.0.0.1:0").await.unwrap(), TcpListener::bind("127.0.0.1:0").await.unwrap());
    let rig = Rig { host: host.local_addr().unwrap(), runtime: runtime.local_addr().unwrap() };
    tokio::spawn(lambda.clone().serve_runtime(runtime));
    tokio::spawn(async move {
        loop {
            lambda.serve(host.accept().await.unwrap().0, Lambda::invoke);
        }
    });
    rig
}

/// The head and the body of the reply, as they were sent.
async fn send(to: SocketAddr, line: &str, headers: &str, body: &[u8]) -> (String, String) {
    let (mut stream, mut reply) = (TcpStream::connect(to).await.unwrap(), Vec::new());
    let length =
        if headers.contains("chunked") { String::new() } else { format!("content-length: {}\r\n", body.len()) };
    let head = format!("{line} HTTP/1.1\r\nhost: f.test\r\nconnection: close\r\n{length}{headers}\r\n");
    stream.write_all(&[head.as_bytes(), body].concat()).await.unwrap();
    stream.read_to_end(&mut reply).await.unwrap();
    let reply = String::from_utf8_lossy(&reply);
    let (head, body) = reply.split_once("\r\n\r\n").unwrap_or_default();
    (head.into(), body.into())
}

impl Rig {
    async fn ask(self, method: &str, route: &str, headers: &str, body: &[u8]) -> (String, String) {
        send(self.runtime, &format!("{method} /2018-06-01/runtime/{route}"), headers, body).await
    }

    /// The event that a request becomes, and the reply that `result` becomes.
    async fn round(self, request: (&str, &str, &[u8]), result: (&str, &str, &[u8])) -> (String, (String, String)) {
        let runtime = async {
            let (head, event) = self.ask("GET", "invocation/next", "", b"").await;
            assert!(head.contains("Lambda-Runtime-Aws-Request-Id: r1"), "{head}");
            let (head, _) = self.ask("POST", &format!("invocation/r1/{}", result.0), result.1, result.2).await;
            assert!(head.contains(" 202 "), "{head}");
            event
        };
        let headers = format!("hotbed-request-id: r1\r\n{}", request.1);
        tokio::join!(runtime, send(self.host, request.0, &headers, request.2))
    }

    async fn hook(self, name: &str) -> (String, String) {
        send(self.host, "POST /", &format!("hotbed-hook: {name}\r\nhotbed-event: 1\r\n"), b"").await
    }
}

#[tokio::test]
async fn a_request_becomes_a_function_urls_event_and_a_described_result_its_reply() {
    let request =
        ("PUT /a%20b?x=1&x=2&y=%C3%A9", "cookie: a=1; b=2\r\nx-forwarded-for: lie, 192.0.2.1\r\n", &b"\xff"[..]);
    let result = br#"{"statusCode": 201, "headers": {"X-N": 5, "Content-Length": "99"}, "cookies": ["c=3"],
                     "body": "aGk=", "isBase64Encoded": true}"#;
    let (event, (head, body)) = rig().await.round(request, ("response", "", result)).await;
    let event: Value = serde_json::from_str(&event).unwrap();
    assert_eq!(event["queryStringParameters"], json!({"x": "1,2", "y": "é"}));
    assert_eq!(
        [&event["rawPath"], &event["body"], &event["requestContext"]["http"]["path"]],
        ["/a%20b", "/w==", "/a b"]
    );
    assert_eq!(
        (&event["cookies"], &event["requestContext"]["http"]["sourceIp"]),
        (&json!(["a=1", "b=2"]), &json!("192.0.2.1"))
    );
    assert!(
        [" 201 ", "X-N: 5", "Set-Cookie: c=3", "Content-Length: 2"].iter().all(|part| head.contains(part)),
        "{head}"
    );
    assert_eq!(body, "hi");
}

#[tokio::test]
async fn only_the_caller_of_an_event_sees_the_error_and_a_bad_result_is_named() {
    let (rig, error) = (rig().await, ("error", "", &br#"{"errorMessage": "private"}"#[..]));
    let (event, (head, body)) = rig.round(("POST /", "hotbed-event: 1\r\n", b"[1]"), error).await;
    assert!(event == "[1]" && head.contains(" 500 ") && body.contains("private"), "{head} {body}");
    let (_, (head, body)) = rig.round(("GET /", "", b""), error).await;
    assert!(head.contains(" 502 ") && !body.contains("private"), "{head} {body}");
    for (result, words) in [
        (r#"{"statusCode": 101}"#, "statusCode"),
        (r#"{"statusCode": 200, "headers": {"a": "1\r\nb: 2"}}"#, "is not valid"),
    ] {
        let (_, (head, body)) = rig.round(("GET /", "", b""), ("response", "", result.as_bytes())).await;
        assert!(head.contains(" 502 ") && body.contains(words), "{head} {body}");
    }
}

#[tokio::test]
async fn a_stream_has_its_prelude_and_one_that_fails_does_not_pass_for_whole() {
    let headers = "lambda-runtime-function-response-mode: streaming\r\ntransfer-encoding: chunked\r\n\
                   content-type: application/vnd.awslambda.http-integration-response\r\n";
    let (rig, start) = (rig().await, "12\r\n{\"statusCode\":202}\r\nA\r\n\0\0\0\0\0\0\0\0hi\r\n0\r\n");
    let whole = format!("{start}\r\n");
    let (_, (head, body)) = rig.round(("GET /", "", b""), ("response", headers, whole.as_bytes())).await;
    assert!(head.contains(" 202 ") && body == "2\r\nhi\r\n0\r\n\r\n", "{head} {body}");
    let failed = format!("{start}lambda-runtime-function-error-type: Boom\r\n\r\n");
    let (_, (_, body)) = rig.round(("GET /", "", b""), ("response", headers, failed.as_bytes())).await;
    assert!(!body.ends_with("0\r\n\r\n"), "{body}");
}

#[tokio::test]
async fn a_runtime_that_awaits_its_restore_is_ready_gets_no_warm_up_and_reports_a_failed_hook() {
    let rig = rig().await;
    let runtime = tokio::spawn(async move {
        rig.ask("GET", "restore/next", "", b"").await;
        rig.ask("POST", "restore/error", "", b"no database").await;
    });
    for hook in [READY_HOOK, WARM_UP_HOOK, SNAPSHOT_HOOK] {
        assert!(rig.hook(hook).await.0.contains(" 200 ") && !runtime.is_finished());
    }
    let (head, body) = rig.hook(RESTORE_HOOK).await;
    assert!(head.contains(" 500 ") && body == "no database", "{head} {body}");
}
