//! Candidate ÷ baseline, with an interval and a verdict.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{critical_t, logs, mean, variance};
use crate::metric::Better;

/// The chance that any of an experiment's equal targets gets a winner. The promise is 5%; the rest is
/// kept for noise that is not normal and for stopping when the intervals are tight.
const ALPHA: f64 = 0.04;

/// What a comparison concludes about the candidate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    /// Better than the baseline, in the metric's direction.
    Faster,
    /// Worse than the baseline.
    Slower,
    /// The whole interval lies within the margin.
    Equivalent,
    /// The samples allow both a real difference and none.
    Undecided,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Faster => "faster",
            Self::Slower => "slower",
            Self::Equivalent => "equivalent",
            Self::Undecided => "undecided",
        })
    }
}

/// How a ratio is judged.
#[derive(Clone, Copy, Debug)]
pub struct Criteria {
    /// The metric's direction.
    pub better: Better,
    /// Differences within this share count as none.
    pub margin: f64,
    /// How many candidates are compared in all. Intervals widen so that they hold together.
    pub candidates: usize,
}

/// Candidate ÷ baseline.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ratio {
    /// The geometric mean of the ratios.
    pub ratio: f64,
    /// Its interval. A single pair of samples has none.
    pub ci: Option<[f64; 2]>,
    /// What the interval shows.
    pub verdict: Verdict,
    /// If undecided, about how many more runs of each target would decide.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub more_runs: Option<usize>,
}

/// A mean difference of logarithms.
struct Difference {
    mean: f64,
    standard_error: f64,
    freedom: f64,
    runs: usize,
}

impl Ratio {
    /// From samples taken in pairs, index by index. `None` unless there are some and all are positive.
    pub fn paired(baseline: &[f64], candidate: &[f64], criteria: Criteria) -> Option<Self> {
        let differences: Vec<f64> =
            logs(candidate)?.iter().zip(logs(baseline)?).map(|(c, b)| c - b).collect();
        let runs = differences.len();
        let freedom = runs.checked_sub(1)? as f64;
        let standard_error = (variance(&differences) / runs as f64).sqrt();
        Some(Difference { mean: mean(&differences), standard_error, freedom, runs }.judge(criteria))
    }

    /// From samples taken at different times, by Welch's method. `None` as for [`Self::paired`].
    pub fn unpaired(baseline: &[f64], candidate: &[f64], criteria: Criteria) -> Option<Self> {
        let sides = [logs(baseline)?, logs(candidate)?];
        let runs = baseline.len().min(candidate.len());
        let fewest = runs.checked_sub(1)? as f64;
        let error_squared = |side: &Vec<f64>| variance(side) / side.len() as f64;
        let total: f64 = sides.iter().map(error_squared).sum();
        let weight: f64 =
            sides.iter().map(|side| error_squared(side).powi(2) / (side.len() - 1) as f64).sum();
        let freedom = if weight > 0.0 { total * total / weight } else { fewest };
        let mean = mean(&sides[1]) - mean(&sides[0]);
        Some(Difference { mean, standard_error: total.sqrt(), freedom, runs }.judge(criteria))
    }
}

impl Difference {
    fn judge(&self, Criteria { better, margin, candidates }: Criteria) -> Ratio {
        let ratio = self.mean.exp();
        if self.runs < 2 {
            return Ratio { ratio, ci: None, verdict: Verdict::Undecided, more_runs: Some(2) };
        }
        let alpha = ALPHA / candidates.max(1) as f64;
        let reach = critical_t(self.freedom, alpha) * self.standard_error;
        let (size, margin) = (self.mean.abs(), margin.ln_1p());
        let verdict = match better.merit(self.mean) {
            _ if size + reach <= margin => Verdict::Equivalent,
            gain if gain > reach => Verdict::Faster,
            gain if gain < -reach => Verdict::Slower,
            _ => Verdict::Undecided,
        };
        let more_runs =
            (verdict == Verdict::Undecided).then(|| self.runs_to_reach(size.max(margin - size), alpha));
        let ci = [self.mean - reach, self.mean + reach].map(|end| end.exp().min(f64::MAX));
        Ratio { ratio, ci: Some(ci), verdict, more_runs }
    }

    /// How many more runs would shrink the interval's half-width to `goal`, if the noise stays as it is.
    fn runs_to_reach(&self, goal: f64, alpha: f64) -> usize {
        const MOST: usize = 100_000;
        let suffices = |runs: usize| {
            let growth = runs as f64 / self.runs as f64;
            let freedom = (self.freedom + 1.0) * growth - 1.0;
            critical_t(freedom, alpha) * self.standard_error / growth.sqrt() < goal
        };
        let mut runs = self.runs + 1;
        while runs < MOST && !suffices(runs) {
            runs += runs.div_ceil(8);
        }
        runs - self.runs
    }
}
