//! Bytes that do not compress, and are the same in every run.

/// SplitMix64's output for this place in its sequence.
pub(crate) fn mix(number: u64) -> u64 {
    let value = number.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}

/// Fills `buffer` with the bytes from `offset` on. Both are in whole words.
pub(crate) fn fill(buffer: &mut [u8], offset: u64) {
    for (word, number) in buffer.as_chunks_mut::<8>().0.iter_mut().zip(offset / 8..) {
        *word = mix(number).to_le_bytes();
    }
}
