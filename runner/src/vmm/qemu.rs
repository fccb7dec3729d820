//! QEMU's `microvm` under software emulation, for hosts with no usable KVM.

mod balloon;
mod memory;
mod qmp;
mod root;

use std::{
    fs::File,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use async_trait::async_trait;
use hotbed_images::{Context, files};
use hotbed_protocol::node::Resources;
use rustix::{
    fs::{MemfdFlags, memfd_create},
    process::Pid,
};
use serde_json::json;

use self::qmp::Qmp;
use super::{
    Dump, DumpTo, INITRAMFS, KERNEL, KERNEL_ARGUMENTS, MEMORY, Machine, Origin, STATE, Spec, Version, Vmm, disk_names,
    guest_mac,
    jail::{self, Output, STAGING},
};
use crate::{
    confine::DiskRate,
    error::{Error, blocking},
    net::TAP,
    process::{Program, SOCKET_FD},
};

pub(crate) const OLDEST: Version = Version(6, 2, 0);
const SOCKET: &str = "qmp.sock";
/// Its buffer of translated code grows to 1 GiB before it is emptied, and has tables beside it.
const TRANSLATION_MIB: u32 = 1024 + 192;

pub(crate) struct Qemu {
    /// With its links resolved, since the jail has none.
    pub(crate) program: PathBuf,
    pub(crate) version: Version,
}

#[async_trait]
impl Vmm for Qemu {
    fn name(&self) -> &'static str {
        "qemu"
    }

    fn version(&self) -> Version {
        self.version
    }

    fn devices(&self) -> u32 {
        2
    }

    fn reports_free_pages(&self) -> bool {
        true
    }

    fn extra_memory_mib(&self) -> u32 {
        TRANSLATION_MIB
    }

    fn program(&self, spec: &Spec) -> Result<Program, Error> {
        let (dir, memory_mib) = (&spec.dir, spec.resources.memory_mib);
        let mut qemu = Program::new(&self.program);
        qemu.jail = Some((root::lay_out(&self.program, spec)?, spec.uid));
        // QEMU inherits a socket that listens already, so there is nothing to wait for before connecting.
        qemu.socket = Some(files::listen(dir, SOCKET).context("listen in", dir)?.into());
        qemu.args(["-name", spec.id.as_str(), "-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"]);
        qemu.args(["-chardev", &format!("socket,id=qmp,fd={SOCKET_FD},server=on,wait=off")]);
        qemu.args(["-mon", "chardev=qmp,mode=control", "-serial", "stdio"]);
        qemu.args(["-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"]);
        // The PIT is unused, and would wake QEMU all the time. The state that is saved has no description to look for.
        qemu.args(["-machine", "microvm,pit=off,suppress-vmdesc=on,memory-backend=ram"]);
        // With a thread for each vCPU, one can run stale code that another is patching, and the guest's kernel panics.
        qemu.args(["-accel", "tcg,thread=single", "-cpu", "max"]);
        qemu.args(["-smp", &spec.resources.vcpus.to_string(), "-m", &format!("{memory_mib}M")]);
        qemu.args(["-object", &format!("memory-backend-file,id=ram,size={memory_mib}M,mem-path={MEMORY},share=off")]);
        // The state that is saved has no section for the machine's configuration.
        qemu.args(["-global", "migration.send-configuration=off", "-global", "virtio-mmio.force-legacy=false"]);
        for (disk, path) in spec.disks.iter().enumerate() {
            let (driver, (file, drive)) =
                (if path.starts_with("/dev") { "host_device" } else { "file" }, disk_names(disk));
            qemu.args(["-blockdev", &format!("{driver},node-name={drive},filename={file},discard=unmap,locking=off")]);
            // A full host disk fails the guest's write. By default it would pause the VM, and nobody would continue it.
            qemu.args(["-device", &format!("virtio-blk-device,id={file},drive={drive},werror=report")]);
        }
        qemu.args(["-netdev", &format!("tap,id=net,ifname={TAP},script=no,downscript=no")]);
        qemu.args(["-device", &format!("virtio-net-device,netdev=net,mac={}", guest_mac())]);
        qemu.args(["-device", balloon::DEVICE]);
        match &spec.origin {
            Origin::Boot(boot) => {
                let arguments = format!("{} {}", kernel_arguments(self.version), boot.arguments);
                qemu.args(["-kernel", KERNEL, "-initrd", INITRAMFS, "-append", &arguments])
            }
            Origin::Restore { .. } => qemu.args(["-S", "-incoming", "defer"]),
        }
        Ok(qemu)
    }

    async fn attach(&self, spec: &Spec, pid: Pid) -> Result<Box<dyn Machine>, Error> {
        let mut machine = QemuMachine::connect(&spec.dir, pid, spec.uid, spec.resources).await?;
        if let (Origin::Restore { state, .. }, qmp) = (&spec.origin, &mut machine.qmp) {
            qmp.send_bytes(STATE, state).await?;
            qmp.call("migrate-incoming", json!({"uri": format!("fd:{STATE}")})).await?;
            while qmp.call("query-status", json!({})).await?["status"] == "inmigrate" {
                tokio::time::sleep(Duration::from_micros(500)).await;
            }
        }
        Ok(Box::new(machine))
    }

    async fn adopt(&self, dir: &Path, pid: Pid, uid: u32, resources: Resources) -> Result<Box<dyn Machine>, Error> {
        Ok(Box::new(QemuMachine::connect(dir, pid, uid, resources).await?))
    }
}

