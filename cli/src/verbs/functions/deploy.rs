//! `fn deploy`.

use std::{
    collections::BTreeMap,
    io::{self, Write},
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, bail, ensure};
use clap::Args;
use hotbed_client::{Client, Error};
use hotbed_protocol::{
    Secret,
    api::{self, BuildStatus, ProgramSpec},
    function::{Language, WarmUp},
};

use super::{
    file,
    options::{Program, Settings, Source, Variables},
    recipe::{self, Needs},
    show,
};
use crate::{
    dockerfile::{Goal, Main, Origin, Recipe},
    output,
    verbs::{
        args::segment,
        build::{self, DOCKERFILE},
        build_files::Hashed,
        build_log::Followed,
        building::{Read, bar, follow},
        login::Login,
        machine::Size,
        pull,
        report::Format,
        signals::Stops,
    },
};

const MAX_SECRET: u64 = 64 << 10;

const HELP: &str = "\
Options may also stand in DIR/hotbed.toml, as in `warm_up = \"/health\"`. requirements.txt and package.json are installed.
If the deploy fails or is cancelled with Ctrl-C, the earlier version goes on serving.

Examples:
  hotbed fn deploy web ./web --cmd 'python3 app.py' --warm-up /health --public
  hotbed fn deploy resize ./resize --handler app.handler --isolate request --secret TOKEN
  hotbed fn deploy web --image ghcr.io/acme/web:7 --traffic 10
  hotbed fn deploy web --from-version 3 --env MODE=fast";

#[derive(Args)]
#[command(after_help = HELP)]
pub(super) struct Deploy {
    /// The function
    #[arg(value_parser = segment)]
    name: String,
    /// The folder with its code [default: ., unless --image or --from-version is given]
    dir: Option<PathBuf>,
    /// Take the files and the program of an earlier version, as when only variables change
    #[arg(long, value_name = "VERSION", conflicts_with_all = ["dir", "image", "dockerfile", "build_arg"])]
    from_version: Option<u32>,
    /// The new version's share of the requests [default: 100]
    #[arg(long, value_name = "PERCENT", value_parser = clap::value_parser!(u32).range(0..=100))]
    traffic: Option<u32>,
    /// Do every step again, and send every file again
    #[arg(long)]
    no_cache: bool,
    /// Print what would be sent as JSON, less the secrets' values. This needs no node
    #[arg(long)]
    pub(super) dry_run: bool,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    pub(super) program: Program,
    #[command(flatten)]
    pub(super) source: Source,
    #[command(flatten)]
    pub(super) variables: Variables,
    #[command(flatten)]
    pub(super) settings: Settings,
    #[command(flatten)]
    pub(super) size: Size,
    #[command(flatten)]
    login: Login,
    /// The secrets that the file names. One that is not set here must be the function's already.
    #[arg(skip)]
    pub(super) expected_secrets: Vec<String>,
}

/// A deploy of which the node has heard nothing yet.
pub(super) struct Plan {
    name: String,
    pub(super) request: api::Deploy,
    files: Vec<Hashed>,
    places: Vec<String>,
    kept_secrets: Vec<String>,
    format: Format,
}

