//! Firecracker, under its jailer.

mod api;
mod balloon;
pub(crate) mod cpu;
pub(crate) mod release;

use std::{
    ffi::OsStr,
    path::{Path, PathBuf},
};

use async_trait::async_trait;
use hotbed_images::{Context, files};
use hotbed_protocol::node::Resources;
use http::Method;
use rustix::process::Pid;
use serde_json::json;

use self::{api::Api, cpu::CpuTemplate};
use super::{
    Dump, DumpTo, INITRAMFS, KERNEL, KERNEL_ARGUMENTS, MEMORY, Machine, Origin, STATE, Spec, Version, Vmm, disk_names,
    guest_mac,
    jail::{self, Access, Jail, MAX_STATE, Output, STAGING},
};
use crate::{
    confine::DiskRate,
    error::{Error, blocking},
    net::TAP,
    process::Program,
};

pub(crate) const OLDEST: Version = Version(1, 12, 0);
const SOCKET: &str = "api.sock";
const NEW_STATE: &str = "state.new";
const NEW_MEMORY: &str = "memory.new";
/// Before this release, the diff of a guest above [`SMALL_GUEST_MIB`] is wrong.
const LARGE_DIFFS: Version = Version(1, 15, 0);
const SMALL_GUEST_MIB: u32 = 3 << 10;

/// What differs between the releases.
#[derive(Debug, Clone, Copy)]
struct Abilities {
    /// The field that turns on dirty tracking when a snapshot is loaded.
    tracking_field: &'static str,
    /// The largest guest that can be captured, in MiB.
    largest_guest_mib: u32,
}

impl Abilities {
    fn of(version: Version) -> Self {
        Self {
            tracking_field: if version >= Version(1, 13, 0) { "track_dirty_pages" } else { "enable_diff_snapshots" },
            largest_guest_mib: if version >= LARGE_DIFFS { u32::MAX } else { SMALL_GUEST_MIB },
        }
    }
}

pub(crate) struct Firecracker {
    /// With its links resolved, as the jailer would.
    pub(crate) program: PathBuf,
    pub(crate) jailer: PathBuf,
    pub(crate) version: Version,
    pub(crate) cpu_template: Option<CpuTemplate>,
}

impl Firecracker {
    fn jail(&self, spec: &Spec) -> Jail {
        let name = self.program.file_name().unwrap_or_default();
        Jail { root: spec.dir.join(name).join(spec.id.as_str()).join("root"), uid: spec.uid }
    }
}

