//! Firecracker's REST API, on one kept connection.

use std::{io, path::Path, time::Duration};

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

pub(super) struct Api(SendRequest<Full<Bytes>>);

impl Api {
    /// Waits for the socket `dir/name` for as long as the caller does.
    pub(super) async fn connect(dir: &Path, name: &str) -> Result<Self, Error> {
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
        Ok(Self(sender))
    }

    pub(super) async fn call(&mut self, method: Method, path: &str, body: &Value) -> Result<(), Error> {
        self.exchange(method, path, body.to_string()).await.map(drop)
    }

    pub(super) async fn get(&mut self, path: &str) -> Result<Value, Error> {
        self.exchange(Method::GET, path, String::new()).await
    }

    async fn exchange(&mut self, method: Method, path: &str, body: String) -> Result<Value, Error> {
        let exchange = async {
            let request = Request::builder().method(&method).uri(path).header(CONTENT_TYPE, "application/json");
            self.0.ready().await?;
            let (head, body) = self.0.send_request(request.body(Full::from(body))?).await?.into_parts();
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
