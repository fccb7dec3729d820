//! Functions: deploying, managing and invoking them.

use std::time::Duration;

use bytes::Bytes;
use hotbed_protocol::{
    api::{
        AccessKey, BuildInfo, ChangeFunction, Deploy, Function, FunctionLogs, FunctionMetrics, Invocation,
        InvocationStatus, NewAccessKey, Pool, Reserve, RollBackFunction, Traffic, UploadLink, Version,
    },
    function::{ERROR_HEADER, INSTANCE_HEADER, VERSION_HEADER},
};
use reqwest::{Method, RequestBuilder, Response, header::HeaderMap};
use serde::de::DeserializeOwned;

use crate::{
    Client, Error,
    http::{json, refusal, send},
};

/// The node ends a request before this: after its longest wait for an instance, and its longest timeout.
const INVOKE_TIMEOUT: Duration = Duration::from_secs(2 * 3600 + 60);
const NO_QUERY: [(&str, &str); 0] = [];

/// A request to a function.
#[derive(Debug, Clone, Default)]
pub struct Invoke {
    /// The method, and the path with its query. Unset, the body is an event.
    pub http: Option<(Method, String)>,
    /// More headers. An event has none, and an asynchronous request only its type.
    pub headers: HeaderMap,
    /// What to send.
    pub body: Bytes,
    /// Unset, it follows the traffic.
    pub version: Option<u32>,
}

async fn read<T: DeserializeOwned>(request: RequestBuilder) -> Result<T, Error> {
    json(send(request).await?).await
}

impl Client {
    /// The tenant's functions, newest first.
    pub async fn functions(&self) -> Result<Vec<Function>, Error> {
        self.pages(&["functions"], &NO_QUERY).await
    }

    /// One function.
    pub async fn function(&self, name: &str) -> Result<Function, Error> {
        read(self.about(Method::GET, name, &[])).await
    }

    /// Changes what holds for all of a function's versions.
    pub async fn change_function(&self, name: &str, change: &ChangeFunction) -> Result<Function, Error> {
        read(self.about(Method::PATCH, name, &[]).json(change)).await
    }

    /// Deletes a function with all that it has.
    pub async fn delete_function(&self, name: &str) -> Result<(), Error> {
        send(self.about(Method::DELETE, name, &[])).await.map(drop)
    }

    /// Whether the node has the files with this hash for a deploy, and where to send them.
    pub async fn function_upload_link(&self, name: &str, hash: &str) -> Result<UploadLink, Error> {
        read(self.about(Method::GET, name, &["files", hash])).await
    }

    /// Queues the build of a new version, and makes the function if it is new.
    pub async fn deploy(&self, name: &str, deploy: &Deploy) -> Result<Version, Error> {
        read(self.about(Method::POST, name, &["versions"]).json(deploy)).await
    }

    /// How far a deploy is, with a page of its log that follows the first `seen` entries.
    pub async fn deploy_status(&self, name: &str, version: u32, seen: usize) -> Result<BuildInfo, Error> {
        read(
            self.about(Method::GET, name, &["versions", &version.to_string(), "status"]).query(&[("logsOffset", seen)]),
        )
        .await
    }

    /// A function's versions, newest first.
    pub async fn versions(&self, name: &str) -> Result<Vec<Version>, Error> {
        read(self.about(Method::GET, name, &["versions"])).await
    }

    /// Cancels a deploy, or deletes a version that has no traffic.
    pub async fn delete_version(&self, name: &str, version: u32) -> Result<(), Error> {
        send(self.about(Method::DELETE, name, &["versions", &version.to_string()])).await.map(drop)
    }

    /// Shares out a function's requests anew.
    pub async fn set_traffic(&self, name: &str, traffic: &Traffic) -> Result<Function, Error> {
        read(self.about(Method::PUT, name, &["traffic"]).json(traffic)).await
    }

    /// Gives all requests to a version, or else to the one that served before.
    pub async fn roll_back_function(&self, name: &str, version: Option<u32>) -> Result<Function, Error> {
        read(self.about(Method::POST, name, &["rollback"]).json(&RollBackFunction { version })).await
    }

    /// Up to `limit` lines of a function's log: those from `after` on, or else the last.
    pub async fn function_logs(&self, name: &str, after: Option<u64>, limit: u16) -> Result<FunctionLogs, Error> {
        read(self.about(Method::GET, name, &["logs"]).query(&[("after", after), ("limit", Some(limit.into()))])).await
    }

    /// A function's figures over its last minutes.
    pub async fn function_metrics(
        &self,
        name: &str,
        version: Option<u32>,
        minutes: u32,
    ) -> Result<FunctionMetrics, Error> {
        read(self.about(Method::GET, name, &["metrics"]).query(&[("version", version), ("minutes", Some(minutes))]))
            .await
    }

