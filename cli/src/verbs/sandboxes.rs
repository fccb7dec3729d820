//! `start`, `ls`, `timeout` and `rm`.

use std::process::ExitCode;

use clap::Args;
use hotbed_client::{Client, Filter};
use hotbed_protocol::{
    SandboxId,
    api::{AttachedDrive, AutoResume, BASE_TEMPLATE, NewColdSandbox, NewSandbox, SandboxDetail, SetNetwork},
};

use super::{
    args::{pair, seconds, variable},
    build_log::spinner,
    login::Login,
    machine::{self, Size},
    network::{Inbound, Outbound},
    report::{Format, remove_each},
};

const START_HELP: &str = "\
The first start of an image, or of a template at another size, waits for a build. Later ones come from its snapshot.

Examples:
  id=$(hotbed start -q --timeout 1h -e MODE=test -m task=42)
  hotbed start --image python:3.13 --memory 4GiB --drive team/data:v1,at=/data";

#[derive(Args)]
#[command(after_help = START_HELP)]
#[command(mut_arg("disk", |disk| disk.requires("image")), mut_arg("username", |name| name.requires("image")))]
pub(crate) struct Start {
    /// The name or id of a template or a snapshot
    #[arg(default_value = BASE_TEMPLATE)]
    template: String,
    /// Start from this image in a registry instead
    #[arg(long, conflicts_with = "template")]
    image: Option<String>,
    /// With --image, mount another image. Options: at=DIR, from=DIR, id=NAME, size=SIZE, rw (repeatable)
    #[arg(long, value_name = "IMAGE[,OPTION...]", value_parser = machine::drive, requires = "image")]
    drive: Vec<AttachedDrive>,
    /// How long it runs: seconds, or a time such as 15m or 1h30m [default: 5m]
    #[arg(short, long, value_name = "TIME", value_parser = seconds)]
    timeout: Option<u32>,
    /// What happens then [default: the node's choice, normally a pause that is kept until it is removed]
    #[arg(long, value_name = "ACTION", value_parser = ["pause", "kill"])]
    on_timeout: Option<String>,
    /// Let any request wake it from a pause
    #[arg(long)]
    auto_resume: bool,
    /// Set a variable for every command; NAME alone passes on its value here (repeatable)
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = variable)]
    env: Vec<(String, String)>,
    /// Add a label that `ls` can filter by (repeatable)
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = pair)]
    metadata: Vec<(String, String)>,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    size: Size,
    #[command(flatten)]
    login: Login,
    #[command(flatten)]
    outbound: Outbound,
    #[command(flatten)]
    inbound: Inbound,
}

impl Start {
    pub(super) async fn run(self, client: &Client) -> anyhow::Result<ExitCode> {
        let (outbound, image_registry) = (SetNetwork::from(self.outbound), self.login.credentials()?);
        let for_images = self.size.disk.is_some() || !self.drive.is_empty() || image_registry.is_some();
        // clap lets a required flag go missing if one that conflicts with it is there.
        anyhow::ensure!(self.image.is_some() || !for_images, "--disk, --drive and --username go only with --image");
        let may_build = self.image.is_some() || self.size.cpus.or(self.size.memory).is_some();
        let waiting = (may_build && !self.format.quiet).then(|| spinner("starting"));
        let new = NewSandbox {
            template_id: self.template,
            timeout: self.timeout,
            auto_pause: self.on_timeout.map(|action| action == "pause"),
            auto_resume: self.auto_resume.then_some(AutoResume { enabled: true }),
            env_vars: Some(self.env.into_iter().collect()),
            metadata: Some(self.metadata.into_iter().collect()),
            allow_internet_access: outbound.allow_internet_access,
            network: Some(self.inbound.with(outbound)),
            cpu_count: self.size.cpus,
            memory_mb: self.size.memory,
            ..NewSandbox::default()
        };
        let sandbox = match self.image {
            None => client.create(&new).await?.sandbox,
            Some(image) => {
                let (disk_size_mb, attached_drives) = (self.size.disk, machine::named(self.drive));
                let cold = NewColdSandbox { image, image_registry, disk_size_mb, attached_drives, ..like(new) };
                client.create_from_image(&cold).await?
            }
        };
        drop(waiting);
        self.format.changed(client, &sandbox.sandbox_id).await
    }
}