impl Deploy {
    /// This reads all of its files.
    pub(super) fn plan(mut self) -> anyhow::Result<Plan> {
        let has_no_files = self.from_version.is_some() || self.source.image.is_some();
        let folder = self.dir.take().or((!has_no_files).then(|| ".".into()));
        if let Some(folder) = &folder {
            ensure!(folder.is_dir(), "{} is not a folder", folder.display());
            file::fill_in(&mut self, folder)?;
        }
        let mut program = self.program_spec(folder.as_deref())?;
        let (mut request, mut files, mut places) = (api::Deploy::default(), Vec::new(), Vec::new());
        if self.from_version.is_none() {
            let (mut recipe, title) = self.recipe(folder.as_deref(), &program)?;
            if program.cmd.is_none() && program.handler.is_none() {
                Main { entrypoint: program.entrypoint, args: program.args } = std::mem::take(&mut recipe.main);
            }
            let read = Read::new(recipe, Some(title.as_deref().unwrap_or_default()), &self.login, &self.format)?;
            let api::StartBuild {
                from_image,
                from_image_registry,
                from_template,
                from_archive,
                steps,
                default_user,
                ..
            } = read.start;
            let steps = steps.unwrap_or_default();
            request = api::Deploy {
                from_image,
                from_image_registry,
                from_template,
                from_archive,
                steps,
                default_user,
                ..request
            };
            (files, places) = (read.files, if title.is_some() { read.places } else { Vec::new() });
        }
        if let (Some(true), Some(Language::Python)) = (program.lambda, program.language) {
            let handler = program.handler.take().unwrap_or_default();
            (program.cmd, program.language) =
                (Some(format!("exec python3 -m awslambdaric {}", shlex::try_quote(&handler)?)), None);
        }

        let Variables { env, secret, unset } = self.variables;
        request.env = unset.iter().map(|name| (name.clone(), None)).collect();
        request
            .env
            .extend(env.into_iter().filter(|(name, _)| !unset.contains(name)).map(|(name, value)| (name, Some(value))));
        request.secrets = unset.iter().map(|name| (name.clone(), None)).collect();
        let expected = self.expected_secrets.into_iter().filter(|name| !unset.contains(name));
        let (given, mut kept_secrets): (Vec<_>, Vec<_>) = expected.partition(|name| std::env::var_os(name).is_some());
        request.secrets.extend(read_secrets(given.iter().chain(&secret))?);
        kept_secrets.retain(|name| !request.secrets.contains_key(name));
        let request = api::Deploy {
            from_version: self.from_version,
            force: self.no_cache,
            cpu_count: self.size.cpus,
            memory_mb: self.size.memory,
            disk_size_mb: self.size.disk,
            program,
            settings: self.settings.change()?,
            traffic: self.traffic,
            ..request
        };
        Ok(Plan { name: self.name, request, files, places, kept_secrets, format: self.format })
    }

    fn program_spec(&mut self, folder: Option<&Path>) -> anyhow::Result<ProgramSpec> {
        let Program {
            cmd,
            handler,
            language,
            lambda,
            port,
            warm_up,
            warm_up_body,
            on_restore,
            concurrency,
            isolate,
            timeout,
            start_timeout,
        } = std::mem::take(&mut self.program);
        let language = match (&handler, language, folder) {
            (None, ..) => None,
            (Some(_), Some(language), _) => Some(serde_json::from_value(language.into())?),
            (Some(handler), None, Some(folder)) => Some(recipe::language_of(folder, handler)?),
            (Some(_), None, None) => bail!("with no folder, --handler needs --language"),
        };
        let warm_up = Some(WarmUp { path: warm_up, body: warm_up_body }).filter(|it| *it != WarmUp::default());
        let isolate = isolate.map(|word| serde_json::from_value(word.into())).transpose()?;
        let (entrypoint, args) = (None, None);
        Ok(ProgramSpec {
            cmd,
            handler,
            language,
            entrypoint,
            args,
            lambda,
            port,
            warm_up,
            on_restore,
            concurrency,
            isolate,
            timeout,
            start_timeout,
        })
    }

    /// With what to call its Dockerfile, if it is the user's.
    fn recipe(&self, folder: Option<&Path>, program: &ProgramSpec) -> anyhow::Result<(Recipe, Option<String>)> {
        let Source { image, dockerfile, build_arg } = &self.source;
        let base = image.as_deref().unwrap_or(recipe::BASE);
        let archive = pull::is_local(base)
            .then(|| pull::local(base.as_ref()).with_context(|| format!("cannot read {base}")))
            .transpose()?;
        let Some(folder) = folder else {
            let named = base
                .strip_prefix("template:")
                .map_or_else(|| Origin::Image(base.into()), |name| Origin::Template(name.into()));
            let (steps, notes, main) = Default::default();
            return Ok((Recipe { from: archive.map_or(named, Origin::Archive), steps, notes, main }, None));
        };
        let usual = Some(folder.join(DOCKERFILE)).filter(|file| image.is_none() && file.is_file());
        if let Some(file) = dockerfile.clone().or(usual) {
            let title = file.strip_prefix(".").unwrap_or(&file).to_string_lossy().into_owned();
            return Ok((build::recipe(folder, &file, &title, build_arg.clone(), Goal::Function)?, Some(title)));
        }
        ensure!(
            program.cmd.is_some() || program.handler.is_some() || image.is_some(),
            "say what to run, with --cmd or --handler, or in {}",
            folder.join(file::FILE).display()
        );
        let aws_runtime = program.lambda == Some(true) && program.language == Some(Language::Python);
        let needs = Needs {
            base: if archive.is_some() { recipe::BASE } else { base },
            language: program.language,
            aws_runtime,
            build_args: build_arg,
        };
        let recipe = recipe::of_folder(folder, &needs)?;
        Ok((Recipe { from: archive.map_or(recipe.from, Origin::Archive), ..recipe }, None))
    }
}

