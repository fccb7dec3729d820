//! Templates, their builds, and sandboxes that start from an image.

use std::time::Duration;

use hotbed_protocol::api::{
    Build, BuildInfo, NewColdSandbox, NewTemplate, OpenedBuild, Sandbox, StartBuild, Template, UploadLink,
};
use reqwest::{Body, Method, header::CONTENT_LENGTH};

use crate::{
    Client, Error,
    http::{json, send},
};

/// A create that needs a snapshot of an image or of a size waits for its build, and for its turn.
pub(crate) const BUILD_TIMEOUT: Duration = Duration::from_secs(2 * 3600);

impl Client {
    /// Every template that the tenant can use.
    pub async fn templates(&self) -> Result<Vec<Template>, Error> {
        self.pages(&["v2", "templates"], &[("", ""); 0]).await
    }

    /// Every build of a template.
    pub async fn builds(&self, template: &str) -> Result<Vec<Build>, Error> {
        self.pages(&["templates", template, "builds"], &[("", ""); 0]).await
    }

    /// Deletes a template with all its builds.
    pub async fn delete_template(&self, template: &str) -> Result<(), Error> {
        send(self.call(Method::DELETE, &["templates", template])).await.map(drop)
    }

    /// Makes a build that waits for its files and its steps, and the template if that is new.
    pub async fn open_build(&self, new: &NewTemplate) -> Result<OpenedBuild, Error> {
        json(send(self.call(Method::POST, &["v3", "templates"]).json(new)).await?).await
    }

    /// Whether the node has the files with this hash, and where to send them.
    pub async fn upload_link(&self, template: &str, hash: &str) -> Result<UploadLink, Error> {
        json(send(self.call(Method::GET, &["templates", template, "files", hash])).await?).await
    }

    /// Sends an archive of `length` bytes. The link authorises itself, so the key stays here.
    pub async fn upload(&self, link: &UploadLink, length: u64, archive: Body) -> Result<(), Error> {
        let request = self.api.request_at(Method::PUT, &link.url)?;
        send(request.header(CONTENT_LENGTH, length).body(archive)).await.map(drop)
    }

    /// Queues a build that was opened.
    pub async fn start_build(&self, template: &str, build: &str, start: &StartBuild) -> Result<(), Error> {
        send(self.call(Method::POST, &["v2", "templates", template, "builds", build]).json(start)).await.map(drop)
    }

    /// How far a build is, with a page of its log that follows the first `seen` entries.
    pub async fn build_status(&self, template: &str, build: &str, seen: usize) -> Result<BuildInfo, Error> {
        let request = self.call(Method::GET, &["templates", template, "builds", build, "status"]);
        json(send(request.query(&[("logsOffset", seen)])).await?).await
    }

    /// Calls off a build that waits or runs.
    pub async fn cancel_build(&self, template: &str, build: &str) -> Result<(), Error> {
        send(self.call(Method::DELETE, &["templates", template, "builds", build])).await.map(drop)
    }

    /// Creates a sandbox from an image. It is usable on return.
    pub async fn create_from_image(&self, new: &NewColdSandbox) -> Result<Sandbox, Error> {
        json(send(self.call(Method::POST, &["sandboxes-cold"]).json(new).timeout(BUILD_TIMEOUT)).await?).await
    }
}
