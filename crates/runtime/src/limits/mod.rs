//! The machine's limits, as measured now.

mod bandwidth;
mod f64_peak;
mod peaks;

use std::time::Instant;

pub use bandwidth::{Bandwidth, BandwidthError};
pub use f64_peak::f64_peak;
pub(crate) use f64_peak::multiply_adds;
pub use peaks::peak;

use crate::{Pool, PoolError};

/// Steps of each chain in one piece, which then takes some tens of microseconds.
const STEPS: usize = if cfg!(debug_assertions) { 10 } else { 20_000 };
const PIECES_PER_THREAD: usize = if cfg!(debug_assertions) { 2 } else { 100 };
const TRIALS: usize = 5;

/// The best rate of a few trials on all of the pool's threads. `piece` returns how many operations it did.
fn best_rate(pool: &mut Pool, piece: impl Fn() -> usize + Sync) -> Result<f64, PoolError> {
    let pieces = PIECES_PER_THREAD * pool.threads();
    let operations = piece() as f64 * pieces as f64;
    (0..TRIALS).try_fold(0.0, |best: f64, _| {
        let start = Instant::now();
        pool.for_each(pieces, |_| _ = piece())?;
        Ok(best.max(operations / start.elapsed().as_secs_f64()))
    })
}
