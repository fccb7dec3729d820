//! A disk as a ublk block device. Each has a thread of its own, so a request that has to wait holds up no other VM.
//!
//! A device outlives its store. The kernel holds its requests, and gives the next store those that had no answer.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, mpsc},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use libublk::{
    BufDesc, UblkError, UblkFlags, UblkIORes,
    ctrl::{UblkCtrl, UblkCtrlBuilder},
    io::{BufDescList, UblkDev, UblkIOCtx, UblkQueue},
    sys,
};

use super::{UBLK_CONTROL, stalls::Stalls, wire::ExportId};
use crate::{
    Context, Error, files,
    layer::{BLOCK, Disk, Wait},
};

/// One queue is enough, since a VMM sends a disk's requests from one thread. Each place in it has a buffer that stays
/// in memory once it has been used, and one thread serves them in turn, so more would only cost memory.
const QUEUE_DEPTH: u16 = 4;
const MAX_REQUEST: u32 = 256 << 10;
const SECTOR: u64 = 512;
const RECOVERY_LIMIT: Duration = Duration::from_secs(120);
const RECOVERY_POLL: Duration = Duration::from_millis(20);
const RECOVERABLE: u64 = (sys::UBLK_F_USER_RECOVERY | sys::UBLK_F_USER_RECOVERY_REISSUE) as u64;

/// What a device serves.
#[derive(Clone)]
pub(super) struct Target {
    pub(super) export: ExportId,
    pub(super) disk: Arc<Disk>,
    pub(super) stalls: Arc<Stalls>,
}

/// A block device, until this is dropped. Dropping waits until nobody has it open.
pub(super) struct Device {
    pub(super) number: u32,
    remove: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

impl Device {
    /// Adds a device, marked with `tag`.
    pub(super) fn add(target: Target, tag: u64) -> Result<Self, Error> {
        let (announce, announced) = mpsc::channel();
        let (remove, removal) = mpsc::channel();
        let thread = spawn(move || {
            let control = options().ctrl_target_flags(tag).dev_flags(UblkFlags::UBLK_DEV_F_ADD_DEV).build();
            if let Err(error) = control.and_then(|control| run(&control, target, announce.clone(), removal)) {
                let _ = announce.send(Err(error));
            }
        })?;
        let number = announced.recv().map_err(failure)?.map_err(failure)?;
        Ok(Self { number, remove: Some((remove, thread)) })
    }

    /// Takes over the device that a dead store has left. It returns at once, since some kernels take seconds to notice
    /// that death.
    pub(super) fn recover(target: Target, number: u32) -> Result<Self, Error> {
        let (remove, removal) = mpsc::channel();
        let thread = spawn(move || {
            let id = number.cast_signed();
            let served = UblkCtrl::new_simple(id).and_then(|control| {
                start_recovery(&control)?;
                let recovering = options().id(id).dev_flags(UblkFlags::UBLK_DEV_F_RECOVER_DEV).build()?;
                run(&recovering, target, mpsc::channel().0, removal)
            });
            if let Err(error) = served {
                tracing::error!("cannot take /dev/ublkb{number} over, so its guest's disk fails: {error}");
            }
            // The library deletes only a device that it has added.
            let _ = UblkCtrl::new_simple(id).and_then(|control| control.del_dev());
        })?;
        Ok(Self { number, remove: Some((remove, thread)) })
    }

