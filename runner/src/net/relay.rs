//! Reads what a guest's namespace queues, and starts a task for each flow.

use std::{
    collections::HashMap,
    convert::Infallible,
    io,
    net::SocketAddr,
    os::fd::AsRawFd,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::{
    io::{Interest, unix::AsyncFd},
    net::TcpStream,
    sync::{Semaphore, mpsc, oneshot},
    task::JoinSet,
};

use super::{
    datagram::{self, Datagram},
    dns,
    exit::Exit,
    netfilter::PacketId,
    pace::Pace,
    packet::{FlowKey, Head, Unreachable},
    policy::{DNS_PORT, Pass, Protocol, Target},
    tcp::{self, Syn},
};

/// The datagrams of a guest that may wait in the runner, in bytes.
const UDP_BACKLOG: usize = 1 << 20;
const DATAGRAM_OVERHEAD: usize = 256;
const RETRY: Duration = Duration::from_millis(100);

struct Flows {
    exit: Arc<Exit>,
    tasks: JoinSet<FlowKey>,
    /// The connections whose handshake with the guest is not over.
    opening: HashMap<FlowKey, oneshot::Sender<TcpStream>>,
    udp: HashMap<FlowKey, mpsc::UnboundedSender<Datagram>>,
    udp_backlog: Arc<Semaphore>,
}

/// Serves a guest until it is dropped, which ends every flow.
pub(super) async fn serve(exit: Arc<Exit>) {
    let udp_backlog = Arc::new(Semaphore::new(UDP_BACKLOG));
    let mut flows = Flows { exit, tasks: JoinSet::new(), opening: HashMap::new(), udp: HashMap::new(), udp_backlog };
    loop {
        // The host is short of memory or descriptors, or the last relay of this guest has not let go yet.
        let Err(error) = flows.serve().await;
        tracing::debug!("a guest's outbound traffic has to wait: {error}");
        tokio::time::sleep(RETRY).await;
    }
}

impl Flows {
    async fn serve(&mut self) -> io::Result<Infallible> {
        let link = self.exit.link.clone();
        // SAFETY: both descriptors belong to `link`, which is dropped after their watches.
        let watch = |descriptor| unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) };
        let (queue, listener) = (watch(link.netfilter.as_raw_fd())?, watch(link.listener.as_raw_fd())?);
        loop {
            tokio::select! {
                queued = queue.async_io(Interest::READABLE, |_| link.netfilter.receive()) => {
                    let (id, packet) = queued?;
                    self.take(id, &packet);
                    self.exit.steps.take(1).await;
                }
                accepted = listener.async_io(Interest::READABLE, |_| link.listener.accept()) => {
                    // A connection that has been reset already is nobody's loss.
                    let _ = self.hand_over(accepted?);
                }
                Some(Ok(key)) = self.tasks.join_next() => self.forget(key),
            }
        }
    }

    fn take(&mut self, id: PacketId, packet: &[u8]) {
        match Head::parse(packet) {
            Some((head, _)) if head.key.target.protocol == Protocol::Tcp => {
                self.connect(head, Syn::new(self.exit.link.clone(), id))
            }
            parsed => {
                self.exit.link.netfilter.release(id, false);
                match parsed {
                    Some((head, data)) if head.key.target.protocol == Protocol::Udp => self.send(head, data),
                    Some((head, data)) => {
                        self.begin(head, |exit| &exit.new_flows, |exit| datagram::ping(exit, head, data.to_vec()));
                    }
                    None => {}
                }
            }
        }
    }

    fn connect(&mut self, head: Head, syn: Syn) {
        // The guest repeats itself while the other side takes its time.
        if self.opening.get(&head.key).is_some_and(|flow| !flow.is_closed()) {
            return;
        }
        let (sender, accepted) = oneshot::channel();
        if self.begin(head, |exit| &exit.new_flows, |exit| tcp::serve(exit, head, syn, accepted)) {
            self.opening.insert(head.key, sender);
        }
    }

    fn hand_over(&mut self, (socket, guest): (socket2::Socket, socket2::SockAddr)) -> io::Result<()> {
        if let (Some(guest), Some(SocketAddr::V4(to))) = (guest.as_socket(), socket.local_addr()?.as_socket())
            && let target = (Target { protocol: Protocol::Tcp, address: *to.ip(), port: to.port() })
            && let Some(flow) = self.opening.remove(&FlowKey { port: guest.port(), target })
        {
            socket.set_nonblocking(true)?;
            let _ = flow.send(TcpStream::from_std(socket.into())?);
        }
        Ok(())
    }

    fn send(&mut self, head: Head, data: &[u8]) {
        let FlowKey { target, .. } = head.key;
        if target.port == DNS_PORT
            && let Some(Pass::Dns(resolver)) = self.exit.decide(&self.exit.rules(), target)
        {
            self.begin(head, |exit| &exit.queries, |exit| dns::serve_datagram(exit, resolver, head, data.to_vec()));
            return;
        }
        let Ok(room) = self.udp_backlog.clone().try_acquire_many_owned((data.len() + DATAGRAM_OVERHEAD) as u32) else {
            return;
        };
        if self.udp.get(&head.key).is_none_or(|flow| flow.is_closed()) {
            let (sender, datagrams) = mpsc::unbounded_channel();
            if self.begin(head, |exit| &exit.new_flows, |exit| datagram::serve_udp(exit, head, datagrams)) {
                self.udp.insert(head.key, sender);
            }
        }
        if let Some(flow) = self.udp.get(&head.key) {
            let _ = flow.send(Datagram { data: data.to_vec(), _room: room });
        }
    }

    /// Starts a flow if the guest's limits leave room, and says whether they did. A flow that fails says what to tell
    /// the guest.
    fn begin<F>(&mut self, head: Head, rate: fn(&Exit) -> &Pace, flow: impl FnOnce(Arc<Exit>) -> F) -> bool
    where
        F: Future<Output = Result<(), Unreachable>> + Send + 'static,
    {
        // Silence makes the guest try again later, which is all that a rate asks for.
        if !rate(&self.exit).try_take(Instant::now()) {
            return false;
        }
        let link = self.exit.link.clone();
        let Some(seat) = self.exit.seat() else {
            tracing::debug!(target = ?head.key.target, "a guest has too many flows");
            link.send(&head.refusal(Unreachable::Prohibited));
            return false;
        };
        let flow = flow(self.exit.clone());
        self.tasks.spawn(async move {
            let outcome = flow.await;
            drop(seat);
            if let Err(why) = outcome {
                tracing::debug!(target = ?head.key.target, ?why, "a guest's flow failed");
                link.send(&head.refusal(why));
            }
            head.key
        });
        true
    }

    /// A newer flow may have the key by now.
    fn forget(&mut self, key: FlowKey) {
        if self.opening.get(&key).is_some_and(oneshot::Sender::is_closed) {
            self.opening.remove(&key);
        }
        if self.udp.get(&key).is_some_and(mpsc::UnboundedSender::is_closed) {
            self.udp.remove(&key);
        }
    }
}
