//! One request, from its arrival at the node to the end of its reply.
//!
//! The exchange has a task of its own, and keeps its slot for as long as the program may be working, even if the client
//! has left. A request that the program may have had is never sent again.

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use axum::body::Body;
use bytes::Bytes;
use futures_util::stream;
use hotbed_protocol::function::{
    Failure, Fault, INSTANCE_HEADER, OWN_HEADERS, Plan, REQUEST_ID_HEADER, START_HEADER, Tally, VERSION_HEADER,
};
use http::{
    HeaderMap, HeaderValue, Request, Response, StatusCode, Version,
    header::{CONNECTION, EXPECT, TRANSFER_ENCODING, UPGRADE},
};
use http_body_util::BodyExt;
use hyper::{
    body::{Body as _, Incoming},
    upgrade::OnUpgrade,
};
use hyper_util::rt::TokioIo;
use tokio::sync::{mpsc, oneshot};

use super::{
    link::{self, Sender, Unanswered},
    service::Slot,
};
use crate::{error::describe, node::Node};

/// How many instances a request tries that take no connection.
const MAX_INSTANCES: usize = 3;
/// How long the body of a refused request is read. Closing on a client that still sends would lose it the reply.
const DISCARD_LIMIT: Duration = Duration::from_secs(10);

type Reply = oneshot::Sender<Result<Response<Body>, Failure>>;

struct Exchange {
    node: Arc<Node>,
    plan: Arc<Plan>,
    id: HeaderValue,
    arrived: Instant,
    /// Taken when the client is answered.
    reply: Option<Reply>,
    upgrade: Option<OnUpgrade>,
    /// What it adds to the version's counts.
    tally: Tally,
}

/// Has an instance answer.
pub(super) async fn invoke(
    node: &Arc<Node>,
    plan: &Arc<Plan>,
    mut request: Request<Body>,
) -> Result<Response<Body>, Failure> {
    let (id, (reply, outcome)) = (link::name(&mut request), oneshot::channel());
    let upgrade = request.extensions_mut().remove::<OnUpgrade>();
    request.headers_mut().remove(EXPECT);
    let (node, plan, tally) = (node.clone(), plan.clone(), Tally { requests: 1, ..Tally::default() });
    tokio::spawn(Exchange { node, plan, id, arrived: Instant::now(), reply: Some(reply), upgrade, tally }.run(request));
    outcome.await.unwrap_or_else(|_| Err(Fault::Broke.because("the node is stopping")))
}

pub(super) fn strip_own(headers: &mut HeaderMap) {
    for name in Vec::from_iter(headers.keys().filter(|name| name.as_str().starts_with(OWN_HEADERS)).cloned()) {
        headers.remove(name);
    }
}

impl Exchange {
    async fn run(mut self, request: Request<Body>) {
        if let Err(failure) = self.try_instances(request).await {
            *if failure.fault == Fault::Throttled { &mut self.tally.throttled } else { &mut self.tally.errors } = 1;
            self.tally.timeouts = u64::from(failure.fault == Fault::TimedOut);
            self.reply.take().into_iter().for_each(|reply| drop(reply.send(Err(failure.clone()))));
        }
        self.node.functions.logbook.count(&self.plan.snapshot, |tally| *tally += &self.tally);
    }

    async fn try_instances(&mut self, mut request: Request<Body>) -> Result<(), Failure> {
        let service = self.node.functions.service(&self.node, &self.plan);
        let mut failure = Fault::Unavailable.because("its instances take no connection");
        for _ in 0..MAX_INSTANCES {
            let Some(reply) = &mut self.reply else { break };
            let slot = tokio::select! {
                slot = service.take() => slot,
                () = reply.closed() => return Ok(()),
            };
            match slot {
                Ok(slot) => match self.carry(slot, request).await? {
                    Some(unsent) => request = *unsent,
                    None => return Ok(()),
                },
                Err(refusal) => {
                    failure = refusal;
                    break;
                }
            }
        }
        let mut body = request.into_body();
        tokio::spawn(tokio::time::timeout(DISCARD_LIMIT, async move { while let Some(Ok(_)) = body.frame().await {} }));
        Err(failure)
    }

