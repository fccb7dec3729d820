//! One process's output on its way to any number of readers.
//!
//! The reader that is furthest ahead sets the pace, so a sole reader gets every byte and a stuck one holds nobody
//! else up. A reader that falls too far behind is cut off. With no reader the process runs freely, and the newest
//! output is kept for the next one.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use bytes::Bytes;
use hotbed_protocol::envd::process::{End, Output};

/// The most that is read from a process, or sent in one event.
pub(super) const CHUNK_LEN: usize = 64 << 10;
/// How far the process may be ahead of its first reader.
const WINDOW: Extent = Extent { bytes: 128 << 10, chunks: 1024 };
/// How much is kept while there is no reader.
const KEPT: Extent = Extent { bytes: 1 << 20, chunks: 8192 };
/// How far a reader may be behind the process while another is ahead.
const MAX_LAG: Extent = Extent { bytes: 2 << 20, chunks: 16_384 };
/// What a chunk takes in memory beyond its bytes, about.
const CHUNK_OVERHEAD: usize = 64;

/// An amount of output. Chunks count too, since a process can switch streams after every byte.
#[derive(Debug, Clone, Copy)]
struct Extent {
    bytes: u64,
    chunks: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Stream {
    Stdout,
    Stderr,
    Pty,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct ReaderId(u64);

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Next {
    Data(Output),
    End(End),
    /// The reader has all that there is so far.
    Wait,
    CutOff,
}

/// Positions count the bytes of all streams since the start.
struct Chunk {
    start: u64,
    stream: Stream,
    bytes: Vec<u8>,
}

impl Chunk {
    fn end(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }
}

pub(super) struct Fanout {
    chunks: VecDeque<Chunk>,
    written: u64,
    /// Where the next reader starts. All before it was received by somebody, or given up.
    received: u64,
    /// Bytes given up since this was last asked.
    lost: u64,
    readers: Vec<(ReaderId, u64)>,
    next_reader: u64,
    end: Option<End>,
    /// The memory that all processes hold for readers to come, and this one's part of it.
    all_kept: Arc<AtomicUsize>,
    kept: usize,
}

impl Fanout {
    pub(super) fn new(all_kept: Arc<AtomicUsize>) -> Self {
        let (chunks, readers) = (VecDeque::new(), Vec::new());
        Self { chunks, written: 0, received: 0, lost: 0, readers, next_reader: 0, end: None, all_kept, kept: 0 }
    }

    pub(super) fn attach(&mut self) -> ReaderId {
        let id = ReaderId(self.next_reader);
        self.next_reader += 1;
        self.readers.push((id, self.received));
        self.tidy();
        id
    }

    pub(super) fn detach(&mut self, id: ReaderId) {
        self.readers.retain(|reader| reader.0 != id);
        self.tidy();
    }

    /// Whether to read more from the process.
    pub(super) fn has_room(&self) -> bool {
        self.lead().is_none_or(|lead| !self.exceeds(lead, WINDOW))
    }

    pub(super) fn push(&mut self, stream: Stream, bytes: &[u8]) {
        match self.chunks.back_mut() {
            Some(last) if last.stream == stream && last.bytes.len() + bytes.len() <= CHUNK_LEN => {
                last.bytes.extend_from_slice(bytes);
            }
            _ => self.chunks.push_back(Chunk { start: self.written, stream, bytes: bytes.to_vec() }),
        }
        self.written += bytes.len() as u64;
        let lead = self.lead();
        let mut readers = std::mem::take(&mut self.readers);
        readers.retain(|&(_, position)| Some(position) == lead || !self.exceeds(position, MAX_LAG));
        self.readers = readers;
        self.tidy();
    }

    pub(super) fn finish(&mut self, end: End) {
        self.end = Some(end);
    }

    pub(super) fn has_ended(&self) -> bool {
        self.end.is_some()
    }

    pub(super) fn next(&mut self, id: ReaderId) -> Next {
        let Some(index) = self.readers.iter().position(|reader| reader.0 == id) else { return Next::CutOff };
        let position = self.readers[index].1;
        let Some(chunk) = self.chunks.get(self.index_at(position)) else {
            return self.end.clone().map_or(Next::Wait, Next::End);
        };
        let bytes = Bytes::copy_from_slice(&chunk.bytes[(position - chunk.start) as usize..]);
        let data = match chunk.stream {
            Stream::Stdout => Output::Stdout(bytes),
            Stream::Stderr => Output::Stderr(bytes),
            Stream::Pty => Output::Pty(bytes),
        };
        self.readers[index].1 = chunk.end();
        self.received = self.received.max(chunk.end());
        self.tidy();
        Next::Data(data)
    }

    /// Where the reader stands, if there is output beyond that.
    pub(super) fn unread_from(&self, id: ReaderId) -> Option<u64> {
        self.readers.iter().find(|reader| reader.0 == id).map(|reader| reader.1).filter(|&at| at < self.written)
    }

    /// Keeps for the next reader what [`Self::next`] gave from `start` on, unless later output counts as received.
    pub(super) fn give_back(&mut self, start: u64, data: &Output) {
        let (stream, bytes) = match data {
            Output::Stdout(bytes) => (Stream::Stdout, bytes),
            Output::Stderr(bytes) => (Stream::Stderr, bytes),
            Output::Pty(bytes) => (Stream::Pty, bytes),
        };
        if start + bytes.len() as u64 != self.received {
            return;
        }
        // Some or all of it may still be here for a slower reader.
        let missing = self.chunks.front().map_or(self.written, |first| first.start).saturating_sub(start);
        if missing > 0 {
            self.chunks.push_front(Chunk { start, stream, bytes: bytes[..missing as usize].to_vec() });
        }
        self.received = start;
        self.tidy();
    }

    /// Frees what is kept for a reader to come.
    pub(super) fn give_up_kept(&mut self) {
        if self.readers.is_empty() {
            self.give_up_to(self.written);
            self.tidy();
        }
    }

    pub(super) fn take_lost(&mut self) -> u64 {
        std::mem::take(&mut self.lost)
    }

    fn lead(&self) -> Option<u64> {
        self.readers.iter().map(|reader| reader.1).max()
    }

    /// The chunk that holds `position`.
    fn index_at(&self, position: u64) -> usize {
        self.chunks.partition_point(|chunk| chunk.end() <= position)
    }

    fn exceeds(&self, position: u64, limit: Extent) -> bool {
        self.written - position > limit.bytes || self.chunks.len() - self.index_at(position) > limit.chunks
    }

    fn give_up_to(&mut self, position: u64) {
        self.lost += position.saturating_sub(self.received);
        self.received = self.received.max(position);
    }

    /// Drops what no reader, present or to come, can be given.
    fn tidy(&mut self) {
        if self.readers.is_empty() {
            self.give_up_to(self.written.saturating_sub(KEPT.bytes));
            if let Some(oldest) = self.chunks.len().checked_sub(KEPT.chunks) {
                self.give_up_to(self.chunks[oldest].start);
            }
        }
        let needed = self.readers.iter().map(|reader| reader.1).fold(self.received, u64::min);
        self.chunks.drain(..self.index_at(needed));
        if self.chunks.is_empty() {
            self.chunks.shrink_to(4);
        }
        let kept = match self.chunks.front() {
            Some(first) if self.readers.is_empty() => {
                (self.written - first.start) as usize + self.chunks.len() * CHUNK_OVERHEAD
            }
            _ => 0,
        };
        self.all_kept.fetch_add(kept, Ordering::Relaxed);
        self.all_kept.fetch_sub(std::mem::replace(&mut self.kept, kept), Ordering::Relaxed);
    }
}

impl Drop for Fanout {
    fn drop(&mut self) {
        self.all_kept.fetch_sub(self.kept, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fanout() -> Fanout {
        Fanout::new(Arc::default())
    }

    /// Bytes in which a shift or a gap shows.
    fn pattern(len: usize) -> Vec<u8> {
        (0..len).map(|index| (index % 251) as u8).collect()
    }

    fn drain(fanout: &mut Fanout, reader: ReaderId) -> Vec<u8> {
        let mut all = Vec::new();
        while let Next::Data(Output::Stdout(bytes) | Output::Stderr(bytes) | Output::Pty(bytes)) = fanout.next(reader) {
            all.extend_from_slice(&bytes);
        }
        all
    }

    fn held(fanout: &Fanout) -> usize {
        fanout.chunks.iter().map(|chunk| chunk.bytes.len()).sum()
    }

    #[test]
    fn a_sole_reader_holds_the_process_back_and_gets_every_byte() {
        let (mut fanout, output) = (fanout(), pattern(5 << 20));
        let reader = fanout.attach();
        let mut got = Vec::new();
        for piece in output.chunks(5000) {
            if !fanout.has_room() {
                got.extend(drain(&mut fanout, reader));
                assert!(fanout.has_room());
            }
            fanout.push(Stream::Stdout, piece);
            assert!(held(&fanout) <= WINDOW.bytes as usize + CHUNK_LEN);
        }
        got.extend(drain(&mut fanout, reader));
        assert!(got == output);
    }

    #[test]
    fn a_stuck_reader_holds_nobody_up_and_is_told_when_it_is_cut_off() {
        let (mut fanout, output) = (fanout(), pattern(5 << 20));
        let (stuck, lively) = (fanout.attach(), fanout.attach());
        let mut got = Vec::new();
        for piece in output.chunks(CHUNK_LEN) {
            assert!(fanout.has_room());
            fanout.push(Stream::Stdout, piece);
            got.extend(drain(&mut fanout, lively));
            assert!(held(&fanout) <= MAX_LAG.bytes as usize);
        }
        assert!(got == output);
        fanout.finish(End::default());
        assert_eq!(fanout.next(stuck), Next::CutOff);
    }

    #[test]
    fn a_reader_that_is_left_alone_keeps_its_place() {
        let (mut fanout, output) = (fanout(), pattern(MAX_LAG.bytes as usize + CHUNK_LEN));
        let (slow, fast) = (fanout.attach(), fanout.attach());
        let (early, late) = output.split_at(MAX_LAG.bytes as usize);
        for piece in early.chunks(CHUNK_LEN) {
            fanout.push(Stream::Stdout, piece);
            drain(&mut fanout, fast);
        }
        fanout.detach(fast);
        assert!(!fanout.has_room());
        fanout.push(Stream::Stdout, late);
        assert!(drain(&mut fanout, slow) == output);
    }

    #[test]
    fn the_next_reader_gets_the_last_mebibyte_that_nobody_received_and_later_ones_only_the_end() {
        let (mut fanout, output) = (fanout(), pattern(3 << 20));
        for piece in output.chunks(5000) {
            assert!(fanout.has_room());
            fanout.push(Stream::Stdout, piece);
        }
        fanout.finish(End::default());
        assert_eq!(fanout.take_lost(), 2 << 20);
        let next = fanout.attach();
        assert!(drain(&mut fanout, next) == output[2 << 20..]);
        let later = fanout.attach();
        assert_eq!(fanout.next(later), Next::End(End::default()));
    }

    #[test]
    fn a_reader_that_returns_goes_on_where_it_left_and_streams_keep_their_order() {
        let mut fanout = fanout();
        let first = fanout.attach();
        fanout.push(Stream::Stdout, b"seen");
        drain(&mut fanout, first);
        fanout.push(Stream::Stdout, b"a");
        fanout.detach(first);
        fanout.push(Stream::Stderr, b"b");
        let second = fanout.attach();
        assert_eq!(fanout.next(second), Next::Data(Output::Stdout("a".into())));
        assert_eq!(fanout.next(second), Next::Data(Output::Stderr("b".into())));
        assert_eq!(fanout.next(second), Next::Wait);
    }

    #[test]
    fn output_that_is_given_back_goes_to_the_next_reader_once() {
        for has_slower_reader in [false, true] {
            let mut fanout = fanout();
            let first = fanout.attach();
            if has_slower_reader {
                fanout.attach();
            }
            let given = [b"a", b"b", b"c"].map(|piece| {
                fanout.push(Stream::Stdout, piece);
                let start = fanout.unread_from(first).unwrap();
                let Next::Data(data) = fanout.next(first) else { panic!("there is output") };
                (start, data)
            });
            fanout.push(Stream::Stderr, b"d");
            for index in [0, 2, 2, 1] {
                fanout.give_back(given[index].0, &given[index].1);
            }
            fanout.detach(first);
            let second = fanout.attach();
            assert_eq!(drain(&mut fanout, second), b"bcd");
        }
    }

    #[test]
    fn switching_streams_at_every_byte_stays_bounded_and_the_total_is_given_back() {
        let all_kept = Arc::new(AtomicUsize::new(0));
        let mut fanout = Fanout::new(all_kept.clone());
        for stream in [Stream::Stdout, Stream::Stderr].repeat(2 * KEPT.chunks) {
            fanout.push(stream, b"x");
        }
        assert_eq!(all_kept.load(Ordering::Relaxed), KEPT.chunks * (1 + CHUNK_OVERHEAD));
        drop(fanout);
        assert_eq!(all_kept.load(Ordering::Relaxed), 0);
    }
}
