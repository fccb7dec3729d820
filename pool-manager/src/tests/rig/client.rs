//! What a client does to build a template or a function.

use serde_json::{Value, json};

use super::{User, until};

/// A build that was opened.
pub(crate) struct Opened {
    pub(crate) id: String,
    pub(crate) template_id: String,
    /// `/templates/{id}/builds/{build}`.
    pub(crate) path: String,
}

impl User {
    pub(crate) async fn open(&self, template: Value) -> Opened {
        let (status, body) = self.post("/v3/templates", template).await;
        assert_eq!(status, 202, "{body}");
        let [id, template_id] = ["buildID", "templateID"].map(|key| body[key].as_str().unwrap().to_owned());
        Opened { path: format!("/templates/{template_id}/builds/{id}"), id, template_id }
    }

    pub(crate) async fn start(&self, build: &Opened, how: Value) -> (u16, Value) {
        self.post(&format!("/v2{}", build.path), how).await
    }

    /// Opens and starts a build from an image.
    pub(crate) async fn begin(&self, name: &str) -> Opened {
        let build = self.open(json!({ "name": name })).await;
        assert_eq!(self.start(&build, json!({ "fromImage": "python" })).await.0, 202);
        build
    }

    pub(crate) async fn build(&self, name: &str) -> Opened {
        let build = self.begin(name).await;
        assert_eq!(self.ended(&build).await["status"], "ready");
        build
    }

    pub(crate) async fn status(&self, build: &Opened, query: &str) -> Value {
        let (status, body) = self.get(&format!("{}/status?{query}", build.path)).await;
        assert_eq!(status, 200, "{body}");
        body
    }

    pub(crate) async fn ended(&self, build: &Opened) -> Value {
        until(async || matches!(self.status(build, "").await["status"].as_str(), Some("ready" | "error"))).await;
        self.status(build, "").await
    }

    /// Deploys a server to its end, and gives the version.
    pub(crate) async fn deploy(&self, name: &str, mut how: Value) -> Value {
        how["program"] = json!({ "cmd": "serve" });
        let (status, body) = self.post(&format!("/functions/{name}/versions"), how).await;
        assert_eq!(status, 202, "{body}");
        let path = format!("/functions/{name}/versions/{}", body["version"]);
        until(async || matches!(self.get(&path).await.1["status"].as_str(), Some("ready" | "error"))).await;
        self.get(&path).await.1
    }

    /// Stores an invocation that the program will answer with `status`, and gives its path.
    pub(crate) async fn defer(&self, name: &str, status: u16) -> String {
        let (code, body) = self.post(&format!("/functions/{name}/invocations"), json!(status)).await;
        assert_eq!(code, 202, "{body}");
        format!("/functions/{name}/invocations/{}", body["invocationID"].as_str().unwrap())
    }

    /// Waits for an invocation's end.
    pub(crate) async fn concluded(&self, path: &str) -> Value {
        until(async || matches!(self.get(path).await.1["status"].as_str(), Some("succeeded" | "failed"))).await;
        self.get(path).await.1
    }

    pub(crate) async fn spawn(&self, template: &str) -> (u16, Value) {
        self.post("/v2/sandboxes", json!({ "templateID": template })).await
    }

    /// Each tag of a template with its build's id.
    pub(crate) async fn tags(&self, name: &str) -> Value {
        let tags = self.get(&format!("/templates/{name}/tags")).await.1;
        tags.as_array().unwrap().iter().map(|tag| (tag["tag"].as_str().unwrap(), tag["buildID"].clone())).collect()
    }
}