    /// The pool of the version that has the most traffic.
    pub async fn function_pool(&self, name: &str) -> Result<Pool, Error> {
        read(self.about(Method::GET, name, &["pool"])).await
    }

    /// Replaces the reservation in that pool.
    pub async fn reserve_function(&self, name: &str, reserve: Reserve) -> Result<Pool, Error> {
        read(self.about(Method::PUT, name, &["pool", "reservation"]).json(&reserve)).await
    }

    /// Gives the program's reply, whatever its status, before its body is read. An event's has Lambda's headers.
    pub async fn invoke(&self, name: &str, Invoke { http, headers, body, version }: Invoke) -> Result<Response, Error> {
        let Some((method, path)) = http else {
            let request = self.call(Method::POST, &["2015-03-31", "functions", name, "invocations"]);
            return send(request.query(&[("Qualifier", version)]).body(body).timeout(INVOKE_TIMEOUT)).await;
        };
        let (http, request) =
            self.call(method, &["fn", name]).headers(headers).timeout(INVOKE_TIMEOUT).body(body).build_split();
        let mut request = request?;
        let base = format!("{}/", request.url());
        let url = format!("{base}{}", path.strip_prefix('/').unwrap_or(&path));
        // With `..` the key and the body would go to another route.
        let url = url.parse().ok().filter(|url: &reqwest::Url| url.as_str().starts_with(&base));
        *request.url_mut() = url.ok_or_else(|| Error::Invalid(format!("{path:?} is no path of the function")))?;
        if let Some(version) = version {
            request.headers_mut().insert(VERSION_HEADER, version.into());
        }
        let response = http.execute(request).await?;
        let is_programs =
            response.headers().contains_key(INSTANCE_HEADER) && !response.headers().contains_key(ERROR_HEADER);
        if is_programs { Ok(response) } else { Err(refusal(response).await) }
    }

    /// Has an invocation stored, and carried out later.
    pub async fn invoke_later(
        &self,
        name: &str,
        Invoke { http, headers, body, version }: Invoke,
    ) -> Result<Invocation, Error> {
        let (method, path) = http.map(|(method, path)| (method.to_string(), path)).unzip();
        let query = [("method", method), ("path", path), ("version", version.map(|version| version.to_string()))];
        read(self.about(Method::POST, name, &["invocations"]).query(&query).headers(headers).body(body)).await
    }

    /// A function's asynchronous invocations, newest first.
    pub async fn invocations(&self, name: &str, status: Option<InvocationStatus>) -> Result<Vec<Invocation>, Error> {
        self.pages(&["functions", name, "invocations"], &[("status", status)]).await
    }

    /// One of them.
    pub async fn invocation(&self, name: &str, id: &str) -> Result<Invocation, Error> {
        read(self.about(Method::GET, name, &["invocations", id])).await
    }

    /// The body of the program's last reply to it, unread.
    pub async fn invocation_result(&self, name: &str, id: &str) -> Result<Response, Error> {
        send(self.about(Method::GET, name, &["invocations", id, "result"])).await
    }

    /// Queues one again that has failed.
    pub async fn retry_invocation(&self, name: &str, id: &str) -> Result<Invocation, Error> {
        read(self.about(Method::POST, name, &["invocations", id, "retry"])).await
    }

    /// Makes a key for Lambda's API. Only this reply has its secret.
    pub async fn create_access_key(&self, name: String) -> Result<AccessKey, Error> {
        read(self.call(Method::POST, &["access-keys"]).json(&NewAccessKey { name })).await
    }

    /// The tenant's keys for Lambda's API, newest first.
    pub async fn access_keys(&self) -> Result<Vec<AccessKey>, Error> {
        read(self.call(Method::GET, &["access-keys"])).await
    }

    /// Ends one at once.
    pub async fn revoke_access_key(&self, id: &str) -> Result<(), Error> {
        send(self.call(Method::DELETE, &["access-keys", id])).await.map(drop)
    }

    /// Where a function is: at its path, and by its host name under `domain` if it has one.
    pub fn function_urls(&self, function: &Function, domain: Option<&str>) -> (String, Option<String>) {
        let scheme = self.api.base.scheme();
        let by_host = function.host.as_ref().zip(domain).map(|(host, domain)| format!("{scheme}://{host}.{domain}/"));
        (format!("{}{}", self.url(), function.path), by_host)
    }

    /// Where the API is, with no `/` at the end.
    pub fn url(&self) -> String {
        self.api.base.as_str().trim_end_matches('/').into()
    }

    fn about(&self, method: Method, name: &str, rest: &[&str]) -> RequestBuilder {
        self.call(method, &[&["functions", name], rest].concat())
    }
}
