//! envd as a builder: it changes its disk on the host's orders, and never makes that disk its own root.

mod archive;
mod copy;
mod disk;
mod layer;
mod lines;
mod prepare;
mod root;
mod run;
mod surroundings;
#[cfg(test)]
mod tests;
mod tools;
mod tree;
mod users;

use std::{
    convert::Infallible,
    fs,
    io::{self, BufRead, BufReader, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    os::{fd::AsRawFd, unix::fs::symlink},
    path::Path,
    sync::Arc,
    thread,
    time::Duration,
};

use hotbed_protocol::{
    builder::{KERNEL_ARGUMENT, Order, Space, Word},
    envd::RpcError,
    guest::{CONTROL_PORT, CONTROL_VERSION, GUEST_ADDR, HOST_ADDR, MAX_LINE, Reply, Request, TOOLKIT_DIR},
};
use parking_lot::Mutex;
use serde::Serialize;

use self::disk::Disk;
use crate::{
    boot::{self, BootError, Step},
    connections::LINK,
};

/// Where the disk is mounted.
const IMAGE_DIR: &str = "/image";
const BUFFER: usize = 512 << 10;
/// The most characters of a reason, which may quote a name of any length.
const MAX_REASON: usize = 2048;

/// Why an order was not carried out.
#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Step(#[from] BootError),
    #[error("the archive cannot be read: {0}")]
    Archive(io::Error),
    #[error("cannot write {name:?}: {cause}")]
    Entry { name: String, cause: io::Error },
    #[error("{0}")]
    Refused(String),
    #[error("the command {0}")]
    Command(run::Ending),
}

impl From<RpcError> for Failure {
    fn from(error: RpcError) -> Self {
        Self::Refused(error.message.replace("the sandbox", "the image"))
    }
}

/// Takes the lines of the build's log.
type Log<'a> = &'a mut (dyn FnMut(Vec<String>) -> io::Result<()> + Send);
/// Makes room for one more file, of this many bytes.
type Room<'a> = &'a mut (dyn FnMut(u64) -> io::Result<()> + Send);

/// Whether the kernel's command line asks for a builder. The kernel hands init no argument that has a dot in it.
pub(crate) fn is_wanted() -> Result<bool, BootError> {
    let line = fs::read_to_string("/proc/cmdline").step("read the kernel's command line")?;
    Ok(line.split_whitespace().any(|word| word == KERNEL_ARGUMENT))
}

pub(crate) fn serve() -> Result<Infallible, BootError> {
    boot::stay_in_initramfs()?;
    lend_modules().step("link the kernel's modules")?;
    let listener = listen().step("listen for the host")?;
    let disk = Arc::new(Mutex::new(None));
    loop {
        match listener.accept() {
            Ok((stream, peer)) if peer.ip() == HOST_ADDR => {
                let disk = disk.clone();
                // The host learns of a connection that broke, or that got no thread, by its end.
                let _ = thread::Builder::new().spawn(move || converse(&stream, &disk));
            }
            Ok(_) => {}
            Err(_) => thread::sleep(Duration::from_millis(50)),
        }
    }
}

/// The kernel looks for a module that a step needs in the initramfs.
fn lend_modules() -> io::Result<()> {
    for (folder, name, target) in [("/sbin", "modprobe", "busybox"), ("/lib", "modules", "modules")] {
        fs::create_dir_all(folder)?;
        symlink(format!("{IMAGE_DIR}{TOOLKIT_DIR}/{target}"), Path::new(folder).join(name))?;
    }
    Ok(())
}

fn listen() -> io::Result<TcpListener> {
    let listener = TcpListener::bind((GUEST_ADDR, CONTROL_PORT))?;
    let (name, len) = (LINK.as_ptr().cast(), LINK.len() as libc::socklen_t);
    // SAFETY: the pointer and the length describe `LINK`, which is static.
    match unsafe { libc::setsockopt(listener.as_raw_fd(), libc::SOL_SOCKET, libc::SO_BINDTODEVICE, name, len) } {
        0 => Ok(listener),
        _ => Err(io::Error::last_os_error()),
    }
}

