//! Which instruction sets exist, and the one place that turns a choice into a token.

use std::fmt;
use std::str::FromStr;

#[cfg(target_arch = "aarch64")]
use super::neon::{self, Neon};
use super::portable::Portable;
#[cfg(target_arch = "x86_64")]
use super::{avx2::Avx2, avx512::Avx512};

/// A level of vector instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Isa {
    /// Plain Rust, for any CPU.
    Portable,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// AVX2 with 256-bit integer dot products.
    AvxVnni,
    /// AVX-512 with VNNI, and with BF16 where the CPU has it.
    Avx512,
    /// Baseline 64-bit ARM.
    Neon,
    /// NEON with integer dot products.
    NeonDotprod,
    /// NEON with 8-bit matrix products.
    NeonI8mm,
}

/// A detected level, for [`with_simd!`](crate::with_simd) to match on.
#[doc(hidden)]
#[derive(Clone, Copy)]
pub enum Token {
    Portable(Portable),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2<false>),
    #[cfg(target_arch = "x86_64")]
    AvxVnni(Avx2<true>),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon<{ neon::PLAIN }>),
    #[cfg(target_arch = "aarch64")]
    NeonDotprod(Neon<{ neon::DOTPROD }>),
    #[cfg(target_arch = "aarch64")]
    NeonI8mm(Neon<{ neon::I8MM }>),
}

/// Evaluates an expression that is generic over [`Simd`](crate::simd::Simd) with the instructions of an
/// [`Isa`]. Mark the functions that it calls `#[inline(always)]`, so that they are compiled for them.
///
/// # Panics
/// If the CPU lacks the level: [`Isa::check`] a user's choice first.
#[macro_export]
macro_rules! with_simd {
    ($isa:expr, |$simd:ident| $work:expr) => {{
        use $crate::simd::Token;
        match $isa.token().expect("the instruction set was checked") {
            Token::Portable($simd) => $crate::vectorise!($simd, $work),
            #[cfg(target_arch = "x86_64")]
            Token::Avx2($simd) => $crate::vectorise!($simd, $work),
            #[cfg(target_arch = "x86_64")]
            Token::AvxVnni($simd) => $crate::vectorise!($simd, $work),
            #[cfg(target_arch = "x86_64")]
            Token::Avx512($simd) => $crate::vectorise!($simd, $work),
            #[cfg(target_arch = "aarch64")]
            Token::Neon($simd) => $crate::vectorise!($simd, $work),
            #[cfg(target_arch = "aarch64")]
            Token::NeonDotprod($simd) => $crate::vectorise!($simd, $work),
            #[cfg(target_arch = "aarch64")]
            Token::NeonI8mm($simd) => $crate::vectorise!($simd, $work),
        }
    }};
}

/// Evaluates an expression in a function of its own, compiled for the instructions of a token.
#[macro_export]
macro_rules! vectorise {
    ($simd:expr, $work:expr) => {
        $crate::simd::Simd::vectorise(
            $simd,
            #[inline(always)]
            || $work,
        )
    };
}

/// An instruction set that cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum IsaError {
    /// No level has this name.
    #[error("unknown instruction set '{0}'; this CPU has {names}", names = supported_names())]
    Unknown(String),
    /// The CPU lacks the level.
    #[error("this CPU lacks {0}; it has {names}", names = supported_names())]
    Missing(Isa),
}

fn supported_names() -> String {
    Isa::supported().map(Isa::name).collect::<Vec<_>>().join(", ")
}

impl Isa {
    /// Every level, the slower first within an architecture.
    pub const ALL: [Self; 7] = [
        Self::Portable,
        Self::Avx2,
        Self::AvxVnni,
        Self::Avx512,
        Self::Neon,
        Self::NeonDotprod,
        Self::NeonI8mm,
    ];

    /// The levels that this CPU has, the slowest first.
    pub fn supported() -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().filter(|isa| isa.check().is_ok())
    }

    /// The fastest level that this CPU has.
    pub fn best() -> Self {
        Self::supported().last().unwrap_or(Self::Portable)
    }

    /// The name that settings use.
    pub fn name(self) -> &'static str {
        match self {
            Self::Portable => "portable",
            Self::Avx2 => "avx2",
            Self::AvxVnni => "avx-vnni",
            Self::Avx512 => "avx512",
            Self::Neon => "neon",
            Self::NeonDotprod => "neon-dotprod",
            Self::NeonI8mm => "neon-i8mm",
        }
    }

    /// Fails if the CPU lacks this level.
    pub fn check(self) -> Result<Self, IsaError> {
        self.token().map(|_| self).ok_or(IsaError::Missing(self))
    }

    #[doc(hidden)]
    #[inline]
    pub fn token(self) -> Option<Token> {
        match self {
            Self::Portable => Some(Token::Portable(Portable)),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => Avx2::detect().map(Token::Avx2),
            #[cfg(target_arch = "x86_64")]
            Self::AvxVnni => Avx2::detect().map(Token::AvxVnni),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => Avx512::detect().map(Token::Avx512),
            #[cfg(target_arch = "aarch64")]
            Self::Neon => Neon::detect().map(Token::Neon),
            #[cfg(target_arch = "aarch64")]
            Self::NeonDotprod => Neon::detect().map(Token::NeonDotprod),
            #[cfg(target_arch = "aarch64")]
            Self::NeonI8mm => Neon::detect().map(Token::NeonI8mm),
            _ => None,
        }
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(self.name())
    }
}

impl FromStr for Isa {
    type Err = IsaError;

    /// Ignores case and punctuation, so that `AVX-512` is `avx512`.
    fn from_str(text: &str) -> Result<Self, IsaError> {
        let plain = |name: &str| name.replace(['-', '_'], "").to_ascii_lowercase();
        let found = Self::ALL.into_iter().find(|isa| plain(isa.name()) == plain(text));
        found.ok_or_else(|| IsaError::Unknown(text.to_owned()))
    }
}
