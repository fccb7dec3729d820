//! `hotbed doctor`: what this host lacks, and how to fix it.

use std::process::ExitCode;

use hotbed_runner::{
    Error,
    host::{self, Check},
};

use crate::{output, serve, settings::Settings};

/// Prints every finding. Fails if a node could not start.
pub(crate) fn run(settings: Settings) -> anyhow::Result<ExitCode> {
    let mut checks = host::checks(&settings.runner, &settings.guest, &settings.data_dir);
    checks.extend([host::cgroups(&settings.limits), host::netfilter(&settings.network)]);
    let port =
        serve::bind(settings.edge.listen).map(|_| format!("{} is free", settings.edge.listen)).map_err(|error| {
            let fix = "if that is not this host's node, choose another address with --listen".into();
            Error::Host { problem: error.to_string().split(';').next().unwrap_or_default().into(), fix }
        });
    checks.push(Check::needed("port", port));
    // A local CA is made by the node's first start, and not here.
    if settings.edge.tls_certificate.is_some() || settings.edge.tls_key.is_some() {
        let served = serve::door::tls(&settings).map(|tls| tls.map(|tls| format!("for *.{}", tls.domain())));
        let fix = "point edge.tls_certificate and edge.tls_key at a current wildcard certificate and its key".into();
        let served = served.map(Option::unwrap_or_default).map_err(|it| Error::Host { problem: it.to_string(), fix });
        checks.push(Check::needed("tls", served));
    }

    if output::wants_json(false) {
        output::print_json(&checks)?;
    } else {
        let verdict = |check: &Check| match (check.ok, check.needed) {
            (true, _) => "ok",
            (false, true) => "MISSING",
            (false, false) => "warning",
        };
        let row = |check: &Check| [check.check.clone(), verdict(check).into(), check.detail.clone()];
        output::print_table(["CHECK", "RESULT", "DETAIL"], checks.iter().map(row))?;
        let fixes: String =
            checks.iter().filter_map(|it| Some(format!("  {}: {}\n", it.check, it.fix.as_ref()?))).collect();
        if !fixes.is_empty() {
            output::print(&format!("\nTo fix:\n{fixes}"))?;
        }
    }
    Ok(if checks.iter().all(|check| check.ok || !check.needed) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