/// A value is never an argument, which other users of this host could read, and is never quoted.
fn read_secrets<'a>(asked: impl Iterator<Item = &'a String>) -> anyhow::Result<BTreeMap<String, Option<Secret>>> {
    let read = |asked: &String| {
        let (name, value) = match asked.split_once('=') {
            None => (&**asked, std::env::var(asked).ok().context("a variable that --secret names is not set here")?),
            Some((name, file)) => {
                let file = file
                    .strip_prefix('@')
                    .with_context(|| format!("--secret takes no value; set {name} here, or write {name}=@FILE"))?;
                let text =
                    std::fs::File::open(file).and_then(|file| io::read_to_string(io::Read::take(file, MAX_SECRET + 1)));
                let text = text.with_context(|| format!("cannot read the secret {name} from {file}"))?;
                (name, text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).to_owned())
            }
        };
        Ok((name.to_owned(), Some(value.into())))
    };
    asked.map(read).collect()
}

impl Plan {
    pub(super) fn print(mut self) -> anyhow::Result<ExitCode> {
        self.request.secrets.values_mut().flatten().for_each(|value| *value = "[secret]".to_owned().into());
        output::print_json(&api::Deploy { from_image_registry: None, ..self.request })?;
        Ok(ExitCode::SUCCESS)
    }

    pub(super) async fn run(self, client: &Client) -> anyhow::Result<ExitCode> {
        let (mut stops, function) = (Stops::catch()?, &self.name);
        tokio::select! {
            sent = self.send_files(client) => sent?,
            stop = stops.next() => return Ok(stop.exit_code().into()),
        }
        let version = client.deploy(function, &self.request).await?.version;
        tokio::select! {
            failure = follow(client, Followed::Deploy { function, version }, &self.places, &self.format) => failure?.map_or(Ok(()), Err)?,
            stop = stops.next() => {
                tokio::select! {
                    cancelled = client.delete_version(function, version) => cancelled.context("cannot cancel the deploy")?,
                    _ = stops.next() => {}
                }
                return Ok(stop.exit_code().into());
            }
        }
        let function = client.function(function).await?;
        if self.request.traffic != Some(0) && !function.traffic.contains_key(&version) {
            writeln!(io::stderr(), "note: a later deploy has the traffic").map_err(output::write_failed)?;
        }
        show::deployed(client, &function, version, &self.format)?;
        Ok(ExitCode::SUCCESS)
    }

    async fn send_files(&self, client: &Client) -> anyhow::Result<()> {
        if !self.kept_secrets.is_empty() {
            let versions = match client.versions(&self.name).await {
                Err(Error::Refused { status: 404, .. }) => Vec::new(),
                versions => versions?,
            };
            let serving = versions
                .iter()
                .rev()
                .filter(|it| it.status == BuildStatus::Ready && it.traffic > 0)
                .max_by_key(|it| it.traffic);
            if let Some(name) =
                self.kept_secrets.iter().find(|name| serving.is_none_or(|it| !it.secrets.contains(name)))
            {
                bail!("{} names the secret {name}, which the function does not have yet; set it here", file::FILE);
            }
        }
        for files in &self.files {
            let link = client.function_upload_link(&self.name, &files.summary.hash).await?;
            files.send(client, &link, self.request.force, &bar(&self.format, "uploading")).await?;
        }
        Ok(())
    }
}