    /// Gives the request back if the program has had none of it.
    async fn carry(&mut self, slot: Slot, mut request: Request<Body>) -> Result<Option<Box<Request<Body>>>, Failure> {
        let (limit, link, instance) =
            (Duration::from_secs(self.plan.timeout_s.into()), slot.link.clone(), slot.instance.clone());
        link::stamp(&mut request, limit);
        let mut slot = Some(slot);
        let work = async {
            let (response, sender) = match link.send(request).await {
                Ok(answered) => answered,
                Err(Unanswered::Unsent(request, _)) => return Ok(Next::Unsent(request)),
                Err(broke) => return Err(broke.to_string()),
            };
            self.pass_on(response, sender, &mut slot).await
        };
        let failure = match link.cut.run_until_cancelled(tokio::time::timeout(limit, work)).await {
            Some(Ok(Ok(Next::Done))) => return Ok(None),
            Some(Ok(Ok(Next::Unsent(request)))) => {
                self.node.functions.logbook.remark(
                    &self.plan.snapshot,
                    Some(&instance),
                    "The program has stopped listening",
                );
                slot.inspect(Slot::retire);
                return Ok(Some(request));
            }
            Some(Ok(Ok(Next::Join(client, program)))) => {
                link.cut.run_until_cancelled(join(client, program)).await;
                return Ok(None);
            }
            Some(Ok(Err(cause))) => {
                slot.into_iter().for_each(Slot::doubt);
                Fault::Broke.because(format!("{cause}; the request may have run"))
            }
            Some(Err(_)) => {
                // It may still be working, or be stuck.
                slot.inspect(Slot::retire);
                Fault::TimedOut.because(format!("the function took more than {} s (timeout)", limit.as_secs()))
            }
            None => {
                slot.into_iter().for_each(Slot::doubt);
                Fault::Broke.because("its instance ended; the request may have run")
            }
        };
        let id = String::from_utf8_lossy(self.id.as_bytes());
        self.node.functions.logbook.remark(
            &self.plan.snapshot,
            Some(&instance),
            &format!("Request {id} failed: {failure}"),
        );
        Err(failure)
    }

    /// Frees the slot before the client has the last byte, so that its next request finds the instance free.
    async fn pass_on(
        &mut self,
        mut response: Response<Incoming>,
        sender: Sender,
        slot: &mut Option<Slot>,
    ) -> Result<Next, String> {
        let is_upgrade = response.status() == StatusCode::SWITCHING_PROTOCOLS;
        let upgrades =
            is_upgrade.then(|| self.upgrade.take().map(|client| (client, hyper::upgrade::on(&mut response))));
        let (mut head, mut body) = response.into_parts();
        self.tally.add_latency(self.arrived.elapsed());
        self.tally.errors = u64::from(head.status.is_server_error());
        slot.iter().for_each(|slot| self.introduce(&mut head.headers, slot, is_upgrade));
        head.version = Version::HTTP_11;
        let mut answer = |body| self.reply.take().map(|reply| reply.send(Ok(Response::from_parts(head.clone(), body))));
        if let Some(upgrades) = upgrades {
            let (client, program) = upgrades.ok_or("the program switched protocols unasked")?;
            answer(Body::empty());
            return Ok(Next::Join(client, program));
        }
        let mut sender = Some(sender);
        let mut finish =
            || slot.take().zip(sender.take()).into_iter().for_each(|(slot, sender)| slot.link.keep(sender));
        if body.is_end_stream() {
            finish();
            answer(Body::empty());
            return Ok(Next::Done);
        }
        let (pieces, received) = mpsc::channel(1);
        answer(body_of(received));
        loop {
            let frame = tokio::select! {
                frame = body.frame() => frame.transpose().map_err(|error| format!("the reply broke off ({})", describe(&error)))?,
                () = pieces.closed() => return Ok(Next::Done),
            };
            let is_last = frame.is_none() || body.is_end_stream();
            if is_last {
                finish();
            }
            let piece = frame.and_then(|frame| frame.into_data().ok()).unwrap_or_default();
            if pieces.send((piece, is_last)).await.is_err() || is_last {
                return Ok(Next::Done);
            }
        }
    }

    fn introduce(&self, headers: &mut HeaderMap, slot: &Slot, is_upgrade: bool) {
        slot.answered();
        strip_own(headers);
        if !is_upgrade {
            [CONNECTION, UPGRADE, TRANSFER_ENCODING].iter().for_each(|name| drop(headers.remove(name)));
        }
        headers.insert(REQUEST_ID_HEADER, self.id.clone());
        headers.insert(VERSION_HEADER, self.plan.version.into());
        headers.insert(START_HEADER, HeaderValue::from_static(slot.start.name()));
        if let Ok(instance) = slot.instance.as_str().try_into() {
            headers.insert(INSTANCE_HEADER, instance);
        }
    }
}

enum Next {
    Done,
    Unsent(Box<Request<Body>>),
    /// The connections of the client and of the program are to be one, with no time limit.
    Join(OnUpgrade, OnUpgrade),
}

/// A body that fails unless its last piece arrives, so that a part never passes for the whole.
fn body_of(pieces: mpsc::Receiver<(Bytes, bool)>) -> Body {
    Body::from_stream(stream::try_unfold(Some(pieces), |pieces| async {
        let Some(mut pieces) = pieces else { return Ok::<_, io::Error>(None) };
        let (piece, is_last) = pieces.recv().await.ok_or(io::ErrorKind::UnexpectedEof)?;
        Ok(Some((piece, (!is_last).then_some(pieces))))
    }))
}

/// Either side may go away at any time, which the other then sees.
async fn join(client: OnUpgrade, program: OnUpgrade) {
    if let Ok((client, program)) = tokio::try_join!(client, program) {
        let _ = tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(program)).await;
    }
}
