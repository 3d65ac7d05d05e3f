//! Chooses the scales that make a tile of weights lose least in rounding.
//!
//! A group is the weights that share a scale. The tile is transposed so that each group lies in one vector
//! lane, and no sum ever crosses lanes. The search has two stages:
//!
//! 1. Round the group to grids of several pitches, refit scale and minimum to each set of codes by least
//!    squares, and keep the best.
//! 2. Where the format stores group scales as small integers, try the integers around the ideal ones, each
//!    with its own rounding, so that the error of the scales is part of what is minimised.
//!
//! Errors in large weights count for more: clipping those harms a model beyond their share of squared error.

use std::ops::Range;

use half::f16;
use ridge_runtime::simd::{Floats, Simd, Words};

use super::grid::{Best, Code, GROUPS, Grid, PerGroup, Rounding, Scales, TINY, if_negative, reciprocal};
use super::layout::Block;

/// The importance of a zero; a weight of its group's mean magnitude has one more.
const IMPORTANCE_FLOOR: f32 = 1.25;

type Tile<const SIZE: usize> = [[f32; SIZE]; GROUPS];

/// The chosen scales: for each group, its block's half-precision numbers times integers of its own.
pub(super) struct Fit {
    units: Grid<PerGroup>,
    multiples: Grid<PerGroup>,
}

impl Fit {
    #[inline(always)]
    pub fn search<S: Simd, const SIZE: usize, const PER_BLOCK: usize>(
        simd: S,
        code: Code,
        tile: &Tile<SIZE>,
    ) -> Self {
        let weights = transpose(tile);
        let mut importance = [[0.0; GROUPS]; SIZE];
        let mut ideal = Grid::splat(0.0);
        for lane in (0..GROUPS).step_by(S::LANES) {
            weigh(simd, &weights, &mut importance, lane);
            ideal.store(lane, Lanes { simd, code, weights: &weights, importance: &importance, lane }.fit());
        }
        let Scales::Integers(lowest, highest) = code.scales else {
            let units = Grid { scale: to_halves(simd, ideal.scale), minimum: to_halves(simd, ideal.minimum) };
            return Self { units, multiples: Grid::splat(1.0) };
        };

        let farthest = if lowest < 0.0 { lowest } else { highest };
        let units = Grid {
            scale: to_halves(simd, block_units::<PER_BLOCK>(ideal.scale, farthest)),
            minimum: to_halves(simd, block_units::<PER_BLOCK>(ideal.minimum, farthest)),
        };
        let mut multiples = Grid::splat(0.0);
        for lane in (0..GROUPS).step_by(S::LANES) {
            let lanes = Lanes { simd, code, weights: &weights, importance: &importance, lane };
            multiples
                .store(lane, lanes.snap(ideal.load(simd, lane), units.load(simd, lane), lowest, highest));
        }
        Self { units, multiples }
    }

    /// The nearest code to each weight.
    #[inline(always)]
    pub fn codes<S: Simd, const SIZE: usize>(
        &self,
        simd: S,
        code: Code,
        tile: &Tile<SIZE>,
    ) -> [[u8; SIZE]; GROUPS] {
        let (mut slopes, mut intercepts) = ([0.0; GROUPS], [0.0; GROUPS]);
        for lane in (0..GROUPS).step_by(S::LANES) {
            let rounding =
                Rounding::new(simd, code, self.units.load(simd, lane).times(self.multiples.load(simd, lane)));
            rounding.slope.store(&mut slopes[lane..]);
            rounding.intercept.store(&mut intercepts[lane..]);
        }
        let mut codes = [[0; SIZE]; GROUPS];
        for group in 0..GROUPS {
            let rounding = Rounding {
                simd,
                code,
                slope: simd.splat(slopes[group]),
                intercept: simd.splat(intercepts[group]),
            };
            for at in (0..SIZE).step_by(S::LANES) {
                rounding.code(simd.load(&tile[group][at..])).store_bytes(&mut codes[group][at..]);
            }
        }
        codes
    }

    /// The block that these groups make up.
    #[inline(always)]
    pub fn block<'a>(&'a self, groups: Range<usize>, codes: &'a [u8]) -> Block<'a> {
        Block {
            scale: f16::from_f32(self.units.scale[groups.start]),
            minimum: f16::from_f32(self.units.minimum[groups.start]),
            group_scales: &self.multiples.scale[groups.clone()],
            group_minimums: &self.multiples.minimum[groups],
            codes,
        }
    }
}

