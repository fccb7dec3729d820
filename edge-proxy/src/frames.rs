//! Passes on a Connect stream in whole frames, so that the edge can end it properly if the guest stops in mid-frame.

use bytes::{Bytes, BytesMut};
use hotbed_protocol::envd::{
    Code, RpcError,
    frame::{self, END_FLAG, HEADER_LEN},
};

/// The largest frame that is held back until it is whole. The guest picks the size, so a larger one flows through.
const MAX_HELD: usize = 1 << 20;

#[derive(Debug, Default)]
pub(crate) struct Frames {
    /// The start of a frame, not yet passed on.
    held: BytesMut,
    /// How much is still to come of a frame that flows through.
    owed: usize,
    ended: bool,
}

impl Frames {
    /// Takes the next piece from the guest, and gives what may be passed on.
    pub(crate) fn push(&mut self, piece: Bytes) -> Bytes {
        if !self.held.is_empty() {
            self.held.extend_from_slice(&piece);
            let held = std::mem::take(&mut self.held);
            let ready = self.ready(&held);
            self.held = held;
            return self.held.split_to(ready).freeze();
        }
        let ready = self.ready(&piece);
        self.held = BytesMut::from(&piece[ready..]);
        piece.slice(..ready)
    }

    /// What to add so that the client has a well-formed stream, or `None` if it has part of a frame.
    pub(crate) fn ending(&mut self, message: &str) -> Option<Bytes> {
        if self.owed > 0 {
            return None;
        }
        let ended = std::mem::replace(&mut self.ended, true);
        Some(if ended { Bytes::new() } else { frame::end(Some(&RpcError::new(Code::Unavailable, message))) })
    }

    fn ready(&mut self, bytes: &[u8]) -> usize {
        let mut ready = self.owed.min(bytes.len());
        self.owed -= ready;
        while let Some(&[flag, len @ ..]) = bytes[ready..].first_chunk::<HEADER_LEN>() {
            let size = HEADER_LEN + u32::from_be_bytes(len) as usize;
            let here = size.min(bytes.len() - ready);
            if here < size && size <= MAX_HELD {
                break;
            }
            ready += here;
            self.owed = size - here;
            self.ended |= flag & END_FLAG != 0;
        }
        ready
    }
}

#[cfg(test)]
mod tests {
    use hotbed_protocol::envd::frame::{Decoder, Frame};

    use super::*;

    fn pass(frames: &mut Frames, stream: &[u8], piece_len: usize) -> Vec<u8> {
        stream.chunks(piece_len).flat_map(|piece| frames.push(Bytes::copy_from_slice(piece))).collect()
    }

    #[test]
    fn wherever_the_guest_stops_the_client_gets_whole_frames_and_one_end() {
        let messages = [frame::message(&"first"), frame::message(&[0; 9]), frame::message(&())];
        let stream = [&messages.concat(), &frame::end(None)[..]].concat();
        for (cut, piece_len) in (0..=stream.len()).flat_map(|cut| (1..=stream.len()).map(move |len| (cut, len))) {
            let (mut frames, mut client) = (Frames::default(), Decoder::new(100));
            client.push(&pass(&mut frames, &stream[..cut], piece_len));
            client.push(&frames.ending("gone").unwrap());
            let got: Vec<_> = std::iter::from_fn(|| client.next_frame().unwrap()).collect();
            assert!(client.is_empty());

            let whole = (1..=messages.len()).filter(|&count| messages[..count].concat().len() <= cut).count();
            let end = Frame::End((cut < stream.len()).then(|| RpcError::new(Code::Unavailable, "gone")));
            let sent = messages[..whole].iter().map(|message| Frame::Message(message.slice(HEADER_LEN..)));
            assert_eq!(got, sent.chain([end]).collect::<Vec<_>>(), "cut at {cut}, in pieces of {piece_len}");
        }
    }

    #[test]
    fn a_huge_frame_flows_through_and_cannot_be_ended_halfway() {
        let huge = frame::message(&"x".repeat(2 * MAX_HELD));
        let (first, rest) = huge.split_at(MAX_HELD + 7);
        let mut frames = Frames::default();
        assert_eq!(pass(&mut frames, first, 3000), first);
        assert_eq!(frames.ending("gone"), None);
        assert_eq!(pass(&mut frames, &[rest, &[0, 0]].concat(), 3000), rest);
        assert!(frames.ending("gone").is_some_and(|end| end[0] == END_FLAG));
    }

    #[test]
    fn fuzzed_frames_of_a_guest_pass_unchanged_however_they_are_cut() {
        hotbed_fuzz::fuzz(&[[frame::message(&"first"), frame::end(None)].concat()], |stream| {
            let [whole, cut] = [usize::MAX, 3].map(|piece_len| pass(&mut Frames::default(), stream, piece_len));
            assert!(whole == cut && stream.starts_with(&whole));
            whole == stream
        });
    }
}
