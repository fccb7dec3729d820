//! Installs the tools that E2B's clients use, with the image's own package manager.

use std::{collections::BTreeMap, path::Path};

use hotbed_protocol::{builder::Context, guest::DEFAULT_PATH};

use super::{Failure, Log, run};

const CERTIFICATES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
const PROGRAMS: [&str; 5] = ["sudo", "curl", "git", "ss", "pgrep"];
/// A script's exit code when it failed after the package lists could not be fetched.
const NO_LISTS: i32 = 75;

pub(super) struct Manager {
    program: &'static str,
    /// The package of each of [`PROGRAMS`], and that of the certificates.
    packages: [&'static str; 6],
    /// Installs its arguments. `$0` is the program.
    script: &'static str,
}

/// The lists and the downloads go in a folder of their own, so that the image's stay as they were. One source that
/// cannot be reached is no failure, as long as the others have the packages.
const APT: &str = r#"
work=/var/cache/hotbed-apt
mkdir -p $work/lists/partial $work/archives/partial
apt="$0 -q -o Dir::State::Lists=$work/lists -o Dir::Cache=$work -o Dir::Cache::pkgcache=pkgcache.bin
    -o Acquire::Languages=none -o Acquire::Retries=1 -o Acquire::http::Timeout=20 -o Acquire::https::Timeout=20"
export DEBIAN_FRONTEND=noninteractive
failure=
$apt -o APT::Update::Error-Mode=any update || failure=75
$apt -o Dpkg::Use-Pty=0 -o Dpkg::Options::=--force-confold -o Dpkg::Options::=--force-unsafe-io \
    install --yes --no-install-recommends "$@" || exit ${failure:-$?}
rm -rf $work"#;
const DNF: &str = r#"
"$0" -y --setopt=install_weak_deps=0 --setopt=timeout=20 --setopt=retries=2 install "$@"
"$0" clean all"#;
const MICRODNF: &str = r#"
"$0" -y --setopt=install_weak_deps=0 install "$@"
"$0" clean all"#;
const ZYPPER: &str = r#"
"$0" --non-interactive refresh || exit 75
"$0" --non-interactive install --no-recommends "$@"
"$0" clean --all"#;
const PACMAN: &str = r#"
"$0" -Sy || exit 75
"$0" -S --noconfirm --needed "$@"
rm -rf /var/cache/pacman/pkg/*"#;

const fn manager(
    program: &'static str,
    [git, ss, pgrep, certificates]: [&'static str; 4],
    script: &'static str,
) -> Manager {
    Manager { program, packages: ["sudo", "curl", git, ss, pgrep, certificates], script }
}

static MANAGERS: [Manager; 7] = [
    manager("apt-get", ["git", "iproute2", "procps", "ca-certificates"], APT),
    manager("apk", ["git", "iproute2", "procps", "ca-certificates"], r#""$0" add --no-cache "$@""#),
    manager("dnf", ["git-core", "iproute", "procps-ng", "ca-certificates"], DNF),
    manager("microdnf", ["git-core", "iproute", "procps-ng", "ca-certificates"], MICRODNF),
    manager("yum", ["git", "iproute", "procps-ng", "ca-certificates"], DNF),
    manager("zypper", ["git-core", "iproute2", "procps", "ca-certificates-mozilla"], ZYPPER),
    manager("pacman", ["git", "iproute2", "procps-ng", "ca-certificates"], PACMAN),
];

pub(super) fn has_program(path: &str, name: &str) -> bool {
    path.split(':').any(|folder| Path::new(folder).join(name).is_file())
}

pub(super) fn package_manager(path: &str) -> Option<&'static Manager> {
    MANAGERS.iter().find(|manager| has_program(path, manager.program))
}

pub(super) fn install(env: &BTreeMap<String, String>, log: Log) -> Result<(), Failure> {
    // The system's folders come first, since the packages' scripts expect the system's programs.
    let path = env.get("PATH").map_or(DEFAULT_PATH.to_owned(), |own| format!("{DEFAULT_PATH}:{own}"));
    let Some(manager) = package_manager(&path) else { return Ok(()) };
    let has_certificates = CERTIFICATES.iter().any(|bundle| Path::new(bundle).is_file());
    let present = PROGRAMS.iter().map(|name| has_program(&path, name)).chain([has_certificates]);
    let missing: Vec<_> = present.zip(manager.packages).filter(|(has, _)| !has).map(|(_, package)| package).collect();
    if missing.is_empty() {
        return Ok(());
    }
    // The host has gone if this fails, and the command's output will fail too.
    let _ = log(vec![format!("Installing {} with {}", missing.join(", "), manager.program)]);

    let mut context = Context { user: "root".into(), workdir: Some("/".into()), env: env.clone() };
    context.env.insert("PATH".into(), path);
    match run::run(&[&["-e", "-c", manager.script, manager.program], &missing[..]].concat(), &context, log) {
        Err(Failure::Command(ending)) if ending.status.code() == Some(NO_LISTS) => {
            Err(Failure::Refused(format!("{} cannot fetch its package lists", manager.program)))
        }
        Err(Failure::Command(ending)) => Err(Failure::Refused(format!("{} {ending}", manager.program))),
        other => other,
    }
}
