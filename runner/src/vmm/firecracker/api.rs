//! Firecracker's REST API, on one kept connection.

use std::{
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use bytes::Bytes;
use hotbed_images::{Context, files};
use http::{Method, Request, header::CONTENT_TYPE};
use http_body_util::{BodyExt, Full, Limited};
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::net::UnixStream;

use crate::error::{Doing, Error, MAX_REASON, printable};

const MAX_REPLY: usize = 64 << 10;

pub(super) struct Api {
    sender: SendRequest<Full<Bytes>>,
    dir: PathBuf,
    name: &'static str,
}

impl Api {
    /// Waits for the socket `dir/name` for as long as the caller does.
    pub(super) async fn connect(dir: &Path, name: &'static str) -> Result<Self, Error> {
        let stream = loop {
            match files::connect(dir, name) {
                Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused) => {
                    tokio::time::sleep(Duration::from_micros(500)).await;
                }
                stream => break stream.context("reach Firecracker in", dir)?,
            }
        };
        let stream =
            stream.set_nonblocking(true).and_then(|()| UnixStream::from_std(stream)).doing("reach Firecracker")?;
        let (sender, connection) =
            handshake(TokioIo::new(stream)).await.map_err(io::Error::other).doing("reach Firecracker")?;
        tokio::spawn(connection);
        Ok(Self { sender, dir: dir.to_owned(), name })
    }

    pub(super) async fn call(&mut self, method: Method, path: &str, body: &Value) -> Result<(), Error> {
        self.exchange(method, path, body.to_string()).await.map(drop)
    }

    pub(super) async fn get(&mut self, path: &str) -> Result<Value, Error> {
        self.exchange(Method::GET, path, String::new()).await
    }

    async fn exchange(&mut self, method: Method, path: &str, body: String) -> Result<Value, Error> {
        // A call that was given up on has taken the connection with it.
        if self.sender.ready().await.is_err() {
            *self = Self::connect(&self.dir, self.name).await?;
        }
        let exchange = async {
            let request = Request::builder().method(&method).uri(path).header(CONTENT_TYPE, "application/json");
            self.sender.ready().await?;
            let (head, body) = self.sender.send_request(request.body(Full::from(body))?).await?.into_parts();
            Ok((head.status, Limited::new(body, MAX_REPLY).collect().await?.to_bytes()))
        };
        let outcome: Result<_, Box<dyn std::error::Error + Send + Sync>> = exchange.await;
        let (status, body) = outcome.map_err(io::Error::other).doing("call Firecracker")?;
        let reply: Value = serde_json::from_slice(&body).unwrap_or_default();
        if status.is_success() {
            return Ok(reply);
        }
        let reason = printable(reply["fault_message"].as_str().unwrap_or(status.as_str()), MAX_REASON);
        Err(Error::Vmm { request: format!("{method} {path}"), reason })
    }
}

#[cfg(test)]
mod tests {
    use axum::{Router, routing::get};
    use tokio::net::UnixListener;

    use super::*;

    #[tokio::test]
    async fn a_call_works_after_one_that_was_given_up_on_and_an_answer_is_bounded() {
        let dir = tempfile::tempdir().unwrap();
        let refusal = serde_json::json!({"fault_message": "\nERROR forged".repeat(1000)});
        let app = Router::new()
            .route("/never", get(std::future::pending::<()>))
            .route("/seven", get("7"))
            .route("/long", get("7".repeat(MAX_REPLY + 1)))
            .route("/refused", get((http::StatusCode::BAD_REQUEST, refusal.to_string())));
        let listener = UnixListener::bind(dir.path().join("socket")).unwrap();
        tokio::spawn(async { axum::serve(listener, app).await });

        let mut api = Api::connect(dir.path(), "socket").await.unwrap();
        assert!(tokio::time::timeout(Duration::from_millis(20), api.get("/never")).await.is_err());
        assert_eq!(api.get("/seven").await.unwrap(), 7);
        let message = api.get("/refused").await.unwrap_err().to_string();
        assert!(message.len() < 600 && message.contains(r"\nERROR forged") && !message.contains('\n'), "{message}");
        assert!(api.get("/long").await.is_err());
    }
}