/// As many groups as a vector has lanes.
struct Lanes<'a, S, const SIZE: usize> {
    simd: S,
    code: Code,
    weights: &'a [PerGroup; SIZE],
    importance: &'a [PerGroup; SIZE],
    lane: usize,
}

impl<S: Simd, const SIZE: usize> Lanes<'_, S, SIZE> {
    /// Weight `i` of each group, and its importance.
    #[inline(always)]
    fn at(&self, i: usize) -> (S::Floats, S::Floats) {
        (self.simd.load(&self.weights[i][self.lane..]), self.simd.load(&self.importance[i][self.lane..]))
    }

    /// The first stage: the best grid, were scales stored exactly.
    #[inline(always)]
    fn fit(&self) -> Grid<S::Floats> {
        let Self { simd, code, .. } = *self;
        let zero = simd.splat(0.0);
        let (mut low, mut high, mut total, mut total_x) = (zero, simd.splat(f32::MIN), zero, zero);
        for i in 0..SIZE {
            let (x, w) = self.at(i);
            (low, high, total, total_x) = (low.min(x), high.max(x), total + w, w.mul_add(x, total_x));
        }
        let mut best = Best::new(simd, self.spanning(low, high, 0.0, 0.0));
        for trial in 0..code.trials {
            let excess =
                code.reach.0 + (code.reach.1 - code.reach.0) * trial as f32 / (code.trials - 1) as f32;
            let shifts: &[f32] = if code.has_minimum() { &[-0.25, 0.0, 0.25] } else { &[0.0] };
            for &shift in shifts {
                let (grid, error) = self.refit(self.spanning(low, high, excess, shift), total, total_x);
                best.consider(grid, error);
            }
        }
        best.grid
    }

    /// The grid that the group's range exceeds by `excess` steps, moved by `shift` steps.
    #[inline(always)]
    fn spanning(&self, low: S::Floats, high: S::Floats, excess: f32, shift: f32) -> Grid<S::Floats> {
        let Self { simd, code, .. } = *self;
        if code.has_minimum() {
            let scale = (high - low) * simd.splat((code.highest + excess).recip());
            return Grid { scale, minimum: scale * simd.splat(shift - excess / 2.0) - low };
        }
        // There is one code more below zero than above, so the scale's sign gives it to the extreme weight.
        let extreme = if_negative(low + high, low, high);
        Grid { scale: extreme * simd.splat((code.lowest - excess).recip()), minimum: simd.splat(0.0) }
    }

    /// The least-squares grid for the codes that `grid` gives, and its error less a constant.
    #[inline(always)]
    fn refit(
        &self,
        grid: Grid<S::Floats>,
        total: S::Floats,
        total_x: S::Floats,
    ) -> (Grid<S::Floats>, S::Floats) {
        let (zero, tiny) = (self.simd.splat(0.0), self.simd.splat(TINY));
        let rounding = Rounding::new(self.simd, self.code, grid);
        let (mut total_q, mut total_qq, mut total_qx) = (zero, zero, zero);
        for i in 0..SIZE {
            let (x, w) = self.at(i);
            let q = rounding.code(x).to_floats();
            let wq = w * q;
            (total_q, total_qq, total_qx) = (total_q + wq, wq.mul_add(q, total_qq), wq.mul_add(x, total_qx));
        }
        if !self.code.has_minimum() {
            let scale = total_qx / total_qq.max(tiny);
            return (Grid { scale, minimum: zero }, zero - scale * total_qx);
        }
        // Equal codes leave the fit undetermined, so the floor stands in for a determinant that is only noise.
        let determinant =
            (total * total_qq - total_q * total_q).max(total * total_qq * self.simd.splat(1e-4));
        let free_minimum = (total_q * total_qx - total_qq * total_x) / determinant.max(tiny);
        // Neither number may be negative: each is refitted to what the other has become.
        let scale = (free_minimum.max(zero).mul_add(total_q, total_qx) / total_qq.max(tiny)).max(zero);
        let minimum = ((scale * total_q - total_x) / total).max(zero);
        let aligned = minimum.mul_add(total_q, total_qx);
        let error = scale * (scale * total_qq - aligned - aligned)
            + minimum * minimum.mul_add(total, total_x + total_x);
        (Grid { scale, minimum }, error)
    }

    /// The second stage: the best integer multiples of `units` near `ideal`.
    #[inline(always)]
    fn snap(
        &self,
        ideal: Grid<S::Floats>,
        units: Grid<S::Floats>,
        lowest: f32,
        highest: f32,
    ) -> Grid<S::Floats> {
        let simd = self.simd;
        let (lowest, highest) = (simd.splat(lowest), simd.splat(highest));
        let scale = ideal.scale * reciprocal(simd, units.scale);
        let minimum = ideal.minimum * reciprocal(simd, units.minimum);
        let mut best = Best::new(simd, Grid { scale: highest, minimum: highest });
        for scale_step in [0.0, -1.0, 1.0] {
            let minimum_steps: &[f32] = if self.code.has_minimum() { &[0.0, -1.0, 1.0] } else { &[0.0] };
            for &minimum_step in minimum_steps {
                let multiples = Grid {
                    scale: (scale + simd.splat(scale_step)).max(lowest).min(highest).round().to_floats(),
                    minimum: (minimum + simd.splat(minimum_step))
                        .max(lowest)
                        .min(highest)
                        .round()
                        .to_floats(),
                };
                best.consider(multiples, self.error(units.times(multiples)));
            }
        }
        best.grid
    }

    #[inline(always)]
    fn error(&self, grid: Grid<S::Floats>) -> S::Floats {
        let rounding = Rounding::new(self.simd, self.code, grid);
        let mut error = self.simd.splat(0.0);
        for i in 0..SIZE {
            let (x, w) = self.at(i);
            let miss = rounding.code(x).to_floats() * grid.scale - grid.minimum - x;
            error = (w * miss).mul_add(miss, error);
        }
        error
    }
}

