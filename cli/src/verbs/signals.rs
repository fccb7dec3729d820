//! The signals that ask this process to stop, for verbs that must tidy up first.

use std::{fs, future, io, task::Poll};

use tokio::signal::unix::{Signal, SignalKind, signal};

/// A request to stop.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub(super) enum Stop {
    Hup = 1,
    Int = 2,
    Quit = 3,
    Term = 15,
}

impl Stop {
    /// As a shell reports death by this signal.
    pub(super) fn exit_code(self) -> u8 {
        128 + self as u8
    }
}

/// Once one exists, these signals no longer end the process by themselves.
pub(super) struct Stops(Vec<(Stop, Signal)>);

impl Stops {
    pub(super) fn catch() -> io::Result<Self> {
        let caught = [Stop::Int, Stop::Quit, Stop::Term].into_iter().chain((!under_nohup()).then_some(Stop::Hup));
        let catch = |stop| Ok((stop, signal(SignalKind::from_raw(stop as i32))?));
        caught.map(catch).collect::<io::Result<_>>().map(Self)
    }

    pub(super) async fn next(&mut self) -> Stop {
        future::poll_fn(|context| {
            let mut signals = self.0.iter_mut();
            let arrived = signals.find_map(|(stop, signal)| signal.poll_recv(context).is_ready().then_some(*stop));
            arrived.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

/// Whether SIGHUP is ignored, which a handler would undo.
fn under_nohup() -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask & 1 != 0)
}
