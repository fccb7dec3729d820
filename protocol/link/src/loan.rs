//! Borrowing a guest's socket from the runner on this host. The socket outlives the runner, and the loan is renewed
//! with the next one.

use std::{
    io,
    net::SocketAddr,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
    time::Duration,
};

use hotbed_protocol::{
    Error, ErrorKind,
    route::{LOAN_CUT, LOAN_SHOW, Loan, lender_name},
};
use parking_lot::Mutex;
use rustix::{io::Errno, net::RecvFlags};
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, Interest},
    net::{TcpStream, UnixStream},
};

use crate::descriptors;

const MAX_LINE: u64 = 64 << 10;
const FIRST_RETRY: Duration = Duration::from_millis(20);
const LAST_RETRY: Duration = Duration::from_millis(500);

/// The connection to a runner that lends sockets.
#[derive(Debug)]
pub struct Lender {
    runner: SocketAddr,
    channel: UnixStream,
}

enum Answer {
    /// With the socket, unless the borrower has it already.
    Granted(Option<OwnedFd>),
    ShowSocket,
    Refused(Error),
}

impl Lender {
    /// Only a runner in this network namespace has the name.
    pub fn connect(runner: SocketAddr) -> io::Result<Self> {
        Ok(Self { runner, channel: UnixStream::from_std(descriptors::connect(&lender_name(runner))?)? })
    }

    /// The inner error is the runner's refusal.
    pub async fn borrow(mut self, loan: Loan) -> io::Result<Result<(TcpStream, Lease), Error>> {
        let socket = match self.ask(&loan).await? {
            Answer::Granted(Some(socket)) => TcpStream::from_std(socket.into())?,
            Answer::Granted(None) => return Err(io::Error::other("the borrower is out of descriptors")),
            Answer::ShowSocket => return Err(io::ErrorKind::InvalidData.into()),
            Answer::Refused(refusal) => return Ok(Err(refusal)),
        };
        let renewal = Loan { is_renewal: true, ..loan };
        Ok(Ok((socket, Lease { runner: self.runner, renewal, channel: Mutex::new(Arc::new(self.channel)) })))
    }

    async fn ask(&mut self, loan: &Loan) -> io::Result<Answer> {
        write_request(&mut self.channel, loan).await?;
        self.answer().await
    }

    async fn answer(&mut self) -> io::Result<Answer> {
        let channel = &mut self.channel;
        let (first, mut passed) = channel.async_io(Interest::READABLE, || descriptors::receive(&*channel)).await?;
        match first.ok_or(io::ErrorKind::UnexpectedEof)? {
            b'\n' => Ok(Answer::Granted(passed.pop())),
            LOAN_SHOW => Ok(Answer::ShowSocket),
            first => read_refusal(first, channel).await.map(Answer::Refused),
        }
    }
}

/// The right to use a borrowed socket. Dropping it ends the loan.
#[derive(Debug)]
pub struct Lease {
    runner: SocketAddr,
    renewal: Loan,
    channel: Mutex<Arc<UnixStream>>,
}

impl Lease {
    /// Whether the runner has ended the loan. Asks the kernel, and not the runtime.
    pub fn is_cut(&self) -> bool {
        peek(&self.channel.lock()) == Ok(Some(LOAN_CUT))
    }

    /// Returns when a runner ends the loan, or refuses to renew it. `socket` gives a copy of what was borrowed.
    pub async fn until_cut(&self, socket: impl Fn() -> io::Result<OwnedFd>) {
        loop {
            let channel = self.channel.lock().clone();
            let said = channel.async_io(Interest::READABLE, || Ok(peek(&channel)?)).await;
            if matches!(said, Ok(Some(_))) {
                return;
            }
            let Some(lender) = self.renew(&socket).await else { return };
            *self.channel.lock() = Arc::new(lender.channel);
        }
    }

    /// The guest runs on without a runner, so this waits for as long as the socket is in use.
    async fn renew(&self, socket: &impl Fn() -> io::Result<OwnedFd>) -> Option<Lender> {
        let mut delay = FIRST_RETRY;
        loop {
            match self.offer(socket).await {
                Ok((lender, Answer::Granted(None))) => return Some(lender),
                Ok((_, Answer::Refused(refusal))) if refusal.kind == ErrorKind::Restarting => {}
                Ok(_) => return None,
                Err(error) => tracing::trace!("no runner renews the loan yet: {error}"),
            }
            tokio::time::sleep(delay).await;
            delay = LAST_RETRY.min(delay * 2);
        }
    }

    async fn offer(&self, socket: &impl Fn() -> io::Result<OwnedFd>) -> io::Result<(Lender, Answer)> {
        let mut lender = Lender::connect(self.runner)?;
        let mut answer = lender.ask(&self.renewal).await?;
        if matches!(answer, Answer::ShowSocket) {
            descriptors::send(&lender.channel, &[socket()?.as_fd()])?;
            answer = lender.answer().await?;
        }
        Ok((lender, answer))
    }
}

/// Has the other end of a [tunnel](crate::Link::open_tunnel) borrow a socket. The inner error is the runner's refusal.
pub async fn borrow_through(
    tunnel: &mut (impl AsyncRead + AsyncWrite + Unpin),
    loan: &Loan,
) -> io::Result<Result<(), Error>> {
    write_request(tunnel, loan).await?;
    match tunnel.read_u8().await? {
        b'\n' => Ok(Ok(())),
        first => read_refusal(first, tunnel).await.map(Err),
    }
}

/// Reads what a borrower asks for. It sends nothing more before the answer.
pub async fn read_request(borrower: impl AsyncRead + Unpin) -> io::Result<Loan> {
    let mut line = Vec::new();
    BufReader::new(borrower.take(MAX_LINE)).read_until(b'\n', &mut line).await?;
    Ok(serde_json::from_slice(&line)?)
}

async fn write_request(lender: &mut (impl AsyncWrite + Unpin), loan: &Loan) -> io::Result<()> {
    let mut line = serde_json::to_vec(loan)?;
    line.push(b'\n');
    lender.write_all(&line).await?;
    lender.flush().await
}

async fn read_refusal(first: u8, rest: impl AsyncRead + Unpin) -> io::Result<Error> {
    let mut refusal = vec![first];
    rest.take(MAX_LINE).read_to_end(&mut refusal).await?;
    Ok(serde_json::from_slice(&refusal)?)
}

/// The next byte, which stays there, or `None` at the end of the stream.
fn peek(channel: &UnixStream) -> Result<Option<u8>, Errno> {
    let mut byte = [0];
    let (len, _) = rustix::net::recv(channel, &mut byte, RecvFlags::PEEK | RecvFlags::DONTWAIT)?;
    Ok((len > 0).then_some(byte[0]))
}
