//! Complex numbers as pairs of real expressions.

use ridge_graph::{Builder, Expr};

#[derive(Clone, Copy)]
pub(super) struct Complex<'a> {
    pub re: Expr<'a>,
    pub im: Expr<'a>,
}

impl<'a> Complex<'a> {
    pub fn real(re: Expr<'a>) -> Self {
        Self { re, im: re.builder().constant(0.0) }
    }

    pub fn conj(self) -> Self {
        Self { im: -self.im, ..self }
    }

    /// The product with i to the power `quarters`.
    pub fn turned(self, quarters: u8) -> Self {
        (0..quarters % 4).fold(self, |z, _| Self { re: -z.im, im: z.re })
    }

    pub fn negated_if(self, negative: bool) -> Self {
        self.turned(2 * u8::from(negative))
    }

    pub fn scaled(self, factor: Expr<'a>) -> Self {
        Self { re: self.re * factor, im: self.im * factor }
    }

    /// The sum of the products of the pairs.
    pub fn dot(builder: &'a Builder, pairs: impl IntoIterator<Item = (Self, Self)>) -> Self {
        let pairs: Vec<_> = pairs.into_iter().collect();
        Self {
            re: builder.dot(pairs.iter().flat_map(|(a, b)| [(a.re, b.re), (-a.im, b.im)])),
            im: builder.dot(pairs.iter().flat_map(|(a, b)| [(a.re, b.im), (a.im, b.re)])),
        }
    }
}