/// Gives each weight an importance: its magnitude, in units of its group's mean magnitude, plus a floor.
#[inline(always)]
fn weigh<S: Simd, const SIZE: usize>(
    simd: S,
    weights: &[PerGroup; SIZE],
    importance: &mut [PerGroup; SIZE],
    lane: usize,
) {
    let mut sum = simd.splat(TINY);
    for row in weights {
        sum = sum + simd.load(&row[lane..]).abs();
    }
    let per_mean = simd.splat(SIZE as f32) / sum;
    for (row, importance) in weights.iter().zip(importance) {
        let magnitude = simd.load(&row[lane..]).abs();
        magnitude.mul_add(per_mean, simd.splat(IMPORTANCE_FLOOR)).store(&mut importance[lane..]);
    }
}

/// A perfect shuffle moves the top bit of every index to the bottom; the compiler does each with permutes.
#[inline(always)]
fn transpose<const SIZE: usize>(tile: &Tile<SIZE>) -> [PerGroup; SIZE] {
    #[inline(always)]
    fn shuffle<const SIZE: usize>(values: &[f32]) -> [PerGroup; SIZE] {
        let mut shuffled = [[0.0; GROUPS]; SIZE];
        let (first, second) = values.split_at(values.len() / 2);
        for (i, pair) in shuffled.as_flattened_mut().as_chunks_mut().0.iter_mut().enumerate() {
            *pair = [first[i], second[i]];
        }
        shuffled
    }
    const { assert!(GROUPS == 1 << 4) };
    let twice = shuffle::<SIZE>(shuffle::<SIZE>(tile.as_flattened()).as_flattened());
    shuffle(shuffle::<SIZE>(twice.as_flattened()).as_flattened())
}

/// For each group, the unit of which the extreme value in its block is `multiple` times.
#[inline(always)]
fn block_units<const PER_BLOCK: usize>(mut values: PerGroup, multiple: f32) -> PerGroup {
    for block in values.as_chunks_mut::<PER_BLOCK>().0 {
        let extreme = block
            .iter()
            .fold(0f32, |extreme, &value| if value.abs() > extreme.abs() { value } else { extreme });
        block.fill(extreme / multiple);
    }
    values
}

#[inline(always)]
fn to_halves<S: Simd>(simd: S, mut values: PerGroup) -> PerGroup {
    let (limit, mut bytes) = (f16::MAX.to_f32_const(), [0; 2 * GROUPS]);
    for values in values.chunks_exact_mut(S::LANES) {
        simd.load(values).max(simd.splat(-limit)).min(simd.splat(limit)).store_halves(&mut bytes);
        simd.load_halves(&bytes).store(values);
    }
    values
}
