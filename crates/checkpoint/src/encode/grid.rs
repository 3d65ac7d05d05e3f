//! Evenly spaced levels, one grid in each vector lane, and rounding to them.

use ridge_runtime::simd::{Floats, MAX_LANES, Simd, Words};

/// Groups in a tile.
pub(super) const GROUPS: usize = MAX_LANES;
/// Keeps divisions finite for groups of zeros.
pub(super) const TINY: f32 = 1e-30;

/// One number for each group.
pub(super) type PerGroup = [f32; GROUPS];

/// What a type can store, and how hard to search for it.
#[derive(Clone, Copy)]
pub(super) struct Code {
    /// The lowest code. Where it is zero, each group has a minimum besides its scale.
    pub lowest: f32,
    pub highest: f32,
    pub scales: Scales,
    /// How many steps short of the last code, and past it, the group's extremes are tried.
    pub reach: (f32, f32),
    /// Pitches to try within that reach; at least two.
    pub trials: usize,
}

/// How group scales are stored.
#[derive(Clone, Copy)]
pub(super) enum Scales {
    Halves,
    /// Integers in this range, times a half-precision number for the block.
    Integers(f32, f32),
}

impl Code {
    pub const fn has_minimum(self) -> bool {
        self.lowest == 0.0
    }
}

/// The levels `scale * code - minimum`.
#[derive(Clone, Copy)]
pub(super) struct Grid<T> {
    pub scale: T,
    pub minimum: T,
}

/// Maps weights to the nearest codes of a grid.
pub(super) struct Rounding<S: Simd> {
    pub simd: S,
    pub code: Code,
    pub slope: S::Floats,
    pub intercept: S::Floats,
}

impl<S: Simd> Rounding<S> {
    #[inline(always)]
    pub fn new(simd: S, code: Code, grid: Grid<S::Floats>) -> Self {
        let slope = reciprocal(simd, grid.scale);
        Self { simd, code, slope, intercept: grid.minimum * slope }
    }

    #[inline(always)]
    pub fn code(&self, weight: S::Floats) -> S::Words {
        let (lowest, highest) = (self.simd.splat(self.code.lowest), self.simd.splat(self.code.highest));
        weight.mul_add(self.slope, self.intercept).max(lowest).min(highest).round()
    }
}

/// In each lane, the grid with the least error so far.
pub(super) struct Best<F> {
    pub grid: Grid<F>,
    error: F,
}

impl<F: Floats> Best<F> {
    #[inline(always)]
    pub fn new<S: Simd<Floats = F>>(simd: S, grid: Grid<F>) -> Self {
        Self { grid, error: simd.splat(f32::MAX) }
    }

    #[inline(always)]
    pub fn consider(&mut self, grid: Grid<F>, error: F) {
        let change = error - self.error;
        self.grid.scale = if_negative(change, grid.scale, self.grid.scale);
        self.grid.minimum = if_negative(change, grid.minimum, self.grid.minimum);
        self.error = self.error.min(error);
    }
}

impl Grid<PerGroup> {
    #[inline(always)]
    pub fn splat(value: f32) -> Self {
        Self { scale: [value; GROUPS], minimum: [value; GROUPS] }
    }

    #[inline(always)]
    pub fn load<S: Simd>(&self, simd: S, lane: usize) -> Grid<S::Floats> {
        Grid { scale: simd.load(&self.scale[lane..]), minimum: simd.load(&self.minimum[lane..]) }
    }

    #[inline(always)]
    pub fn store<F: Floats>(&mut self, lane: usize, grid: Grid<F>) {
        grid.scale.store(&mut self.scale[lane..]);
        grid.minimum.store(&mut self.minimum[lane..]);
    }
}

impl<F: Floats> Grid<F> {
    #[inline(always)]
    pub fn times(self, other: Self) -> Self {
        Self { scale: self.scale * other.scale, minimum: self.minimum * other.minimum }
    }
}

/// `1 / value`, or zero for zero.
#[inline(always)]
pub(super) fn reciprocal<S: Simd>(simd: S, value: S::Floats) -> S::Floats {
    value / value.mul_add(value, simd.splat(TINY))
}

#[inline(always)]
pub(super) fn if_negative<F: Floats>(test: F, then: F, otherwise: F) -> F {
    let (mask, otherwise) = (test.as_words().shift_right_signed(31), otherwise.as_words());
    (otherwise ^ (mask & (then.as_words() ^ otherwise))).as_floats()
}
