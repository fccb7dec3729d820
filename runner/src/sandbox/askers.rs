//! The requests that wait for a sandbox's task. What the task does meanwhile is traced as a part of the first.

use std::{future::poll_fn, pin::pin, sync::Arc};

use parking_lot::Mutex;
use tracing::Span;

#[derive(Clone, Default)]
pub(crate) struct Askers(Arc<Mutex<Vec<Span>>>);

/// A place in the line, until it is dropped.
pub(crate) struct Asking(Askers, Span);

impl Askers {
    /// Lines the current request up, if there is one.
    pub(crate) fn join(&self) -> Option<Asking> {
        let span = Some(Span::current()).filter(|span| !span.is_none())?;
        self.0.lock().push(span.clone());
        Some(Asking(self.clone(), span))
    }

    pub(super) async fn serve<T>(&self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        poll_fn(|context| {
            let first = self.0.lock().first().cloned();
            let _entered = first.map(Span::entered);
            work.as_mut().poll(context)
        })
        .await
    }
}

impl Drop for Asking {
    fn drop(&mut self) {
        let mut waiting = self.0.0.lock();
        if let Some(place) = waiting.iter().position(|span| *span == self.1) {
            waiting.remove(place);
        }
    }
}
