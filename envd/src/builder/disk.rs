//! The builder's disk: growing its filesystem, and leaving it clean for the host to seal.

use std::{
    fs::{self, File},
    io::{self, Seek, SeekFrom},
    os::fd::AsRawFd,
};

use hotbed_protocol::{builder::Space, guest::ROOT_DEVICE};
use rustix::{
    fs::{fstatvfs, syncfs},
    mount::{FsPickFlags, MountFlags, fsconfig_reconfigure, fsconfig_set_flag, fsconfig_set_string, fspick, mount},
};

use crate::boot::{BootError, Step, wait_for};

const FIFREEZE: libc::c_ulong = 0xc004_5877;
const FITHAW: libc::c_ulong = 0xc004_5878;
const EXT4_IOC_RESIZE_FS: libc::c_ulong = 0x4008_6610;
const EXT4_IOC_CHECKPOINT: libc::c_ulong = 0x4004_662b;
const CHECKPOINT_AND_DISCARD: u64 = 1;

const MIB: u64 = 1 << 20;
/// One group of blocks.
const GROWTH: u64 = 128 * MIB;
/// What an entry may take beyond its bytes: the rest of a block, attributes, and its place in a folder.
const ENTRY_BYTES: u64 = 16 << 10;
/// Kept free for what is not counted, such as the parents that an archive leaves out.
const SPARE_BYTES: u64 = 16 * MIB;
const SPARE_INODES: u64 = 2048;
/// With less than this free, a failure is put down to the disk.
const FULL_BYTES: u64 = 4 * MIB;

pub(super) struct Disk {
    device: File,
    device_len: u64,
    root: File,
    is_frozen: bool,
    /// What can still be written without another look at the filesystem.
    credit: Usage,
}

#[derive(Default, Clone, Copy)]
struct Usage {
    size: u64,
    free: u64,
    free_inodes: u64,
}

impl Disk {
    pub(super) fn mount(at: &str) -> Result<Self, BootError> {
        wait_for(ROOT_DEVICE)?;
        let step = "mount the image's disk as ext4";
        fs::create_dir_all(at).step(step)?;
        // A builder that dies is never used again, so a step's `fsync` need not wait for the host. With `minixdf`,
        // the size that the filesystem reports includes its own tables.
        let options = c"noinit_itable,discard,barrier=0,noauto_da_alloc,minixdf";
        mount(ROOT_DEVICE, at, "ext4", MountFlags::NOATIME, options).step(step)?;
        let mut device = File::open(ROOT_DEVICE).step(step)?;
        let device_len = device.seek(SeekFrom::End(0)).step(step)?;
        Ok(Self { device, device_len, root: File::open(at).step(step)?, is_frozen: false, credit: Usage::default() })
    }

    pub(super) fn thaw(&mut self) -> Result<(), BootError> {
        if self.is_frozen {
            self.ask(FITHAW, 0).step("thaw the filesystem")?;
        }
        (self.is_frozen, self.credit) = (false, Usage::default());
        Ok(())
    }

    /// Writes everything out and marks the filesystem clean. Unlike unmounting, this keeps the cache.
    pub(super) fn freeze(&mut self) -> Result<Space, BootError> {
        let step = "write the filesystem out";
        syncfs(&self.root).step(step)?;
        // The journal's old records would be stored with the layer. Not every disk can discard, or has a journal.
        let _ = self.ask(EXT4_IOC_CHECKPOINT, CHECKPOINT_AND_DISCARD);
        self.ask(FIFREEZE, 0).step(step)?;
        self.is_frozen = true;
        self.device.sync_all().step(step)?;
        let usage = self.usage().step(step)?;
        let mib = |count: u64| u32::try_from(count).unwrap_or(u32::MAX);
        Ok(Space { size_mib: mib(usage.size.div_ceil(MIB)), free_mib: mib(usage.free / MIB) })
    }

    pub(super) fn is_full(&self) -> bool {
        self.usage().is_ok_and(|usage| usage.free < FULL_BYTES || usage.free_inodes == 0)
    }

    pub(super) fn grow(&self, mib: u32) -> io::Result<()> {
        let size = u64::from(mib) * MIB;
        if size > self.device_len {
            return Err(io::Error::other(format!("the disk has only {} MiB", self.device_len / MIB)));
        }
        if size > self.usage()?.size { self.resize(size) } else { Ok(()) }
    }

    /// Grows the filesystem for a file of `bytes`, as far as the disk allows.
    pub(super) fn make_room(&mut self, bytes: u64) -> io::Result<()> {
        let need = bytes.saturating_add(ENTRY_BYTES);
        let lack = |usage: Usage| match need.saturating_add(SPARE_BYTES).saturating_sub(usage.free) {
            0 => u64::from(usage.free_inodes < SPARE_INODES),
            lack => lack,
        };
        if lack(self.credit) > 0 {
            self.credit = self.usage()?;
            while lack(self.credit) > 0 {
                let before = self.credit.size;
                let size = (before + lack(self.credit).min(self.device_len)).next_multiple_of(GROWTH);
                if before < self.device_len {
                    self.resize(size.min(self.device_len))?;
                    self.credit = self.usage()?;
                }
                if self.credit.size == before {
                    break;
                }
            }
        }
        self.credit.free = self.credit.free.saturating_sub(need);
        self.credit.free_inodes = self.credit.free_inodes.saturating_sub(1);
        Ok(())
    }

    /// ext4 writes zeros over the new inode tables at once, unless it may do so later. So it may, for a moment.
    fn resize(&self, size: u64) -> io::Result<()> {
        let pick = || fspick(&self.root, "", FsPickFlags::FSPICK_EMPTY_PATH | FsPickFlags::FSPICK_CLOEXEC);
        let (before, after) = (pick()?, pick()?);
        fsconfig_set_string(&before, "init_itable", "1000")?;
        fsconfig_set_flag(&after, "noinit_itable")?;
        fsconfig_reconfigure(&before)?;
        let resized = self.ask(EXT4_IOC_RESIZE_FS, size / fstatvfs(&self.root)?.f_frsize);
        fsconfig_reconfigure(&after)?;
        resized
    }

    fn usage(&self) -> io::Result<Usage> {
        let stats = fstatvfs(&self.root)?;
        let bytes = |blocks: u64| blocks * stats.f_frsize;
        Ok(Usage { size: bytes(stats.f_blocks), free: bytes(stats.f_bavail), free_inodes: stats.f_ffree })
    }

    fn ask(&self, request: libc::c_ulong, mut argument: u64) -> io::Result<()> {
        // SAFETY: each of this file's requests uses at most eight bytes at its argument, which outlives the call.
        match unsafe { libc::ioctl(self.root.as_raw_fd(), request, &raw mut argument) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}
