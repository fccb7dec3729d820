//! Firecracker, under its jailer.

mod api;
mod jail;
pub(crate) mod release;

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use async_trait::async_trait;
use hotbed_images::Context;
use http::Method;
use rustix::process::Pid;
use serde_json::json;

use self::{api::Api, jail::Jail};
use super::{DISK, INITRAMFS, KERNEL, KERNEL_ARGUMENTS, MEMORY, Machine, Origin, STATE, Spec, Version, Vmm, guest_mac};
use crate::{error::Error, net::TAP};

pub(crate) const OLDEST: Version = Version(1, 12, 0);
const SOCKET: &str = "api.sock";
const NEW_STATE: &str = "state.new";
const NEW_MEMORY: &str = "memory.new";

/// What differs between the releases.
#[derive(Debug, Clone, Copy)]
struct Abilities {
    /// The field that turns on dirty tracking when a snapshot is loaded.
    tracking_field: &'static str,
    /// The largest guest whose diff is right, in MiB. A larger one is captured whole.
    largest_diff_mib: u32,
}

impl Abilities {
    fn of(version: Version) -> Self {
        Self {
            tracking_field: if version >= Version(1, 13, 0) { "track_dirty_pages" } else { "enable_diff_snapshots" },
            largest_diff_mib: if version >= Version(1, 15, 0) { u32::MAX } else { 3 << 10 },
        }
    }
}

pub(crate) struct Firecracker {
    /// With its links resolved, as the jailer would.
    pub(crate) program: PathBuf,
    pub(crate) jailer: PathBuf,
    pub(crate) version: Version,
    pub(crate) uid: u32,
}

impl Firecracker {
    fn jail(&self, spec: &Spec) -> Jail {
        let name = self.program.file_name().unwrap_or_default();
        Jail { root: spec.dir.join(name).join(spec.id.as_str()).join("root"), uid: self.uid }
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
        1
    }

    fn command(&self, spec: &Spec) -> Result<Command, Error> {
        let jail = self.jail(spec);
        jail.enter_mount_namespace()?;
        jail.share(&spec.disk, DISK)?;
        match &spec.origin {
            Origin::Boot(boot) => {
                jail.write(KERNEL, &boot.kernel)?;
                jail.write(INITRAMFS, &boot.initramfs)?;
            }
            Origin::Restore { snapshot, memory } => {
                jail.write(STATE, &snapshot.state)?;
                jail.share(memory, MEMORY)?;
            }
        }
        let (mut command, uid) = (Command::new(&self.jailer), self.uid.to_string());
        command.args(["--id", spec.id.as_str(), "--uid", &uid, "--gid", &uid]);
        command.arg("--exec-file").arg(&self.program).arg("--chroot-base-dir").arg(&spec.dir);
        command.args(["--", "--api-sock", SOCKET, "--level", "Warn"]).stdin(Stdio::null());
        Ok(command)
    }

    async fn attach(&self, spec: &Spec, _: Pid) -> Result<Box<dyn Machine>, Error> {
        let (jail, abilities) = (self.jail(spec), Abilities::of(self.version));
        let mut api = Api::connect(&jail.root, SOCKET).await?;
        let requests = match &spec.origin {
            Origin::Boot(_) => vec![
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
                        "boot_args": format!("{KERNEL_ARGUMENTS} reboot=k"),
                    }),
                ),
                // Without `Writeback`, a guest's fsync never reaches the store.
                (
                    "/drives/root",
                    json!({
                        "drive_id": "root",
                        "path_on_host": DISK,
                        "is_root_device": false,
                        "is_read_only": false,
                        "cache_type": "Writeback",
                    }),
                ),
                ("/network-interfaces/net", json!({"iface_id": "net", "host_dev_name": TAP, "guest_mac": guest_mac()})),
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
        for (path, body) in requests {
            api.call(Method::PUT, path, &body).await?;
        }
        Ok(Box::new(FirecrackerMachine { api, jail, diffs: spec.resources.memory_mib <= abilities.largest_diff_mib }))
    }
}

struct FirecrackerMachine {
    api: Api,
    jail: Jail,
    diffs: bool,
}

#[async_trait]
impl Machine for FirecrackerMachine {
    async fn pause(&mut self) -> Result<(), Error> {
        self.api.call(Method::PATCH, "/vm", &json!({"state": "Paused"})).await
    }

    async fn resume(&mut self) -> Result<(), Error> {
        self.api.call(Method::PATCH, "/vm", &json!({"state": "Resumed"})).await
    }

    async fn capture(&mut self, memory: &Path) -> Result<Vec<u8>, Error> {
        // A diff clears the record of dirty pages, so only the first one holds all that changed since the start.
        let kind = if std::mem::take(&mut self.diffs) { "Diff" } else { "Full" };
        let request = json!({"snapshot_type": kind, "snapshot_path": NEW_STATE, "mem_file_path": NEW_MEMORY});
        self.api.call(Method::PUT, "/snapshot/create", &request).await?;
        self.jail.take(NEW_MEMORY, memory)?;
        let state = self.jail.root.with_file_name(NEW_STATE);
        self.jail.take(NEW_STATE, &state)?;
        Ok(fs::read(&state).context("read", &state)?)
    }
}
