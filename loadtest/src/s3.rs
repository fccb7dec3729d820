//! An S3 server of a benchmark's own, behind a link that counts what it sends.

mod link;
mod seaweed;

use std::path::PathBuf;

use clap::Args;

pub(crate) use self::link::{Link, Shape};
use self::seaweed::{BUCKET, KEY, Seaweed};
use crate::{node::Nodes, process::fixture};

#[derive(Args)]
#[group(id = "s3")]
pub(crate) struct Options {
    /// SeaweedFS's binary [default: what scripts/fixture-seaweedfs installs]
    #[arg(long, value_name = "FILE")]
    weed: Option<PathBuf>,
}

/// It stops when dropped.
pub(crate) struct S3 {
    pub(crate) link: Link,
    _server: Seaweed,
}

impl S3 {
    /// Starts it, and makes it the repository of `nodes`, which then keep no pool.
    pub(crate) async fn start(options: &Options, nodes: &mut Nodes) -> anyhow::Result<Self> {
        let weed = fixture(&options.weed, "seaweedfs", "bin/weed")?;
        let server = Seaweed::start(&weed, &nodes.folder.path().join("s3")).await?;
        let link = Link::open(server.address)?;
        nodes.variables.extend([
            ("HOTBED_REPOSITORY_BACKEND", "s3".into()),
            ("HOTBED_REPOSITORY_ENDPOINT", format!("http://{}", link.address)),
            ("HOTBED_REPOSITORY_PATH_STYLE", "true".into()),
            ("HOTBED_REPOSITORY_REGION", "us-east-1".into()),
            ("HOTBED_REPOSITORY_BUCKET", BUCKET.into()),
            ("HOTBED_REPOSITORY_ACCESS_KEY_ID", KEY.into()),
            ("HOTBED_REPOSITORY_SECRET_ACCESS_KEY", KEY.into()),
            ("HOTBED_POOL_MANAGER_POOL_SIZE", "0".into()),
            ("AWS_EC2_METADATA_DISABLED", "true".into()),
            ("NO_PROXY", link.address.ip().to_string()),
        ]);
        Ok(Self { link, _server: server })
    }
}
