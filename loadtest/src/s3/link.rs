//! A TCP relay in front of S3, which counts what comes from there and can slow it down.

use std::{
    io::{self, Read, Write},
    net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream},
    num::NonZero,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use anyhow::ensure;
use parking_lot::Mutex;
use serde::Serialize;

const BUFFER: usize = 256 << 10;
/// How long no byte must pass for a node to count as done.
const QUIET: Duration = Duration::from_secs(1);
const QUIET_LIMIT: Duration = Duration::from_secs(600);
/// How much idle time the link may make up for, since a thread never wakes on time.
const BURST: Duration = Duration::from_millis(2);

#[derive(Debug, Clone, Copy, Serialize)]
pub(crate) struct Shape {
    /// From S3, over all connections together.
    pub(crate) mbit: NonZero<u32>,
    /// Added to each request.
    pub(crate) latency_ms: u32,
}

struct State {
    shape: Option<Shape>,
    received: u64,
    /// When the last bytes so far have passed, or will have.
    busy_until: Instant,
}

/// It serves until this process ends.
pub(crate) struct Link {
    pub(crate) address: SocketAddr,
    state: Arc<Mutex<State>>,
}

impl Link {
    pub(crate) fn open(server: SocketAddr) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let state = Arc::new(Mutex::new(State { shape: None, received: 0, busy_until: Instant::now() }));
        let link = Self { address: listener.local_addr()?, state: state.clone() };
        thread::spawn(move || {
            for client in listener.incoming().map_while(Result::ok) {
                let state = state.clone();
                thread::spawn(move || relay(&client, &TcpStream::connect(server)?, &state));
            }
        });
        Ok(link)
    }

    pub(crate) fn set(&self, shape: Option<Shape>) {
        self.state.lock().shape = shape;
    }

    /// In bytes, with the headers of HTTP.
    pub(crate) fn received(&self) -> u64 {
        self.state.lock().received
    }

    pub(crate) async fn until_quiet(&self) -> anyhow::Result<()> {
        let start = Instant::now();
        while self.state.lock().busy_until.max(start).elapsed() < QUIET {
            ensure!(start.elapsed() < QUIET_LIMIT, "the node still talks to S3 after {QUIET_LIMIT:?}");
            tokio::time::sleep(QUIET / 10).await;
        }
        Ok(())
    }
}

impl State {
    /// Counts bytes, and says when they may go on.
    fn pass(&mut self, bytes: usize, from_server: bool, now: Instant) -> Instant {
        self.received += if from_server { bytes as u64 } else { 0 };
        match self.shape {
            Some(Shape { latency_ms, .. }) if !from_server => now + Duration::from_millis(latency_ms.into()),
            Some(Shape { mbit, .. }) => {
                let time = Duration::from_nanos(bytes as u64 * 8000 / u64::from(mbit.get()));
                self.busy_until = self.busy_until.max(now - BURST) + time;
                self.busy_until
            }
            None => {
                self.busy_until = now;
                now
            }
        }
    }
}

fn relay(client: &TcpStream, server: &TcpStream, state: &Mutex<State>) -> io::Result<()> {
    let carry = |mut from: &TcpStream, mut to: &TcpStream, from_server| {
        let mut buffer = vec![0; BUFFER];
        while let Ok(len @ 1..) = from.read(&mut buffer) {
            let due = state.lock().pass(len, from_server, Instant::now());
            thread::sleep(due.saturating_duration_since(Instant::now()));
            if to.write_all(&buffer[..len]).is_err() {
                break;
            }
        }
        let _ = to.shutdown(Shutdown::Both);
    };
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    thread::scope(|scope| {
        scope.spawn(|| carry(client, server, false));
        carry(server, client, true);
    });
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replies_share_the_bandwidth_and_each_request_waits_alone() {
        let (now, ms) = (Instant::now(), Duration::from_millis);
        let shape = NonZero::new(8).map(|mbit| Shape { mbit, latency_ms: 30 });
        let mut state = State { shape, received: 0, busy_until: now };
        let passed = [true, false, true, false].map(|from_server| state.pass(100_000, from_server, now) - now);
        assert_eq!((passed, state.received), ([ms(100), ms(30), ms(200), ms(30)], 200_000));
    }
}