/// What the flags of `start` have set, for a sandbox that has no template.
fn like(new: NewSandbox) -> NewColdSandbox {
    NewColdSandbox {
        timeout: new.timeout,
        auto_pause: new.auto_pause,
        auto_resume: new.auto_resume,
        env_vars: new.env_vars,
        metadata: new.metadata,
        allow_internet_access: new.allow_internet_access,
        network: new.network,
        cpu_count: new.cpu_count,
        memory_mb: new.memory_mb,
        // The default of the route that templates start by.
        secure: Some(true),
        ..NewColdSandbox::default()
    }
}

#[derive(Args)]
#[group(id = "filters")]
struct Filters {
    /// Only those with this label (repeatable; all must match)
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = pair)]
    metadata: Vec<(String, String)>,
    /// Only those of this template
    #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    template: Option<String>,
    /// Only those in this state
    #[arg(long, value_delimiter = ',', value_parser = ["running", "paused"])]
    state: Vec<String>,
}

impl Filters {
    async fn list(self, client: &Client) -> anyhow::Result<Vec<SandboxDetail>> {
        let mut filter = Filter { states: self.state, template: self.template, ..Filter::default() };
        for (key, value) in self.metadata {
            // Keeping only the last value would list, and perhaps then remove, more than was asked for.
            let earlier = filter.metadata.insert(key.clone(), value.clone());
            anyhow::ensure!(earlier.is_none_or(|earlier| earlier == value), "no sandbox has two values for {key:?}");
        }
        Ok(client.list(&filter).await?)
    }
}

#[derive(Args)]
#[command(after_help = "STORED is what a pause takes on disk.\n\nExample:\n  hotbed ls --state paused -m task=42")]
pub(crate) struct List {
    #[command(flatten)]
    filters: Filters,
    #[command(flatten)]
    format: Format,
}

impl List {
    pub(super) async fn run(self, client: &Client) -> anyhow::Result<ExitCode> {
        self.format.sandboxes(&self.filters.list(client).await?)?;
        Ok(ExitCode::SUCCESS)
    }
}

#[derive(Args)]
pub(crate) struct Timeout {
    /// The sandbox's id
    id: SandboxId,
    /// From now, which may be sooner than before: seconds, or a time such as 15m or 1h30m
    #[arg(value_parser = seconds)]
    time: u32,
    #[command(flatten)]
    format: Format,
}

impl Timeout {
    pub(super) async fn run(self, client: &Client) -> anyhow::Result<ExitCode> {
        client.set_timeout(&self.id, self.time).await?;
        self.format.changed(client, &self.id).await
    }
}

#[derive(Args)]
#[command(after_help = "\
A failure does not stop the others. Those that were ended are printed.

Example:
  hotbed rm --state paused -m task=42")]
pub(crate) struct Remove {
    /// The sandboxes' ids, in place of filters
    #[arg(required_unless_present = "filters", conflicts_with = "filters", value_name = "ID")]
    ids: Vec<SandboxId>,
    #[command(flatten)]
    filters: Filters,
    /// Print JSON even on a terminal
    #[arg(long)]
    json: bool,
}

impl Remove {
    pub(super) async fn run(self, client: &Client) -> anyhow::Result<ExitCode> {
        let mut ids = self.ids;
        if ids.is_empty() {
            ids.extend(self.filters.list(client).await?.into_iter().map(|detail| detail.sandbox.sandbox_id));
        }
        remove_each(&ids, "sandboxID", self.json, async |id| client.kill(id).await).await
    }
}