struct QemuMachine {
    qmp: Qmp,
    pid: Pid,
    uid: u32,
    dir: PathBuf,
    memory_size: u64,
}

impl QemuMachine {
    async fn connect(dir: &Path, pid: Pid, uid: u32, resources: Resources) -> Result<Self, Error> {
        let qmp = Qmp::connect(files::connect(dir, SOCKET).context("reach QEMU in", dir)?).await?;
        Ok(Self { qmp, pid, uid, dir: dir.to_owned(), memory_size: u64::from(resources.memory_mib) << 20 })
    }
}

#[async_trait]
impl Machine for QemuMachine {
    async fn pause(&mut self) -> Result<(), Error> {
        self.qmp.call("stop", json!({})).await.map(drop)
    }

    async fn resume(&mut self) -> Result<(), Error> {
        self.qmp.call("cont", json!({})).await.map(drop)
    }

    async fn limit_disk(&mut self, disk: usize, rate: DiskRate) -> Result<(), Error> {
        // A throttling node in the disk's graph would also count each discarded byte as written.
        let limits = json!({
            "id": disk_names(disk).0, "bps": rate.bytes, "iops": rate.operations,
            "bps_rd": 0, "bps_wr": 0, "iops_rd": 0, "iops_wr": 0,
        });
        self.qmp.call("block_set_io_throttle", limits).await.map(drop)
    }

    async fn set_balloon(&mut self, mib: u32) -> Result<(), Error> {
        self.resize_balloon(mib).await
    }

    async fn balloon(&mut self) -> Result<u32, Error> {
        self.balloon_size().await
    }

    fn forgets_what_it_dumps(&self) -> bool {
        false
    }

    fn writes_its_dumps(&self) -> bool {
        false
    }

    async fn dump(&mut self, to: DumpTo, _whole: bool) -> Result<Dump, Error> {
        let (pid, size, dir) = (self.pid, self.memory_size, self.dir.clone());
        let pages = blocking(move || {
            let created = match to {
                DumpTo::Memory => {
                    memfd_create(MEMORY, MemfdFlags::CLOEXEC).map(|file| (file.into(), None)).map_err(Into::into)
                }
                DumpTo::Disk => tempfile::NamedTempFile::new_in(&dir)
                    .map(|file| file.into_parts())
                    .map(|(file, name)| (file, Some(name))),
            };
            let copied = created.and_then(|out: (File, _)| {
                memory::copy_changed_pages(pid, &jail::root_of(pid).join(MEMORY), size, &out.0).map(|()| out)
            });
            copied.context("write the guest's memory in", &dir)
        });
        let state = async {
            let name = format!("{STAGING}/{STATE}");
            let output = Output::create(jail::root_of(pid).join(&name), self.uid)?;
            // Despite its name, this is the one command that saves the devices and leaves the RAM out.
            self.qmp.call("xen-save-devices-state", json!({"filename": name, "live": false})).await?;
            Ok(output.read_state()?)
        };
        // A stopped machine's devices write nothing to its memory, so the two can go side by side.
        let (state, pages): (Result<_, Error>, _) = tokio::join!(state, pages);
        let (memory, _name) = pages?;
        Ok(Dump { state: state?, memory, _name })
    }
}

/// Without `norandmaps`, code lands at a new address in every process and has to be translated again. The guest cannot
/// measure its TSC under emulation, and there is no real speculation to mitigate.
fn kernel_arguments(qemu: Version) -> String {
    let tsc_khz = host_tsc_khz();
    // QEMU 7.2 can leave garbage in the flags after `cmpxchg16b`, and the kernel's allocator then double-faults.
    let no_cx16 = if qemu < Version(8, 0, 0) { "clearcpuid=cx16" } else { "" };
    format!(
        "{KERNEL_ARGUMENTS} reboot=t norandmaps mitigations=off no_timer_check tsc=reliable tsc_early_khz={tsc_khz} \
         {no_cx16}"
    )
}

/// An emulated guest reads the host's own TSC.
fn host_tsc_khz() -> u128 {
    // Of several readings, the one that was least interrupted.
    let reading = || {
        let attempt = |_| {
            let before = Instant::now();
            // SAFETY: every x86-64 CPU has the instruction, and it touches no memory.
            let ticks = unsafe { std::arch::x86_64::_rdtsc() };
            (before.elapsed(), before, ticks)
        };
        (1..16).map(attempt).fold(attempt(0), Ord::min)
    };
    let (_, start, start_ticks) = reading();
    std::thread::sleep(Duration::from_millis(100));
    let (_, end, end_ticks) = reading();
    u128::from(end_ticks - start_ticks) * 1_000_000 / (end - start).as_nanos()
}
