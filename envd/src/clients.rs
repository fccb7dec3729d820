//! The clients' connections. From a freeze until a thaw or a new life, none of them is accepted, read or written.

use std::{
    future::poll_fn,
    pin::pin,
    sync::{Arc, Weak},
    task::{Poll, Waker},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::{
    connections::{Connections, HostListener},
    link::Link,
};

/// How long a freeze waits for output that is leaving the guest.
const SETTLE_WAIT: Duration = Duration::from_millis(20);

pub(crate) struct Clients {
    listener: HostListener,
    tasks: Connections,
    links: Mutex<Vec<Weak<Link>>>,
    gate: Arc<Gate>,
}

/// Holds tasks back. One that has nothing to do costs nothing to hold or to release.
#[derive(Default)]
struct Gate(Mutex<Option<Vec<Waker>>>);

impl Gate {
    async fn pass<T>(&self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        poll_fn(|cx| {
            if let Some(held) = &mut *self.0.lock() {
                if !held.iter().any(|waker| waker.will_wake(cx.waker())) {
                    held.push(cx.waker().clone());
                }
                return Poll::Pending;
            }
            work.as_mut().poll(cx)
        })
        .await
    }
}

impl Clients {
    pub(crate) fn new(listener: HostListener) -> Self {
        Self { listener, tasks: Connections::default(), links: Mutex::default(), gate: Arc::default() }
    }

    pub(crate) fn len(&self) -> usize {
        self.tasks.len()
    }

    pub(crate) async fn accept(&self) -> Arc<Link> {
        let link = Link::new(self.gate.pass(self.listener.accept()).await);
        let mut links = self.links.lock();
        links.retain(|link| link.strong_count() > 0);
        links.push(Arc::downgrade(&link));
        link
    }

    pub(crate) fn spawn(&self, connection: impl Future<Output = ()> + Send + 'static) {
        // Boxed, or the task would keep room for it at each level that it is handed down.
        let (gate, connection) = (self.gate.clone(), Box::pin(connection));
        self.tasks.spawn(|_| async move { gate.pass(connection).await });
    }

    pub(crate) fn is_held(&self) -> bool {
        self.gate.0.lock().is_some()
    }

    pub(crate) fn hold(&self) {
        self.gate.0.lock().get_or_insert_default();
    }

    pub(crate) fn release(&self) {
        let held = self.gate.0.lock().take();
        held.into_iter().flatten().for_each(Waker::wake);
    }

    /// Notes how far each held connection got. It waits briefly for the kernel, and never for a stuck reader.
    pub(crate) async fn settle(&self) {
        let (links, deadline) = (self.links(), Instant::now() + SETTLE_WAIT);
        while links.iter().any(|link| link.is_sending()) && Instant::now() < deadline {
            sleep(Duration::from_millis(1)).await;
        }
        links.iter().for_each(|link| link.settle());
    }

    /// Ends every connection, accepted or not. None is served again, not even for a request that has arrived.
    pub(crate) fn drop_all(&self) {
        self.links().iter().for_each(|link| link.recall());
        self.tasks.drop_all();
        self.listener.drop_waiting();
    }

    fn links(&self) -> Vec<Arc<Link>> {
        self.links.lock().iter().filter_map(Weak::upgrade).collect()
    }
}
