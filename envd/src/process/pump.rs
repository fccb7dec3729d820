//! The task that follows one process from its start to its end, whether or not anybody listens.

use std::{future::pending, sync::Arc};

use hotbed_protocol::envd::process::End;
use rustix::{
    buffer::spare_capacity,
    io::Errno,
    process::{Signal, WaitStatus, kill_process},
};
use tokio::sync::oneshot;

use super::{
    Process, Processes,
    output::{CHUNK_LEN, Stream},
    reaper::describe,
};
use crate::{
    clock::{CLOCK, Moment},
    descriptor::Descriptor,
};

/// The most that a pipe holds, unless root enlarges it.
const MAX_PIPE_LEN: usize = 1 << 20;

/// A pipe or a terminal that the process writes to.
pub(super) struct Outlet {
    pub(super) stream: Stream,
    pub(super) fd: Arc<Descriptor>,
}

impl Outlet {
    /// Fills `buffer` with what has arrived, and leaves it empty at the end.
    fn try_read(&self, buffer: &mut Vec<u8>) -> Result<(), Errno> {
        buffer.clear();
        buffer.reserve_exact(CHUNK_LEN);
        match rustix::io::read(self.fd.get_ref(), spare_capacity(buffer)) {
            Err(Errno::AGAIN) => Err(Errno::AGAIN),
            // A terminal reports its end as an error.
            _ => Ok(()),
        }
    }

    /// The next piece, or none at the end. A process that is silent holds no buffer.
    async fn read(&self) -> Option<Vec<u8>> {
        loop {
            tokio::task::coop::consume_budget().await;
            let mut ready = self.fd.readable().await.ok()?;
            let mut piece = Vec::new();
            match self.try_read(&mut piece) {
                Ok(()) => return Some(piece).filter(|piece| !piece.is_empty()),
                // A hang-up cannot be cleared, and waiting again would spin.
                Err(_) if ready.ready().is_read_closed() => return None,
                Err(_) => ready.clear_ready(),
            }
        }
    }
}

async fn read(outlet: Option<&Outlet>) -> Option<Vec<u8>> {
    match outlet {
        Some(outlet) => outlet.read().await,
        None => pending().await,
    }
}

/// Moves the output to the readers until the process has exited and nobody holds its pipes any more. A terminal, a
/// signal or the deadline ends the wait for the pipes.
pub(super) async fn pump(
    processes: &Processes,
    process: &Process,
    mut outlets: [Option<Outlet>; 2],
    mut exit: oneshot::Receiver<WaitStatus>,
    mut deadline: Option<Moment>,
) -> End {
    let mut end = None;
    let mut patient = !process.has_terminal;
    let end = loop {
        if let Some(end) = end.take_if(|_| !patient || outlets.iter().all(Option::is_none)) {
            break end;
        }
        let has_room = process.output.lock().has_room();
        let (index, piece) = tokio::select! {
            piece = read(outlets[0].as_ref()), if has_room => (0, piece),
            piece = read(outlets[1].as_ref()), if has_room => (1, piece),
            () = process.consumed.notified(), if !has_room => continue,
            status = &mut exit, if end.is_none() => {
                process.set_exited();
                end = Some(status.map(describe).unwrap_or_default());
                continue;
            }
            () = process.signalled.notified(), if patient => {
                patient = false;
                continue;
            }
            () = CLOCK.sleep_until(deadline.unwrap_or_default()), if deadline.is_some() => {
                if end.is_none() {
                    let _ = kill_process(process.pid, Signal::KILL);
                }
                (deadline, patient) = (None, false);
                continue;
            }
        };
        match (piece, &outlets[index]) {
            (Some(piece), Some(outlet)) => processes.push(process, outlet.stream, &piece),
            _ => outlets[index] = None,
        }
    };

    for outlet in outlets.into_iter().flatten() {
        let (mut piece, mut taken) = (Vec::new(), 0);
        while taken < MAX_PIPE_LEN && outlet.try_read(&mut piece).is_ok() && !piece.is_empty() {
            processes.push(process, outlet.stream, &piece);
            taken += piece.len();
        }
        // Closing a terminal hangs it up, as is usual. Closing a pipe would kill the leader's children at their next
        // write.
        if outlet.stream != Stream::Pty {
            tokio::spawn(async move { while outlet.read().await.is_some() {} });
        }
    }
    end
}