    pub(super) fn path(&self) -> PathBuf {
        format!("/dev/ublkb{}", self.number).into()
    }
}

/// The library keeps a device's control ring in the thread that made it.
fn spawn(work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>, Error> {
    thread::Builder::new().name("ublk".into()).spawn(work).context("start a thread for", UBLK_CONTROL)
}

fn options() -> UblkCtrlBuilder<'static> {
    let builder = UblkCtrlBuilder::default().name("hotbed").nr_queues(1).depth(QUEUE_DEPTH);
    builder.io_buf_bytes(MAX_REQUEST).ctrl_flags(RECOVERABLE)
}

/// The device is busy until the kernel has cleaned up after the dead store.
fn start_recovery(control: &UblkCtrl) -> Result<(), UblkError> {
    let deadline = Instant::now() + RECOVERY_LIMIT;
    loop {
        let errno = match control.start_user_recover() {
            Ok(0..) => return Ok(()),
            Ok(errno) | Err(UblkError::UringIOError(errno) | UblkError::OtherError(errno)) => errno,
            Err(other) => return Err(other),
        };
        if errno != -libc::EBUSY || Instant::now() > deadline {
            return Err(UblkError::OtherError(errno));
        }
        thread::sleep(RECOVERY_POLL);
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        if let Some((remove, thread)) = self.remove.take() {
            drop(remove);
            let _ = thread.join();
        }
    }
}

fn failure(error: impl std::fmt::Display) -> Error {
    Error::Store(format!("cannot add a ublk device: {error}"))
}

fn run(
    control: &UblkCtrl,
    target: Target,
    announce: mpsc::Sender<Result<u32, UblkError>>,
    removal: mpsc::Receiver<()>,
) -> Result<(), UblkError> {
    let (size, removal) = (target.disk.size(), parking_lot::Mutex::new(removal));
    let describe = |device: &mut UblkDev| {
        device.set_default_params(size);
        let parameters = &mut device.tgt.params;
        // A write is as stable as it will get once it is answered, so there is no cache for the kernel to flush.
        parameters.basic.attrs = 0;
        parameters.types |= sys::UBLK_PARAM_TYPE_DISCARD;
        parameters.discard.discard_granularity = BLOCK as u32;
        parameters.discard.max_discard_sectors = 1 << 21;
        parameters.discard.max_write_zeroes_sectors = 1 << 21;
        parameters.discard.max_discard_segments = 1;
        Ok(())
    };
    let serve = move |queue: u16, device: &UblkDev| {
        if let Err(error) = serve_queue(&target, queue, device) {
            tracing::error!("a ublk queue failed: {error}");
        }
    };
    control.run_target(describe, serve, move |control: &UblkCtrl| {
        let _ = announce.send(Ok(control.dev_info().dev_id));
        let _ = removal.lock().recv();
        let _ = control.kill_dev();
    })?;
    // The library's record goes first: once the device is deleted, another one may take its number.
    let _ = std::fs::remove_file(control.run_path());
    Ok(())
}

fn serve_queue(target: &Target, queue: u16, device: &UblkDev) -> Result<(), UblkError> {
    let mut buffers = device.alloc_queue_io_bufs();
    let queue = UblkQueue::new(queue, device)?.submit_fetch_commands_unified(BufDescList::Slices(Some(&buffers)))?;
    queue.wait_and_handle_io(|queue: &UblkQueue, tag: u16, _: &UblkIOCtx| {
        let buffer = buffers[usize::from(tag)].as_mut_slice();
        let result = target.carry_out(queue.get_iod(tag), buffer).unwrap_or_else(|error| -super::report(&error));
        if let Err(error) = queue.complete_io_cmd_unified(tag, BufDesc::Slice(buffer), Ok(UblkIORes::Result(result))) {
            tracing::error!("cannot answer a ublk request: {error}");
        }
    });
    Ok(())
}

impl Target {
    /// The number of bytes moved, or a negative error number.
    fn carry_out(&self, request: &sys::ublksrv_io_desc, buffer: &mut [u8]) -> Result<i32, Error> {
        let (offset, len) = (request.start_sector * SECTOR, u64::from(request.nr_sectors) * SECTOR);
        let (operation, bytes) = match request.op_flags & 0xff {
            sys::UBLK_IO_OP_READ => (Operation::Read, &mut buffer[..len as usize]),
            sys::UBLK_IO_OP_WRITE => (Operation::Write, &mut buffer[..len as usize]),
            sys::UBLK_IO_OP_DISCARD | sys::UBLK_IO_OP_WRITE_ZEROES => (Operation::Zero(len), &mut buffer[..0]),
            sys::UBLK_IO_OP_FLUSH => return Ok(0),
            _ => return Ok(-libc::EOPNOTSUPP),
        };
        match operation.apply(&self.disk, bytes, offset, Wait::No) {
            Err(error) if error.is_transient() => {
                let (disk, given) = (self.disk.clone(), bytes.to_vec());
                let attempt = move || {
                    let mut bytes = given.clone();
                    operation.apply(&disk, &mut bytes, offset, Wait::Yes).map(|()| bytes)
                };
                bytes.copy_from_slice(&self.stalls.runtime.block_on(self.stalls.retry(
                    self.export,
                    || true,
                    attempt,
                ))?);
            }
            outcome => outcome?,
        }
        Ok(bytes.len() as i32)
    }
}

#[derive(Clone, Copy)]
enum Operation {
    Read,
    Write,
    /// Of this many bytes.
    Zero(u64),
}

impl Operation {
    fn apply(self, disk: &Disk, bytes: &mut [u8], offset: u64, wait: Wait) -> Result<(), Error> {
        match self {
            Self::Read => disk.read(bytes, offset, wait),
            Self::Write => disk.write(bytes, offset, wait),
            Self::Zero(len) => disk.clear(offset, len, wait),
        }
    }
}

/// Deletes the devices that are marked with `tag`, but those whose numbers are in `kept`.
pub(super) fn remove_devices(tag: u64, kept: &[u32]) -> Result<(), Error> {
    for path in files::entries(Path::new("/sys/class/ublk-char"))? {
        let number = path.file_name().and_then(|name| name.to_str()?.strip_prefix("ublkc")?.parse().ok());
        let unwanted = number.filter(|number| !kept.contains(number));
        let control = unwanted.and_then(|number: u32| UblkCtrl::new_simple(number.cast_signed()).ok());
        if let Some(control) = control.filter(|control| control.dev_info().ublksrv_flags == tag) {
            control.del_dev().map_err(|error| Error::Store(format!("cannot delete {}: {error}", path.display())))?;
        }
    }
    Ok(())
}
