//! Feeds a parser changed copies of good input.
//!
//! In an ordinary test that is a seeded and quick property test. `scripts/fuzz` builds the same test with coverage and
//! libFuzzer's runtime, which then takes over. So a target stands beside its parser, and can use what is private there.

use proptest::{
    collection::vec,
    prelude::*,
    sample::{Index, select},
    test_runner::{Config, RngSeed, TestRunner},
};

const CASES: u32 = 2000;
/// Numbers on which sizes and offsets go wrong.
const EDGES: [u64; 12] = [0, 1, 255, 512, 4096, 1 << 17, 1 << 31, (1 << 32) - 1, 1 << 40, 1 << 56, 1 << 63, u64::MAX];

#[derive(Debug, Clone)]
enum Change {
    Byte(u8),
    Number(u64),
    Insert(Vec<u8>),
    Remove(usize),
    Repeat(usize),
    End,
}

impl Change {
    fn any() -> impl Strategy<Value = Self> {
        prop_oneof![
            4 => any::<u8>().prop_map(Self::Byte),
            3 => select(&EDGES[..]).prop_map(Self::Number),
            2 => vec(any::<u8>(), 1..4).prop_map(Self::Insert),
            2 => (1..20usize).prop_map(Self::Remove),
            2 => (1..40usize).prop_map(Self::Repeat),
            1 => Just(Self::End),
        ]
    }

    fn apply(&self, input: &mut Vec<u8>, at: usize) {
        let rest = input.len() - at;
        let (replaced, new) = match self {
            Self::Byte(byte) => (1, vec![*byte]),
            Self::Number(number) => (8, number.to_le_bytes().into()),
            Self::Insert(bytes) => (0, bytes.clone()),
            Self::Remove(len) => (*len, Vec::new()),
            Self::Repeat(len) => (0, input[at..][..rest.min(*len)].into()),
            Self::End => (rest, Vec::new()),
        };
        input.splice(at..at + rest.min(replaced), new);
    }
}

/// Calls `target` with each of `seeds`, and with many changed copies. It says whether its parser took the input, and
/// panics if a promise was broken.
///
/// # Panics
///
/// With the smallest input that it finds to panic. Also if a seed is refused, since its copies would then show nothing.
pub fn fuzz(seeds: &[impl AsRef<[u8]>], target: impl Fn(&[u8]) -> bool) {
    let seeds: Vec<Vec<u8>> = seeds.iter().map(|seed| seed.as_ref().into()).collect();
    seeds.iter().for_each(|seed| assert!(target(seed), "the seed {} is refused", seed.escape_ascii()));
    #[cfg(fuzzing)]
    guided::run(&seeds, &target);

    let inputs = (select(seeds), vec((any::<Index>(), Change::any()), 1..4)).prop_map(|(mut input, changes)| {
        for (place, change) in changes {
            let at = place.index(input.len() + 1);
            change.apply(&mut input, at);
        }
        input
    });
    let config = Config { cases: CASES, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let test = |input: Vec<u8>| {
        target(&input);
        Ok(())
    };
    TestRunner::new(config).run(&inputs, test).expect("no input panics");
}

#[cfg(fuzzing)]
mod guided;
