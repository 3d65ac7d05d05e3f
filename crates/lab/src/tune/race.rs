//! A search on a budget: candidates run in rounds, and those that fall behind are dropped.

use rand::SeedableRng;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;

use crate::metric::Better;
use crate::stats::{Criteria, Ratio, Verdict, median};

/// A candidate whose best run is this far behind the leader's median needs no statistics.
const HOPELESS: f64 = 1.25;

/// The state of a race. Target 0 is the baseline: it runs in every round and is never dropped.
#[derive(Debug)]
pub struct Race {
    candidates: Vec<usize>,
    runs_left: usize,
    rounds: usize,
}

impl Race {
    /// A race of `targets` that makes at most `budget` runs. If that is too few to try them all and then
    /// narrow them down, a random selection takes part.
    pub fn new(targets: usize, budget: usize, seed: u64) -> Self {
        let mut candidates: Vec<usize> = (1..targets).collect();
        candidates.shuffle(&mut SmallRng::seed_from_u64(seed));
        if targets > budget {
            candidates.truncate((budget / 2).max(1));
        }
        candidates.sort_unstable();
        Self { candidates, runs_left: budget, rounds: 0 }
    }

    /// The targets to run next, or `None` when the race is over.
    pub fn next_round(&self) -> Option<Vec<usize>> {
        let is_open = self.candidates.len() > 1 || (self.candidates.len() == 1 && self.rounds < 3);
        let field: Vec<usize> = [0].into_iter().chain(self.candidates.iter().copied()).collect();
        (is_open && field.len() <= self.runs_left).then_some(field)
    }

    /// Ends a round. `samples` gives a target's values in all rounds so far, or `None` if a run of it failed.
    pub fn advance(&mut self, better: Better, samples: impl Fn(usize) -> Option<Vec<f64>>) {
        self.rounds += 1;
        self.runs_left = self.runs_left.saturating_sub(self.candidates.len() + 1);
        let mut field: Vec<(usize, Vec<f64>)> =
            self.candidates.iter().filter_map(|&index| Some((index, samples(index)?))).collect();
        field.sort_by(|(_, a), (_, b)| better.merit(median(b)).total_cmp(&better.merit(median(a))));
        if let Some((_, leader)) = field.first().cloned() {
            let criteria = Criteria { better, margin: 0.0, candidates: 1 };
            let is_beaten = |samples: &[f64]| {
                let is_far_behind =
                    |&sample: &f64| better.merit((sample / median(&leader)).ln()) < -HOPELESS.ln();
                let ratio = Ratio::paired(&leader, samples, criteria);
                self.rounds > 1
                    && (samples.iter().all(is_far_behind)
                        || ratio.is_some_and(|r| r.verdict == Verdict::Slower))
            };
            field.retain(|(_, samples)| !is_beaten(samples));
        }
        // No round may take more than half of what is left, so the field narrows as the budget runs out.
        field.truncate((self.runs_left / 2).saturating_sub(1).max(1));
        self.candidates = field.into_iter().map(|(index, _)| index).collect();
        self.candidates.sort_unstable();
    }
}