fn converse(stream: &TcpStream, disk: &Mutex<Option<Disk>>) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let (mut input, mut line) = (BufReader::with_capacity(BUFFER, stream), Vec::new());
    loop {
        line.clear();
        if (&mut input).take(MAX_LINE as u64).read_until(b'\n', &mut line)? == 0 {
            return Ok(());
        }
        match serde_json::from_slice(&line) {
            Ok(Request::Ping) => send(stream, [Reply::Pong { version: CONTROL_VERSION }])?,
            _ => break,
        }
    }
    let mut log = |lines: Vec<String>| send(stream, lines.into_iter().map(Word::Output));
    let outcome = serde_json::from_slice(&line)
        .map_err(|error| format!("the order is not understood: {error}"))
        .and_then(|order| work(&mut disk.lock(), &order, &mut input, &mut log));
    send(stream, [outcome.map_or_else(|reason| Word::Failed(shorten(&reason)), Word::Done)])?;
    // Closing with input unread would reset the connection, and the answer might be lost.
    stream.shutdown(Shutdown::Write)?;
    io::copy(&mut input, &mut io::sink()).map(drop)
}

fn send(mut stream: &TcpStream, messages: impl IntoIterator<Item = impl Serialize>) -> io::Result<()> {
    let mut bytes = Vec::new();
    for message in messages {
        serde_json::to_writer(&mut bytes, &message)?;
        bytes.push(b'\n');
    }
    stream.write_all(&bytes)
}

/// Leaves out the middle, since the cause is at the end.
fn shorten(reason: &str) -> String {
    if reason.len() <= MAX_REASON {
        return reason.to_owned();
    }
    let (head, tail) = (MAX_REASON / 2, reason.len() - MAX_REASON / 2);
    format!("{}…{}", &reason[..reason.floor_char_boundary(head)], &reason[reason.floor_char_boundary(tail)..])
}

/// The disk is mounted for the first order, so that one which holds no filesystem gets an answer.
fn work(disk: &mut Option<Disk>, order: &Order, input: &mut (dyn BufRead + Send), log: Log) -> Result<Space, String> {
    let disk = match disk {
        Some(disk) => disk,
        None => disk.insert(Disk::mount(IMAGE_DIR).map_err(|error| error.to_string())?),
    };
    disk.thaw().map_err(|error| error.to_string())?;
    let outcome = match order {
        Order::Grow { mib } => {
            disk.grow(*mib).step(&format!("grow the filesystem to {mib} MiB")).map_err(Failure::from)
        }
        _ => carry_out(Path::new(IMAGE_DIR), order, input, log, &mut |bytes| disk.make_room(bytes)),
    };
    let space = disk.freeze();
    match outcome {
        Ok(()) => space.map_err(|error| error.to_string()),
        Err(failure) if disk.is_full() => Err(format!("{failure}. The disk is full: raise diskSizeMB")),
        Err(failure) => Err(failure.to_string()),
    }
}

/// Changes the files in the folder `image`, and can reach no others.
fn carry_out(
    image: &Path,
    order: &Order,
    input: &mut (dyn BufRead + Send),
    log: Log,
    room: Room,
) -> Result<(), Failure> {
    root::inside(image, || match order {
        Order::Equip => layer::equip(input, room),
        Order::Unpack => layer::apply(input, room),
        Order::Copy { files, context } => copy::copy(input, files, context),
        Order::Prepare => prepare::prepare(),
        Order::AddUser { user } => users::add(user),
        Order::MakeWorkdir { context } => run::make_workdir(context).map(drop),
        Order::Run { command, context } => run::step(command, context, log),
        Order::InstallTools { env } => tools::install(env, log),
        // It changes no file.
        Order::Grow { .. } => Ok(()),
    })
}
