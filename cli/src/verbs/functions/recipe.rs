//! A function's folder as the steps of a build, where it has no Dockerfile.
//!
//! The steps are written as one. Dependencies come before the code, so that a change to the code installs nothing again.

use std::path::Path;

use anyhow::{Context as _, bail};
use hotbed_protocol::function::Language;

use crate::{
    context::{Context, Ignore},
    dockerfile::{self, Goal, Recipe},
    verbs::build::{IGNORE_FILE, text_of},
};

pub(super) const BASE: &str = "template:base";
/// What is left out, unless `.dockerignore` lets it in again.
const USUALLY_IGNORED: &str = ".git\n.env\n.env.*\n.venv\nvenv\n**/__pycache__\n";
const REQUIREMENTS: &str = "requirements.txt";
const PACKAGE: &str = "package.json";
const LOCK_FILES: [&str; 2] = ["package-lock.json", "npm-shrinkwrap.json"];
const PIP: &str = "PIP_BREAK_SYSTEM_PACKAGES=1 PIP_ROOT_USER_ACTION=ignore python3 -m pip install --no-cache-dir --disable-pip-version-check";
/// Installs those of some commands that are missing, from the packages of the same name or, for `node`, `nodejs`.
const ENSURE: &str = "missing=; for name in NAMES; do command -v $name >/dev/null || missing=\"$missing $(echo $name | sed s/^node$/nodejs/)\"; done; \
    [ -z \"$missing\" ] || { command -v apt-get >/dev/null || { echo \"The image lacks:$missing\"; exit 1; }; \
    apt-get -qq update && DEBIAN_FRONTEND=noninteractive apt-get -qq install --yes --no-install-recommends $missing; }";

/// What a folder needs beside its own files.
pub(super) struct Needs<'a> {
    pub(super) base: &'a str,
    pub(super) language: Option<Language>,
    /// Whether AWS's runtime for Python is to run it.
    pub(super) aws_runtime: bool,
    pub(super) build_args: &'a [(String, String)],
}

pub(super) fn of_folder(folder: &Path, needs: &Needs<'_>) -> anyhow::Result<Recipe> {
    let has = |name: &str| folder.join(name).is_file();
    let read = |name: &str| {
        has(name).then(|| text_of(&folder.join(name)).with_context(|| format!("cannot read {name}"))).transpose()
    };
    let (requirements, package) = (read(REQUIREMENTS)?, read(PACKAGE)?);
    let mut lines = vec![format!("FROM {}", needs.base), "USER root".into(), "WORKDIR /app".into()];
    lines.extend(needs.build_args.iter().map(|(name, _)| format!("ARG {name}")));

    // Each has the files that it needs, or nothing if it needs the whole folder.
    let mut installs: Vec<(Option<String>, String)> = Vec::new();
    let packages = package.as_deref().map(dependencies).transpose()?.unwrap_or_default();
    if needs.language == Some(Language::Node) || package.is_some() && needs.language.is_none() || !packages.is_empty() {
        lines.push(format!("RUN {}", ENSURE.replace("NAMES", if packages.is_empty() { "node" } else { "node npm" })));
    }
    if needs.aws_runtime {
        lines.push(format!("RUN python3 -c 'import awslambdaric' 2>/dev/null || {PIP} awslambdaric"));
    }
    if let Some(text) = &requirements {
        let files = Some(REQUIREMENTS.into()).filter(|_| !text.lines().any(names_a_file));
        installs.push((files, format!("{PIP} --requirement {REQUIREMENTS}")));
    }
    if !packages.is_empty() {
        let files =
            Vec::from_iter([PACKAGE, ".npmrc"].into_iter().chain(LOCK_FILES).filter(|name| has(name))).join(" ");
        let is_local = packages.iter().any(|wanted| wanted.starts_with(['.', '/']) || wanted.starts_with("file:"));
        let verb = if LOCK_FILES.into_iter().any(has) { "ci" } else { "install" };
        installs.push((
            Some(files).filter(|_| !is_local),
            format!("npm {verb} --omit=dev --no-audit --no-fund --no-update-notifier"),
        ));
    }
    let (early, late): (Vec<_>, Vec<_>) = installs.into_iter().partition(|(files, _)| files.is_some());
    lines.extend(
        early
            .into_iter()
            .flat_map(|(files, command)| [format!("COPY {} ./", files.unwrap_or_default()), format!("RUN {command}")]),
    );
    lines.push("COPY . ./".into());
    lines.extend(late.into_iter().map(|(_, command)| format!("RUN {command}")));

    let installed = if packages.is_empty() { "" } else { "node_modules\n" };
    let ignore = Ignore::parse(&(read(IGNORE_FILE)?.unwrap_or_default()))
        .with_context(|| format!("cannot read {IGNORE_FILE}"))?;
    let context = Context::open(folder, Ignore::parse(&format!("{USUALLY_IGNORED}{installed}"))?.then(ignore))?;
    dockerfile::read(&lines.join("\n"), &context, &needs.build_args.iter().cloned().collect(), Goal::Function)
}

/// The language of a handler, by which file there is.
pub(super) fn language_of(folder: &Path, handler: &str) -> anyhow::Result<Language> {
    let module = handler.rsplit_once(['.', ':']).map_or(handler, |(module, _)| module);
    let (python, has) = (module.replace('.', "/"), |name: String| folder.join(name).is_file());
    let is_python = has(format!("{python}.py")) || has(format!("{python}/__init__.py"));
    match (is_python, ["js", "mjs", "cjs"].iter().any(|extension| has(format!("{module}.{extension}")))) {
        (true, false) => Ok(Language::Python),
        (false, true) => Ok(Language::Node),
        (true, true) => bail!("{module} is there in Python and in JavaScript; choose with --language"),
        (false, false) => {
            bail!("{} has no {python}.py and no {module}.js; if the image has it, say --language", folder.display())
        }
    }
}

/// Whether a line of `requirements.txt` may refer to another file of the folder.
fn names_a_file(line: &str) -> bool {
    let line = line.split(" #").next().unwrap_or_default().trim();
    let is_path = (line.contains('/') || line.ends_with(".whl") || line.ends_with(".tar.gz")) && !line.contains("://");
    let options = ["-r", "-c", "-e", "-f", "--requirement", "--constraint", "--editable", "--find-links", "."];
    !line.starts_with('#')
        && (is_path || line.contains("file:") || options.iter().any(|option| line.starts_with(option)))
}

/// What `package.json` asks of each package that it needs to run. Workspaces count as local ones.
fn dependencies(package: &str) -> anyhow::Result<Vec<String>> {
    let package: serde_json::Value =
        serde_json::from_str(package).with_context(|| format!("{PACKAGE} is not valid JSON"))?;
    let lists = ["dependencies", "optionalDependencies"].into_iter().filter_map(|key| package[key].as_object());
    let wanted = lists.flat_map(|list| list.values()).map(|wanted| wanted.as_str().unwrap_or_default().to_owned());
    Ok(wanted.chain(package.get("workspaces").map(|_| ".".into())).collect())
}
