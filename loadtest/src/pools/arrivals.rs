//! When the starts of a simulated day come.

use std::{f64::consts::TAU, fmt};

use crate::noise::mix;

const DAY_S: f64 = 86_400.0;
/// How many starts a second the busiest hour of a day has.
const PEAK: f64 = 12.0;
/// A batch has up to this many starts, which come within this many seconds, and this is the mean time to the next.
const BATCH: (f64, f64, f64) = (40.0, 2.0, 120.0);
const BETWEEN_BATCHES: f64 = 0.2;

#[derive(Clone, Copy)]
pub(super) enum Pattern {
    /// So many independent starts a second.
    Steady(f64),
    /// Batches at random times, over a trickle.
    Bursty,
    /// A rate that rises from nothing at night to [`PEAK`], and falls again.
    Daily,
}

/// Numbers between 0 and 1, without end.
pub(super) fn chances(seed: u64) -> impl FnMut() -> f64 {
    let mut place = mix(seed);
    move || {
        place = place.wrapping_add(1);
        ((mix(place) >> 11) as f64 + 0.5) / (1_u64 << 53) as f64
    }
}

fn independent(rate: f64, seed: u64) -> impl Iterator<Item = f64> {
    let mut chance = chances(seed);
    std::iter::successors(Some(0.0), move |at| Some(at - chance().ln() / rate)).skip(1).take_while(|&at| at < DAY_S)
}

impl Pattern {
    /// In seconds, in order.
    pub(super) fn starts(self, seed: u64) -> Vec<f64> {
        let (mut chance, (most, within, apart)) = (chances(!seed), BATCH);
        let mut starts = match self {
            Self::Steady(rate) => Vec::from_iter(independent(rate, seed)),
            Self::Daily => independent(PEAK, seed)
                .filter(|at| chance() < ((1.0 - (TAU * at / DAY_S).cos()) / 2.0).powi(2))
                .collect(),
            Self::Bursty => {
                let batch = |at| Vec::from_iter((0..(most * chance()).ceil() as u32).map(|_| at + within * chance()));
                independent(1.0 / apart, mix(seed)).flat_map(batch).chain(independent(BETWEEN_BATCHES, seed)).collect()
            }
        };
        starts.sort_by(f64::total_cmp);
        starts
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Steady(rate) => write!(f, "Steady at {rate} a second"),
            Self::Bursty => f.write_str("Bursty"),
            Self::Daily => f.write_str("Daily"),
        }
    }
}
