//! A disk as a ublk block device. Each has a thread of its own, so a request that waits for the network holds up no
//! other VM.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, mpsc},
    thread::{self, JoinHandle},
};

use libublk::{
    BufDesc, UblkError, UblkFlags, UblkIORes,
    ctrl::{UblkCtrl, UblkCtrlBuilder},
    io::{BufDescList, UblkDev, UblkIOCtx, UblkQueue},
    sys,
};

use super::UBLK_CONTROL;
use crate::{
    Context, Error, files,
    layer::{BLOCK, Disk},
};

/// One queue is enough, since a VMM sends a disk's requests from one thread. Each place in it has a buffer that stays
/// in memory once it has been used, and one thread serves them in turn, so more would only cost memory.
const QUEUE_DEPTH: u16 = 4;
const MAX_REQUEST: u32 = 256 << 10;
const SECTOR: u64 = 512;

/// A block device, until this is dropped. Dropping waits until nobody has it open.
pub(super) struct Device {
    number: u32,
    remove: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

impl Device {
    /// Adds a device that serves `disk`, marked with `tag`.
    pub(super) fn add(disk: Arc<Disk>, tag: u64) -> Result<Self, Error> {
        let (announce, announced) = mpsc::channel();
        let (remove, removal) = mpsc::channel();
        // The library keeps a device's control ring in the thread that added it.
        let thread = thread::Builder::new().name("ublk".into()).spawn(move || {
            if let Err(error) = run(disk, tag, announce.clone(), removal) {
                let _ = announce.send(Err(error));
            }
        });
        let thread = thread.context("start a thread for", UBLK_CONTROL)?;
        let number = announced.recv().map_err(failure)?.map_err(failure)?;
        Ok(Self { number, remove: Some((remove, thread)) })
    }

    pub(super) fn path(&self) -> PathBuf {
        format!("/dev/ublkb{}", self.number).into()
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
    disk: Arc<Disk>,
    tag: u64,
    announce: mpsc::Sender<Result<u32, UblkError>>,
    removal: mpsc::Receiver<()>,
) -> Result<(), UblkError> {
    let control = UblkCtrlBuilder::default()
        .name("hotbed")
        .nr_queues(1)
        .depth(QUEUE_DEPTH)
        .io_buf_bytes(MAX_REQUEST)
        .ctrl_target_flags(tag)
        .dev_flags(UblkFlags::UBLK_DEV_F_ADD_DEV)
        .build()?;
    let (size, removal) = (disk.size(), parking_lot::Mutex::new(removal));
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
        if let Err(error) = serve_queue(&disk, queue, device) {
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

fn serve_queue(disk: &Disk, queue: u16, device: &UblkDev) -> Result<(), UblkError> {
    let mut buffers = device.alloc_queue_io_bufs();
    let queue = UblkQueue::new(queue, device)?.submit_fetch_commands_unified(BufDescList::Slices(Some(&buffers)))?;
    queue.wait_and_handle_io(|queue: &UblkQueue, tag: u16, _: &UblkIOCtx| {
        let buffer = buffers[usize::from(tag)].as_mut_slice();
        let result = carry_out(disk, queue.get_iod(tag), buffer).unwrap_or_else(|error| -super::report(&error));
        if let Err(error) = queue.complete_io_cmd_unified(tag, BufDesc::Slice(buffer), Ok(UblkIORes::Result(result))) {
            tracing::error!("cannot answer a ublk request: {error}");
        }
    });
    Ok(())
}

/// The number of bytes moved, or a negative error number.
fn carry_out(disk: &Disk, request: &sys::ublksrv_io_desc, buffer: &mut [u8]) -> Result<i32, Error> {
    let (offset, len) = (request.start_sector * SECTOR, u64::from(request.nr_sectors) * SECTOR);
    match request.op_flags & 0xff {
        sys::UBLK_IO_OP_READ => disk.read_at(&mut buffer[..len as usize], offset).map(|()| len as i32),
        sys::UBLK_IO_OP_WRITE => disk.write_at(&buffer[..len as usize], offset).map(|()| len as i32),
        sys::UBLK_IO_OP_DISCARD | sys::UBLK_IO_OP_WRITE_ZEROES => disk.zero(offset, len).map(|()| 0),
        sys::UBLK_IO_OP_FLUSH => Ok(0),
        _ => Ok(-libc::EOPNOTSUPP),
    }
}

/// Deletes the devices that are marked with `tag`.
pub(super) fn remove_devices(tag: u64) -> Result<(), Error> {
    for path in files::entries(Path::new("/sys/class/ublk-char"))? {
        let number = path.file_name().and_then(|name| name.to_str()?.strip_prefix("ublkc")?.parse().ok());
        let control = number.and_then(|number| UblkCtrl::new_simple(number).ok());
        if let Some(control) = control.filter(|control| control.dev_info().ublksrv_flags == tag) {
            control.del_dev().map_err(|error| Error::Store(format!("cannot delete {}: {error}", path.display())))?;
        }
    }
    Ok(())
}
