//! One order to a builder, whose steps may have taken it over.

use std::io::{BufWriter, Write};

use hotbed_images::oci;
use hotbed_protocol::builder::{MAX_WORD, Order, Space, Word};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio_util::io::SyncIoBridge;

use super::Log;
use crate::{
    error::{Doing, Error, blocking},
    lines::tidy,
};

const BUFFER: usize = 256 << 10;
const TALKING: &str = "talk to the builder";

/// Writes an order's archive. It blocks.
pub(super) type Archive = Box<dyn FnOnce(&mut dyn Write) -> Result<(), oci::Error> + Send>;

/// It succeeds only if the archive was written whole, and the builder is content.
pub(super) async fn carry_out(
    stream: impl AsyncRead + AsyncWrite,
    order: &Order,
    archive: Option<Archive>,
    log: &Log,
) -> Result<Space, Error> {
    let (from_guest, mut to_guest) = tokio::io::split(stream);
    to_guest.write_all(format!("{}\n", serde_json::json!(order)).as_bytes()).await.doing(TALKING)?;
    let (sent, space) = tokio::try_join!(send(to_guest, archive), listen(from_guest, log))?;
    sent.doing("send an archive to the builder").map(|()| space)
}

/// The inner error is the connection's, of which the builder may have more to say.
async fn send(mut to_guest: impl AsyncWrite + Unpin, archive: Option<Archive>) -> Result<std::io::Result<()>, Error> {
    if let Some(archive) = archive {
        // Through a pipe in memory, since a write to a guest that has gone would hold its thread for minutes.
        let (pipe_in, pipe_out) = tokio::io::duplex(4 * BUFFER);
        let mut writer = BufWriter::with_capacity(BUFFER, SyncIoBridge::new(pipe_in));
        let written = blocking(move || {
            archive(&mut writer)?;
            writer.flush().doing("send an archive to the builder")
        });
        let copied =
            async { tokio::io::copy_buf(&mut BufReader::with_capacity(BUFFER, pipe_out), &mut to_guest).await };
        match tokio::join!(written, copied) {
            (_, Err(error)) => return Ok(Err(error)),
            (written, Ok(_)) => written?,
        }
    }
    Ok(to_guest.shutdown().await)
}

async fn listen(from_guest: impl AsyncRead + Unpin, log: &Log) -> Result<Space, Error> {
    let (mut from_guest, mut line) = (BufReader::new(from_guest), Vec::new());
    loop {
        line.clear();
        (&mut from_guest).take(MAX_WORD as u64).read_until(b'\n', &mut line).await.doing(TALKING)?;
        match serde_json::from_slice(&line) {
            Ok(Word::Output(line)) => log.info(&line).await,
            Ok(Word::Done(space)) => return Ok(space),
            Ok(Word::Failed(reason)) => return Err(Error::Build(tidy(&reason))),
            Err(_) => return Err(Error::Envd("the builder's answer is cut short or malformed".into())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A builder that reads all that it is sent, and then says `answer`. It gives what it read.
    async fn ask(archive: Archive, answer: Vec<u8>) -> (Result<Space, String>, Vec<u8>) {
        let ((host, mut guest), (log, _events)) = (tokio::io::duplex(1024), Log::new());
        let builder = tokio::spawn(async move {
            let mut read = Vec::new();
            guest.read_to_end(&mut read).await.unwrap();
            let _ = guest.write_all(&answer).await;
            read
        });
        let outcome = carry_out(host, &Order::Unpack, Some(archive), &log).await;
        (outcome.map_err(|error| error.to_string()), builder.await.unwrap())
    }

    const DONE: &[u8] = b"{\"done\":{\"size_mib\":2,\"free_mib\":1}}\n";

    fn whole() -> Archive {
        Box::new(|out| out.write_all(b"tar").map_err(|error| oci::Error::Refused(error.to_string())))
    }

    #[tokio::test]
    async fn the_archive_follows_its_order() {
        let (outcome, read) = ask(whole(), DONE.into()).await;
        assert_eq!((outcome, &read[..]), (Ok(Space { size_mib: 2, free_mib: 1 }), &b"{\"op\":\"unpack\"}\ntar"[..]));
    }

    #[tokio::test]
    async fn an_archive_that_fails_its_check_fails_the_order_whatever_the_builder_says() {
        let forged: Archive = Box::new(|out| whole()(out).and(Err(oci::Error::Refused("wrong digest".into()))));
        assert_eq!(ask(forged, DONE.into()).await.0, Err("wrong digest".into()));
    }

    #[tokio::test]
    async fn an_endless_or_missing_answer_is_an_error() {
        for answer in [vec![b' '; 4 * MAX_WORD], Vec::new()] {
            assert!(ask(whole(), answer).await.0.unwrap_err().contains("cut short or malformed"));
        }
    }
}
