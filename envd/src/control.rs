//! The host's channel: freezing for a capture, and starting a new life after a restore.

mod drives;
pub(crate) mod memory;
mod stale;

use std::{convert::Infallible, fs::File, io, os::fd::AsRawFd, sync::Arc, time::Duration};

use hotbed_protocol::guest::{CONTROL_VERSION, Identity, MAX_LINE, Mount, Reply, Request};
use jiff::Timestamp;
use rustix::time::{ClockId, Timespec, clock_settime};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
    time::{Instant, sleep},
};

use crate::{
    boot::BootError,
    clock::CLOCK,
    connections::{ConnectionId, HostListener},
    guest::{Guest, Life},
};

/// A process that waits for a device or a file system cannot be frozen until the wait is over.
const FREEZE_WAIT: Duration = Duration::from_secs(5);
const RNDADDENTROPY: libc::c_ulong = 0x4008_5203;
const RNDRESEEDCRNG: libc::c_ulong = 0x5207;

#[derive(Debug, thiserror::Error)]
enum ControlError {
    #[error("the request is not understood: {0}")]
    Malformed(#[from] serde_json::Error),
    #[error("cannot {0}: {1}")]
    Step(&'static str, io::Error),
    #[error("some processes still run {FREEZE_WAIT:?} after the freeze")]
    StillRunning,
    #[error(transparent)]
    Drive(#[from] BootError),
}

fn failed(step: &'static str) -> impl FnOnce(io::Error) -> ControlError {
    move |error| ControlError::Step(step, error)
}

pub(crate) async fn serve(listener: HostListener, guest: Arc<Guest>) -> Infallible {
    loop {
        let stream = listener.accept().await;
        guest.controllers.spawn(|id| {
            let guest = guest.clone();
            async move {
                // The host closing or losing its end is how every conversation ends.
                let _ = converse(stream, id, &guest).await;
            }
        });
    }
}

async fn converse(stream: TcpStream, id: ConnectionId, guest: &Arc<Guest>) -> io::Result<()> {
    let mut stream = BufReader::new(stream);
    loop {
        let mut line = Vec::new();
        (&mut stream).take(MAX_LINE as u64 + 1).read_until(b'\n', &mut line).await?;
        if !line.ends_with(b"\n") {
            if line.len() > MAX_LINE {
                send(&mut stream, &Reply::Failed(format!("a request is over the limit of {MAX_LINE} bytes"))).await?;
            }
            return Ok(());
        }
        let request = serde_json::from_slice(&line);
        let adopts = matches!(request, Ok(Request::Adopt { .. }));
        let reply = match request {
            Ok(request) => answer(request, id, guest).await,
            Err(error) => Err(error.into()),
        };
        send(&mut stream, &reply.unwrap_or_else(|error| Reply::Failed(error.to_string()))).await?;
        if adopts {
            settle_in(guest);
            stale::end_connections_soon(guest);
        }
    }
}

async fn send(stream: &mut BufReader<TcpStream>, reply: &Reply) -> io::Result<()> {
    let mut line = serde_json::to_vec(reply)?;
    line.push(b'\n');
    stream.write_all(&line).await
}

async fn answer(request: Request, id: ConnectionId, guest: &Guest) -> Result<Reply, ControlError> {
    if matches!(request, Request::Freeze | Request::Thaw { .. } | Request::Adopt { .. }) {
        // The host connects anew when it gives up on a request, which must not take effect after this one.
        guest.controllers.drop_older(id);
    }
    match request {
        Request::Ping => Ok(Reply::Pong { version: CONTROL_VERSION }),
        Request::Freeze => freeze(guest).await.map(|()| Reply::Done),
        Request::Sync => sync().await.map(|()| Reply::Done),
        Request::Thaw { now } => thaw(guest, now).map(|()| Reply::Done),
        Request::Adopt { identity, now, seed, rehearsal } => {
            adopt(guest, identity, now, seed, rehearsal).map(|()| Reply::Done)
        }
        Request::Mount { drives } => mount(drives).await.map(|()| Reply::Done),
        Request::OfferRuntimeApi { arn } => {
            crate::lambda::offer(arn).map(|()| Reply::Done).map_err(failed("offer Lambda's Runtime API"))
        }
        Request::Metrics => guest.metrics.lock().samples().map(Reply::Metrics).map_err(failed("sample the metrics")),
        Request::Logs => Ok(Reply::Logs(guest.log.entries())),
        Request::Reclaim => {
            memory::reclaim();
            memory_state(guest)
        }
        Request::Memory => memory_state(guest),
    }
}

fn memory_state(guest: &Guest) -> Result<Reply, ControlError> {
    memory::state(Arc::strong_count(&guest.calls) - 1).map(Reply::Memory).map_err(failed("count the free pages"))
}

async fn freeze(guest: &Guest) -> Result<(), ControlError> {
    let is_repeat = guest.clients.is_held();
    guest.clients.hold();
    CLOCK.set_running(false);
    guest.sampling.send_replace(false);
    // The rehearsal's cgroup is frozen too, so that a rehearsal thaws one just as a real life does.
    let cgroups = [&guest.users_cgroup, &guest.rehearsal_cgroup];
    for cgroup in cgroups {
        cgroup.set_frozen(true).map_err(failed("freeze the users' processes"))?;
    }
    let deadline = Instant::now() + FREEZE_WAIT;
    for cgroup in cgroups {
        wait_until_frozen(deadline, || cgroup.is_frozen()).await?;
    }
    // Only now, when no container engine can make another.
    guest.other_cgroups.freeze().map_err(failed("freeze the containers"))?;
    wait_until_frozen(deadline, || Ok(guest.other_cgroups.are_frozen())).await?;
    // By the time of a repeat the host may have cut the connections, and what was sent since went nowhere.
    if !is_repeat {
        guest.clients.settle().await;
    }
    guest.metrics.lock().restart_cpu_share().map_err(failed("read the CPU's counters"))
}

async fn wait_until_frozen(deadline: Instant, is_frozen: impl Fn() -> io::Result<bool>) -> Result<(), ControlError> {
    while !is_frozen().map_err(failed("freeze the users' processes"))? {
        if Instant::now() > deadline {
            return Err(ControlError::StillRunning);
        }
        sleep(Duration::from_millis(1)).await;
    }
    Ok(())
}

async fn sync() -> Result<(), ControlError> {
    tokio::task::spawn_blocking(rustix::fs::sync)
        .await
        .map_err(io::Error::other)
        .map_err(failed("write the caches out"))
}

async fn mount(drives: Vec<Mount>) -> Result<(), ControlError> {
    let mounting = tokio::task::spawn_blocking(move || drives::mount_all(&drives));
    Ok(mounting.await.map_err(io::Error::other).map_err(failed("mount the drives"))??)
}

fn set_clock(now: Timestamp) -> Result<(), ControlError> {
    let time = Timespec { tv_sec: now.as_second(), tv_nsec: now.subsec_nanosecond().into() };
    clock_settime(ClockId::Realtime, time).map_err(io::Error::from).map_err(failed("set the clock"))
}

fn thaw(guest: &Guest, now: Timestamp) -> Result<(), ControlError> {
    set_clock(now)?;
    guest.sampling.send_replace(!guest.life().rehearsal);
    release(guest)
}

fn release(guest: &Guest) -> Result<(), ControlError> {
    let rehearsal = guest.life().rehearsal;
    CLOCK.set_running(!rehearsal);
    guest.clients.release();
    if !rehearsal {
        guest.other_cgroups.thaw();
    }
    guest.cgroup(rehearsal).set_frozen(false).map_err(failed("thaw the users' processes"))
}

/// A client waits for this. It runs in one turn of the main thread, and touches no disk.
fn adopt(
    guest: &Guest,
    identity: Identity,
    now: Timestamp,
    seed: [u8; 32],
    rehearsal: bool,
) -> Result<(), ControlError> {
    set_clock(now)?;
    reseed(&guest.random, seed).map_err(failed("reseed the random number generator"))?;
    let is_another = guest.life().sandbox_id.as_ref() != Some(&identity.sandbox_id);
    // Otherwise the host has repeated itself to a slow guest, and the connections are this life's.
    if is_another || guest.clients.is_held() {
        guest.clients.drop_all();
    }

    let named = guest.hostname.lock().set(identity.sandbox_id.as_str());
    if is_another {
        guest.log.clear();
        guest.metrics.lock().clear();
    }
    // Only the user can cause this, by filling /etc/hosts, and the sandbox is of use all the same.
    if let Err(error) = named {
        guest.log.warn("cannot put the host name in place", [("error", error.to_string())]);
    }
    guest.begin(Life::new(identity, rehearsal));
    guest.processes.forget_rehearsal();
    release(guest)
}

/// The part of starting a life that nobody has to wait for.
fn settle_in(guest: &Guest) {
    guest.sampling.send_replace(!guest.life().rehearsal);
    if let Err(error) = guest.rehearsal_cgroup.kill_members() {
        guest.log.warn("cannot end what the rehearsal left running", [("error", error.to_string())]);
    }
}

/// Mixing the seed in is not enough: the kernel would go on with the snapshot's keys for up to a minute.
fn reseed(device: &File, seed: [u8; 32]) -> io::Result<()> {
    #[repr(C)]
    struct Entropy {
        bits: libc::c_int,
        len: libc::c_int,
        bytes: [u8; 32],
    }

    let entropy = Entropy { bits: 256, len: 32, bytes: seed };
    for request in [RNDADDENTROPY, RNDRESEEDCRNG] {
        // SAFETY: the first request reads a `rand_pool_info` with `len` bytes, as `Entropy` is laid out. The second
        // ignores its argument.
        if unsafe { libc::ioctl(device.as_raw_fd(), request, &raw const entropy) } != 0 {
            return Err(io::Error::last_os_error());
        }
    }
    Ok(())
}
