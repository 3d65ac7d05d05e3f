//! How long a pool's threads wait within a stretch of time.

use std::fmt;
use std::time::Duration;

use super::board::Board;
use super::sync::Arc;

/// Reads a pool's counters between stages, on the thread that runs them. A reading costs a cache miss a worker.
pub struct WaitMeter {
    board: Arc<Board>,
    seconds_per_tick: f64,
    help: u64,
}

impl WaitMeter {
    pub(super) fn new(board: Arc<Board>, seconds_per_tick: f64) -> Self {
        Self { help: help(&board), board, seconds_per_tick }
    }

    /// The part of `stretch` in which the average thread had no work, if every stage since the last lap was
    /// within it. Between stages the caller counts as working and the others as waiting.
    pub fn lap(&mut self, stretch: Duration) -> Duration {
        let before = std::mem::replace(&mut self.help, help(&self.board));
        let help = self.help.wrapping_sub(before).cast_signed() as f64 * self.seconds_per_tick;
        let (stretch, threads) = (stretch.as_secs_f64(), self.board.counters().len() as f64);
        Duration::from_secs_f64((stretch - (stretch + help) / threads).clamp(0.0, stretch))
    }
}

/// The ticks of work that the workers added to the caller's, less those that it spent waiting for them.
fn help(board: &Board) -> u64 {
    let mut counters = board.counters();
    let waited = counters.next().map_or(0, |caller| caller.wait_ticks());
    counters.fold(waited.wrapping_neg(), |total, worker| total.wrapping_add(worker.work_ticks()))
}

impl fmt::Debug for WaitMeter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WaitMeter").finish_non_exhaustive()
    }
}
