//! One exchange on the control channel, with an envd that guest root may have replaced.

use std::io;

use hotbed_protocol::{
    LogEntry, Metric,
    guest::{MAX_LINE, Reply, Request},
};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

use crate::error::{MAX_REASON, printable};

/// The longest reply in bytes, but for metrics and logs.
const MAX_REPLY: usize = 16 << 10;
const MAX_METRICS_REPLY: usize = 512 << 10;
/// Of more than these, the newest are kept.
pub(super) const MAX_SAMPLES: usize = 720;
pub(super) const MAX_ENTRIES: usize = 1000;
pub(super) const MAX_FIELDS: usize = 8;
/// The most characters of a log entry's message, and of a field's name or value.
pub(super) const MAX_TEXT: usize = 256;

/// Sends a request and reads its reply, for as long as the caller waits. After a failure the connection is of no use.
pub(super) async fn exchange(
    connection: &mut BufReader<impl AsyncRead + AsyncWrite + Unpin>,
    request: &Request,
) -> io::Result<Reply> {
    let mut line = serde_json::to_vec(request)?;
    line.push(b'\n');
    connection.write_all(&line).await?;
    line.clear();
    let limit = match request {
        Request::Logs => MAX_LINE,
        Request::Metrics => MAX_METRICS_REPLY,
        _ => MAX_REPLY,
    };
    connection.take(limit as u64).read_until(b'\n', &mut line).await?;
    if line.last() != Some(&b'\n') {
        let problem = if line.len() == limit { format!("longer than {limit} bytes") } else { "cut short".into() };
        return Err(io::Error::other(format!("its answer is {problem}")));
    }
    // The parser's own message would quote the guest.
    let parse = move || serde_json::from_slice(&line).map_err(|_| io::Error::other("its answer is malformed"));
    // A long one takes long enough to parse to hold up other sandboxes.
    let reply = if limit > MAX_REPLY { tokio::task::spawn_blocking(parse).await?? } else { parse()? };
    match (request, reply) {
        (_, Reply::Failed(reason)) => Ok(Reply::Failed(printable(&reason, MAX_REASON))),
        (Request::Ping, pong @ Reply::Pong { .. }) => Ok(pong),
        (Request::Metrics, Reply::Metrics(all)) => Ok(Reply::Metrics(newest(all, MAX_SAMPLES).map(sample).collect())),
        (Request::Logs, Reply::Logs(all)) => Ok(Reply::Logs(newest(all, MAX_ENTRIES).map(entry).collect())),
        (Request::Reclaim | Request::Memory, state @ Reply::Memory(_)) => Ok(state),
        (
            Request::Freeze
            | Request::Sync
            | Request::Thaw { .. }
            | Request::Adopt { .. }
            | Request::Mount { .. }
            | Request::OfferRuntimeApi { .. },
            Reply::Done,
        ) => Ok(Reply::Done),
        _ => Err(io::Error::other("its answer is to another request")),
    }
}

fn newest<T>(all: Vec<T>, count: usize) -> impl Iterator<Item = T> {
    let older = all.len().saturating_sub(count);
    all.into_iter().skip(older)
}

/// A share that overflowed could not be written as JSON again.
fn sample(sample: Metric) -> Metric {
    Metric { cpu_used_pct: sample.cpu_used_pct.clamp(0.0, 100.0), ..sample }
}

/// Clients print entries to terminals.
fn entry(entry: LogEntry) -> LogEntry {
    let text = |text: &String| printable(text, MAX_TEXT);
    let fields = entry.fields.iter().take(MAX_FIELDS).map(|(name, value)| (text(name), text(value))).collect();
    LogEntry { message: text(&entry.message), fields, ..entry }
}
