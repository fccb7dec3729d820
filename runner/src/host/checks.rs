//! The findings of `hotbed doctor`. Nothing here changes the host, except that its kernel may load modules.

use std::path::Path;

use hotbed_images::{
    guest::Assets,
    store::{Transport, UBLK_CONTROL, kernel_resends_requests},
};
use rustix::fs::{StatVfsMountFlags, statvfs};
use serde::Serialize;

use super::{
    DEVICES, PINNED, UBLK_FIX, available_memory_mib, choose_emulation, choose_transport, find_firecracker, find_qemu,
    kvm, lacks, require_device, require_root,
};
use crate::{
    Error, GuestSettings, LimitSettings, NetworkSettings, Settings, base,
    confine::{self, CgroupChoice},
    error::describe,
    net::Uplink,
};

const DISK_NEEDED_GIB: u64 = 3;

/// One thing that a node needs or would like.
#[derive(Debug, Clone, Serialize)]
pub struct Check {
    /// What was looked at.
    pub check: String,
    /// Whether the host has it.
    pub ok: bool,
    /// Whether a node cannot run without it.
    pub needed: bool,
    /// What was found.
    pub detail: String,
    /// What to do, if anything.
    pub fix: Option<String>,
}

impl Check {
    /// The finding about something that a node cannot run without.
    pub fn needed(check: &str, outcome: Result<String, Error>) -> Self {
        let (ok, detail, fix) = match outcome {
            Ok(detail) => (true, detail, None),
            Err(Error::Host { problem, fix }) => (false, problem, Some(fix)),
            Err(other) => (false, describe(&other), Some("correct the setting or the file that is named".into())),
        };
        Self { check: check.into(), ok, needed: true, detail, fix }
    }

    fn wanted(check: &str, outcome: Result<String, Error>) -> Self {
        Self { needed: false, ..Self::needed(check, outcome) }
    }
}

/// Looks at everything that a runner with these settings would use.
pub fn checks(settings: &Settings, guest: &GuestSettings, data_dir: &Path) -> Vec<Check> {
    let cache = guest.assets_dir(data_dir);
    let mut checks = vec![Check::needed("privileges", require_root().map(|()| "root".into()))];
    for (path, module) in DEVICES {
        checks.push(Check::needed(module, require_device(path, module).map(|()| format!("{path} opens"))));
    }
    let kvm_fix = "guests are emulated without it; use bare metal, or an instance with nested virtualisation";
    checks.push(Check::wanted("kvm", kvm().map(|()| "usable".into()).map_err(|reason| lacks(reason, kvm_fix))));
    checks.push(Check::needed("vmm", vmm(settings, &cache, data_dir)));
    checks.push(match choose_transport(settings.disk_export, Path::new(UBLK_CONTROL).exists()) {
        Ok((Transport::Fuse, reason)) => {
            Check::wanted("ublk", Err(lacks(format!("disks use FUSE: {reason}"), UBLK_FIX)))
        }
        other => Check::needed("ublk", other.map(|(_, reason)| reason)),
    });
    checks.push(Check::wanted("store takeover", store_takeover(kernel_resends_requests())));
    let assets = guest.check().map_err(Error::Setting).and_then(|()| match Assets::find(&cache, &guest.recipe()) {
        Some(_) => Ok(format!("built, in {}", cache.display())),
        None => base::require_build_tools().map(|()| "will be built at the first start".into()),
    });
    checks.push(Check::needed("guest", assets));
    checks.push(Check::wanted("disk space", disk_space(data_dir)));
    let (available, wanted) =
        (available_memory_mib().unwrap_or(0), guest.memory_mib.saturating_add(settings.min_free_memory_mib));
    let detail = format!("{available} MiB available");
    let memory = if available >= wanted.into() {
        Ok(detail)
    } else {
        Err(lacks(detail, "add memory, or lower guest.memory_mib"))
    };
    checks.push(Check::wanted("memory", memory));
    checks
}

/// Looks at where the VMs' cgroups would be made.
pub fn cgroups(limits: &LimitSettings) -> Check {
    let outcome = limits.check().map_err(Error::Setting).and_then(|()| confine::check(limits));
    Check { needed: limits.cgroups == CgroupChoice::Required, ..Check::needed("cgroups", outcome) }
}

/// Tries the guests' ruleset in a network namespace that is made for this.
pub fn netfilter(network: &NetworkSettings) -> Check {
    let outcome = require_root().and_then(|()| Uplink::new(network));
    Check::needed("netfilter", outcome.map(|_| "takes the guests' rules".into()))
}

fn vmm(settings: &Settings, cache: &Path, data_dir: &Path) -> Result<String, Error> {
    if choose_emulation(settings.vmm, kvm())?.0 {
        return find_qemu(settings).map(|qemu| format!("qemu {}", qemu.version));
    }
    let forbidden = StatVfsMountFlags::NODEV | StatVfsMountFlags::NOEXEC;
    if filesystem(data_dir).is_some_and(|it| it.f_flag.intersects(forbidden)) {
        let problem = format!("{} is mounted nodev or noexec, which Firecracker's jail cannot be", data_dir.display());
        return Err(lacks(problem, "put data_dir on another filesystem"));
    }
    match settings.firecracker.clone().or(Some(PINNED.program(cache)).filter(|program| program.exists())) {
        Some(program) => find_firecracker(&program).map(|it| format!("firecracker {}", it.version)),
        None => Ok(format!("firecracker {} will be downloaded at the first start", PINNED.version)),
    }
}

fn store_takeover(kernel_resends: bool) -> Result<String, Error> {
    if kernel_resends {
        return Ok("guests only stall if the store dies".into());
    }
    let problem =
        "if the store dies with a FUSE request in hand, this kernel fails the request, and its VM may be lost";
    Err(lacks(problem, "use Linux 6.9 or later; other guests only stall, and an upgrade of the store is safe"))
}

fn disk_space(data_dir: &Path) -> Result<String, Error> {
    let free_gib = filesystem(data_dir).map_or(0, |it| it.f_bavail * it.f_frsize) >> 30;
    let detail = format!("{free_gib} GiB free for {}", data_dir.display());
    if free_gib >= DISK_NEEDED_GIB {
        Ok(detail)
    } else {
        Err(lacks(detail, format!("free {DISK_NEEDED_GIB} GiB, or move data_dir")))
    }
}

/// The filesystem that `path` is on, or would be.
fn filesystem(path: &Path) -> Option<rustix::fs::StatVfs> {
    path.ancestors().find_map(|path| statvfs(path).ok())
}
