//! Calls into one sandbox, and its files.

use bytes::Bytes;
use hotbed_protocol::{
    SandboxId,
    api::Sandbox,
    envd::{
        Code,
        filesystem::{Entry, EntryResponse, PathRequest, WrittenFile},
    },
    guest::ENVD_PORT,
};
use reqwest::{
    Body, Method, RequestBuilder, Response,
    header::{CONTENT_TYPE, HeaderValue},
};
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    Error,
    http::{CALL_TIMEOUT, Server, json, secret_header, send},
};

/// One sandbox's envd, as one of the guest's users. A path is absolute, or relative to that user's home.
#[derive(Debug, Clone)]
pub struct Envd {
    server: Server,
    sandbox: SandboxId,
    token: Option<HeaderValue>,
    user: Option<String>,
}

/// The content of a file, as it arrives.
#[derive(Debug)]
pub struct Download(Response);

impl Download {
    /// The next bytes, or `None` after the last. A transfer that was cut short ends in an error.
    pub async fn next(&mut self) -> Result<Option<Bytes>, Error> {
        Ok(self.0.chunk().await?)
    }
}

impl Envd {
    pub(crate) fn new(server: Server, sandbox: &Sandbox) -> Result<Self, Error> {
        let token =
            sandbox.envd_access_token.as_ref().map(|token| secret_header("the sandbox's token", token.expose()));
        Ok(Self { server, sandbox: sandbox.sandbox_id.clone(), token: token.transpose()?, user: None })
    }

    /// The same sandbox as another user. `None` is the template's default user.
    pub fn with_user(&self, user: Option<&str>) -> Self {
        Self { user: user.map(str::to_owned), ..self.clone() }
    }

    fn request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        let request = self.server.request(method, path);
        let request = request.header("e2b-sandbox-id", self.sandbox.as_str()).header("e2b-sandbox-port", ENVD_PORT);
        self.token.iter().fold(request, |request, token| request.header("x-access-token", token))
    }

    pub(crate) fn rpc(&self, service: &str, method: &str) -> RequestBuilder {
        let request = self.request(Method::POST, &[service, method]).header("connect-protocol-version", 1);
        self.user.iter().fold(request, |request, user| request.basic_auth(user, Some("")))
    }

    pub(crate) async fn unary<T: DeserializeOwned>(
        &self,
        service: &str,
        method: &str,
        message: &impl Serialize,
    ) -> Result<T, Error> {
        json(send(self.rpc(service, method).json(message).timeout(CALL_TIMEOUT)).await?).await
    }

    fn file(&self, method: Method, path: &str) -> RequestBuilder {
        self.request(method, &["files"]).query(&[("path", Some(path)), ("username", self.user.as_deref())])
    }

    async fn entry(&self, method: &str, path: &str) -> Result<Entry, Error> {
        let request = PathRequest { path: path.to_owned() };
        self.unary("filesystem.Filesystem", method, &request).await.map(|reply: EntryResponse| reply.entry)
    }

    /// Succeeds if envd answers.
    pub async fn health(&self) -> Result<(), Error> {
        send(self.request(Method::GET, &["health"]).timeout(CALL_TIMEOUT)).await.map(drop)
    }

    /// Describes a path.
    pub async fn stat(&self, path: &str) -> Result<Entry, Error> {
        self.entry("Stat", path).await
    }

    /// Makes a folder and its parents, unless it exists.
    pub async fn make_dir(&self, path: &str) -> Result<Entry, Error> {
        match self.entry("MakeDir", path).await {
            Err(error) if error.code() == Some(Code::AlreadyExists) => self.stat(path).await,
            made => made,
        }
    }

    /// Writes a file, and makes its parents.
    pub async fn upload(&self, path: &str, content: Body) -> Result<WrittenFile, Error> {
        let request = self.file(Method::POST, path).header(CONTENT_TYPE, "application/octet-stream").body(content);
        json(send(request).await?).await.map(|[file]: [WrittenFile; 1]| file)
    }

    /// Starts to read a file.
    pub async fn download(&self, path: &str) -> Result<Download, Error> {
        send(self.file(Method::GET, path)).await.map(Download)
    }
}
