//! The framing of streaming calls: a flag byte, a length in four big-endian bytes, and that much JSON.

use bytes::{Buf, Bytes, BytesMut};
use serde::{Deserialize, Serialize};

use super::RpcError;

/// The bytes before a frame's JSON.
pub const HEADER_LEN: usize = 5;
/// The flag of a frame that holds a message.
pub const MESSAGE_FLAG: u8 = 0;
/// The flag of the frame that ends a response.
pub const END_FLAG: u8 = 2;

#[derive(Serialize, Deserialize)]
struct EndOfStream<E> {
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<E>,
}

/// The frame that holds `message`.
///
/// # Panics
///
/// If `message` has no JSON form of under 4 GiB.
pub fn message(message: &impl Serialize) -> Bytes {
    encode(MESSAGE_FLAG, message)
}

/// The frame that ends a response, with the reason if the call failed.
pub fn end(error: Option<&RpcError>) -> Bytes {
    encode(END_FLAG, &EndOfStream { error })
}

fn encode(flag: u8, value: &impl Serialize) -> Bytes {
    let mut frame = Vec::with_capacity(128);
    frame.extend([flag, 0, 0, 0, 0]);
    serde_json::to_writer(&mut frame, value).expect("messages have a JSON form");
    let len = u32::try_from(frame.len() - HEADER_LEN).expect("messages are under 4 GiB");
    frame[1..HEADER_LEN].copy_from_slice(&len.to_be_bytes());
    frame.into()
}

/// A whole frame.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Frame {
    /// The JSON of a message.
    Message(Bytes),
    /// The end of a response, with the reason if the call failed.
    End(Option<RpcError>),
}

/// Why a stream cannot be read further.
#[derive(Debug, thiserror::Error)]
pub enum FrameError {
    /// A header announces more than the decoder accepts.
    #[error("a frame of {len} bytes is over the limit of {limit}")]
    TooLarge {
        /// What it announces.
        len: usize,
        /// What the decoder accepts.
        limit: usize,
    },
    /// A frame is compressed, or the stream is not made of frames.
    #[error("a frame has the flag {0}; only uncompressed messages (0) and the end (2) are understood")]
    Flag(u8),
    /// The last frame holds something else than an outcome.
    #[error("the frame that ends the stream is malformed")]
    End(#[source] serde_json::Error),
}

/// Cuts a stream into frames, however it arrives. Drained after each [`push`](Self::push), it holds at most one frame
/// and one piece.
#[derive(Debug)]
pub struct Decoder {
    buffer: BytesMut,
    limit: usize,
}

impl Decoder {
    /// A decoder that refuses frames with more than `limit` bytes of JSON.
    pub fn new(limit: usize) -> Self {
        Self { buffer: BytesMut::new(), limit }
    }

    /// Adds the next piece of the stream.
    pub fn push(&mut self, piece: &[u8]) {
        self.buffer.extend_from_slice(piece);
    }

    /// Takes the next frame, if all of it has arrived.
    pub fn next_frame(&mut self) -> Result<Option<Frame>, FrameError> {
        let Some(&[flag, len @ ..]) = self.buffer.first_chunk::<HEADER_LEN>() else { return Ok(None) };
        if flag != MESSAGE_FLAG && flag != END_FLAG {
            return Err(FrameError::Flag(flag));
        }
        let len = u32::from_be_bytes(len) as usize;
        if len > self.limit {
            return Err(FrameError::TooLarge { len, limit: self.limit });
        }
        if self.buffer.len() < HEADER_LEN + len {
            return Ok(None);
        }
        self.buffer.advance(HEADER_LEN);
        let json = self.buffer.split_to(len).freeze();
        if flag == MESSAGE_FLAG {
            return Ok(Some(Frame::Message(json)));
        }
        let end: EndOfStream<RpcError> = serde_json::from_slice(&json).map_err(FrameError::End)?;
        Ok(Some(Frame::End(end.error)))
    }

    /// Whether nothing is left over. A stream that ends otherwise was cut inside a frame.
    pub fn is_empty(&self) -> bool {
        self.buffer.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::envd::Code;

    #[test]
    fn frames_come_out_the_same_wherever_the_stream_is_cut() {
        let error = RpcError::new(Code::NotFound, "gone");
        let stream = [message(&[1, 2]), end(None), end(Some(&error))].concat();
        assert!(stream.starts_with(b"\0\0\0\0\x05[1,2]\x02\0\0\0\x02{}"));
        for piece_len in 1..=stream.len() {
            let mut decoder = Decoder::new(100);
            let mut frames = Vec::new();
            for piece in stream.chunks(piece_len) {
                decoder.push(piece);
                frames.extend(std::iter::from_fn(|| decoder.next_frame().unwrap()));
            }
            assert_eq!(frames, [Frame::Message("[1,2]".into()), Frame::End(None), Frame::End(Some(error.clone()))]);
            assert!(decoder.is_empty());
        }
    }

    #[test]
    fn a_bad_frame_is_refused_from_its_header_alone() {
        let refusal = |header: &[u8]| {
            let mut decoder = Decoder::new(4);
            decoder.push(header);
            decoder.next_frame().unwrap_err()
        };
        assert!(matches!(refusal(&[0, 0, 0, 0, 5]), FrameError::TooLarge { len: 5, limit: 4 }));
        assert!(matches!(refusal(&[1, 0, 0, 0, 1]), FrameError::Flag(1)));
    }

    #[test]
    fn fuzzed_streams_from_envd_give_the_same_events_however_they_are_cut() {
        let events = [
            r#"{"start":{"pid":"7"}}"#,
            r#"{"data":{"stdout":"_-8"}}"#,
            r#"{"keepalive":{}}"#,
            r#"{"end":{"exitCode":-1,"exited":true,"status":"signal: killed"}}"#,
        ];
        let framed = |event: &str| message(&serde_json::json!({"event": event.parse::<serde_json::Value>().unwrap()}));
        let seeds = events.map(|event| [framed(event), end(Some(&RpcError::new(Code::NotFound, "gone")))].concat());
        hotbed_fuzz::fuzz(&seeds, |stream| {
            let [whole, cut] = [usize::MAX, 3].map(|piece_len| {
                let (mut decoder, mut frames) = (Decoder::new(100), Vec::new());
                for piece in stream.chunks(piece_len) {
                    decoder.push(piece);
                    while let Some(frame) = decoder.next_frame().ok()? {
                        frames.push(frame);
                    }
                }
                Some(frames)
            });
            assert_eq!(whole, cut);
            let Some([Frame::Message(json), ..]) = whole.as_deref() else { return false };
            serde_json::from_slice::<crate::envd::process::EventResponse>(json).is_ok()
        });
    }
}
