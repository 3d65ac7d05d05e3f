//! The peak rate of double-precision arithmetic.

use std::hint::black_box;

use super::{STEPS, best_rate};
use crate::simd::{Isa, MAX_LANES, Simd};
use crate::{Pool, PoolError, with_simd};

/// Independent vectors: enough to cover four cycles of latency on three units, and few enough for 16 registers.
const CHAINS: usize = 12;

/// Floating-point operations a second on all of the pool's threads: the best of a few trials of some
/// milliseconds, with multiply-adds that never leave the registers. It means little in a debug build.
///
/// # Panics
/// If the CPU lacks `isa`.
pub fn f64_peak(pool: &mut Pool, isa: Isa) -> Result<f64, PoolError> {
    best_rate(pool, || multiply_adds(isa, STEPS))
}

/// Runs the chains for `steps`, and returns how many operations that took.
pub(crate) fn multiply_adds(isa: Isa, steps: usize) -> usize {
    if isa == Isa::Portable {
        // Baseline x86-64 has vectors of two, and no fused instruction.
        return chains(2 * CHAINS, steps, |x, factor, addend| x * factor + addend);
    }
    #[inline(always)]
    fn fused<S: Simd>(_: S, steps: usize) -> usize {
        chains(S::LANES / 2 * CHAINS, steps, f64::mul_add)
    }
    with_simd!(isa, |simd| fused(simd, steps))
}

#[inline(always)]
fn chains(numbers: usize, steps: usize, step: impl Fn(f64, f64, f64) -> f64) -> usize {
    let (mut values, factor, addend) = black_box(([1.0; MAX_LANES / 2 * CHAINS], 0.5, 0.25));
    for _ in 0..steps {
        for value in &mut values[..numbers] {
            *value = step(*value, factor, addend);
        }
    }
    black_box(values);
    2 * numbers * steps
}