#[async_trait]
impl Vmm for Firecracker {
    fn name(&self) -> &'static str {
        "firecracker"
    }

    fn version(&self) -> Version {
        self.version
    }

    fn devices(&self) -> u32 {
        2
    }

    fn reports_free_pages(&self) -> bool {
        balloon::reports_free_pages(self.version)
    }

    fn extra_memory_mib(&self) -> u32 {
        0
    }

    fn program(&self, spec: &Spec) -> Result<Program, Error> {
        let (jail, memory_mib) = (self.jail(spec), spec.resources.memory_mib);
        if memory_mib > Abilities::of(self.version).largest_guest_mib {
            return Err(Error::Unsupported(format!(
                "a guest of {memory_mib} MiB needs Firecracker {LARGE_DIFFS} or later: {} corrupts the snapshots of \
                 guests above {SMALL_GUEST_MIB} MiB",
                self.version
            )));
        }
        jail.enter_mount_namespace()?;
        jail.mount_memory(STAGING, (u64::from(memory_mib) << 20) + MAX_STATE)?;
        spec.disks
            .iter()
            .enumerate()
            .try_for_each(|(disk, path)| jail.share(path, disk_names(disk).0, Access::Write))?;
        match &spec.origin {
            Origin::Boot(boot) => {
                jail.write(KERNEL, &boot.kernel)?;
                jail.write(INITRAMFS, &boot.initramfs)?;
            }
            Origin::Restore { state, memory } => {
                jail.write(STATE, state)?;
                // Other VMs map the same cached pages, which a write would change before the store could refuse it.
                jail.share(memory, MEMORY, Access::Read)?;
            }
        }
        // The VMM inherits this. Where a balloon has been, guest RAM is anonymous, and one touched page would cost 2 MiB.
        let _ = rustix::thread::disable_transparent_huge_pages(true);
        let (mut jailer, uid) = (Program::new(&self.jailer), spec.uid.to_string());
        jailer.args(["--id", spec.id.as_str(), "--uid", &uid, "--gid", &uid]);
        jailer.args([
            OsStr::new("--exec-file"),
            self.program.as_ref(),
            "--chroot-base-dir".as_ref(),
            spec.dir.as_ref(),
        ]);
        jailer.args(["--", "--api-sock", SOCKET, "--level", "Warn"]);
        Ok(jailer)
    }

    async fn attach(&self, spec: &Spec, pid: Pid) -> Result<Box<dyn Machine>, Error> {
        let (jail, abilities) = (self.jail(spec), Abilities::of(self.version));
        let mut api = Api::connect(&jail.root, SOCKET).await?;
        let root = jail.root.clone();
        blocking(move || jail::seal(&root).context("seal", &root)).await?;
        for (file, drive) in (0..spec.disks.len()).map(disk_names).filter(|_| matches!(spec.origin, Origin::Boot(_))) {
            // Without `Writeback`, a guest's fsync never reaches the store.
            let body = json!({
                "drive_id": drive,
                "path_on_host": file,
                "is_root_device": false,
                "is_read_only": false,
                "cache_type": "Writeback",
            });
            api.call(Method::PUT, &format!("/drives/{drive}"), &body).await?;
        }
        let mut requests = match &spec.origin {
            Origin::Boot(boot) => vec![
                (
                    "/machine-config",
                    json!({
                        "vcpu_count": spec.resources.vcpus,
                        "mem_size_mib": spec.resources.memory_mib,
                        "track_dirty_pages": true,
                    }),
                ),
                (
                    "/boot-source",
                    json!({
                        "kernel_image_path": KERNEL,
                        "initrd_path": INITRAMFS,
                        "boot_args": format!("{KERNEL_ARGUMENTS} reboot=k {}", boot.arguments),
                    }),
                ),
                ("/network-interfaces/net", json!({"iface_id": "net", "host_dev_name": TAP, "guest_mac": guest_mac()})),
                ("/balloon", balloon::device(self.version)),
                ("/actions", json!({"action_type": "InstanceStart"})),
            ],
            Origin::Restore { .. } => vec![(
                "/snapshot/load",
                json!({
                    "snapshot_path": STATE,
                    "mem_backend": {"backend_type": "File", "backend_path": MEMORY},
                    abilities.tracking_field: true,
                }),
            )],
        };
        // A snapshot carries the CPU that its guest booted with.
        match self.cpu_template.as_ref().filter(|_| matches!(spec.origin, Origin::Boot(_))) {
            Some(CpuTemplate::Static(name)) => requests[0].1["cpu_template"] = json!(name),
            Some(CpuTemplate::Custom(template)) => requests.insert(1, ("/cpu-config", template.clone())),
            None => {}
        }
        for (path, body) in requests {
            api.call(Method::PUT, path, &body).await?;
        }
        Ok(Box::new(FirecrackerMachine { api, root: jail.root, pid, uid: spec.uid }))
    }

    async fn adopt(&self, dir: &Path, pid: Pid, uid: u32, _: Resources) -> Result<Box<dyn Machine>, Error> {
        // The jail's folder is named after the program, which may have been another.
        let id = dir.file_name().unwrap_or_default();
        let root = files::entries(dir)?.iter().map(|program| program.join(id).join("root")).find(|root| root.is_dir());
        let root = root.ok_or(std::io::ErrorKind::NotFound).context("find the jail in", dir)?;
        // A dump that the earlier runner did not collect would hold on to its memory.
        files::remove(&jail::root_of(pid).join(STAGING).join(NEW_MEMORY))?;
        Ok(Box::new(FirecrackerMachine { api: Api::connect(&root, SOCKET).await?, root, pid, uid }))
    }
}

struct FirecrackerMachine {
    api: Api,
    /// The jail, as the host sees it.
    root: PathBuf,
    pid: Pid,
    uid: u32,
}

#[async_trait]
impl Machine for FirecrackerMachine {
    async fn pause(&mut self) -> Result<(), Error> {
        self.api.call(Method::PATCH, "/vm", &json!({"state": "Paused"})).await
    }

    async fn resume(&mut self) -> Result<(), Error> {
        self.api.call(Method::PATCH, "/vm", &json!({"state": "Resumed"})).await
    }

    async fn limit_disk(&mut self, disk: usize, rate: DiskRate) -> Result<(), Error> {
        // A bucket of no size turns the limit off.
        let [bandwidth, ops] = [rate.bytes, rate.operations].map(|size| json!({"size": size, "refill_time": 1000}));
        let (_, drive) = disk_names(disk);
        let body = json!({"drive_id": drive, "rate_limiter": {"bandwidth": bandwidth, "ops": ops}});
        self.api.call(Method::PATCH, &format!("/drives/{drive}"), &body).await
    }

    async fn set_balloon(&mut self, mib: u32) -> Result<(), Error> {
        self.resize_balloon(mib).await
    }

    async fn balloon(&mut self) -> Result<u32, Error> {
        self.balloon_size().await
    }

    fn forgets_what_it_dumps(&self) -> bool {
        true
    }

    fn writes_its_dumps(&self) -> bool {
        true
    }

    async fn dump(&mut self, to: DumpTo, whole: bool) -> Result<Dump, Error> {
        // Firecracker syncs both files while the guest waits, which costs nothing in the staging folder.
        let staging = jail::root_of(self.pid).join(STAGING);
        let (inside, outside) = if to == DumpTo::Memory { (STAGING, &staging) } else { (".", &self.root) };
        let state = Output::create(staging.join(NEW_STATE), self.uid)?;
        let memory = Output::create(outside.join(NEW_MEMORY), self.uid)?;
        let request = json!({
            "snapshot_type": if whole { "Full" } else { "Diff" },
            "snapshot_path": format!("{STAGING}/{NEW_STATE}"),
            "mem_file_path": format!("{inside}/{NEW_MEMORY}"),
        });
        self.api.call(Method::PUT, "/snapshot/create", &request).await?;
        let (memory, name) = memory.take()?;
        Ok(Dump { state: state.read_state()?, memory, _name: Some(name) })
    }
}
