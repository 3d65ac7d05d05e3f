//! Gamma matrices in Dirac's representation, as lists of products for [`Complex::dot`].
//!
//! An adjoint spinor ψ̄ is held as the ψ that it is the adjoint of, so matrices only ever act from the left.

use super::complex::Complex;

/// A spinor, or a vector with upper indices.
pub(super) type Four<'a> = [Complex<'a>; 4];
type Product<'a> = (Complex<'a>, Complex<'a>);

/// The one entry in each row of each γ^μ: its column, and its value as a power of i.
const GAMMA: [[(usize, u8); 4]; 4] = [
    [(0, 0), (1, 0), (2, 2), (3, 2)],
    [(3, 0), (2, 0), (1, 2), (0, 2)],
    [(3, 3), (2, 1), (1, 1), (0, 3)],
    [(2, 0), (3, 2), (0, 2), (1, 0)],
];

/// γ^μ ψ
pub(super) fn gamma<'a>(mu: usize, spinor: &Four<'a>) -> Four<'a> {
    GAMMA[mu].map(|(column, phase)| spinor[column].turned(phase))
}

/// a · b
pub(super) fn minkowski<'a>(a: &Four<'a>, b: &Four<'a>) -> [Product<'a>; 4] {
    std::array::from_fn(|mu| (a[mu].negated_if(mu > 0), b[mu]))
}

/// One row of a̸ ψ.
pub(super) fn slash<'a>(a: &Four<'a>, spinor: &Four<'a>, row: usize) -> [Product<'a>; 4] {
    minkowski(a, &GAMMA.map(|rows| spinor[rows[row].0].turned(rows[row].1)))
}

/// χ̄ ψ
pub(super) fn bar<'a>(chi: &Four<'a>, psi: &Four<'a>) -> [Product<'a>; 4] {
    let chi = gamma(0, chi);
    std::array::from_fn(|row| (chi[row].conj(), psi[row]))
}
