//! What a user can choose about a pool.

use std::{fmt, str::FromStr};

use crate::topology::default_threads;

/// The most threads that a pool may have.
pub const MAX_THREADS: usize = 2048;

/// How a pool is made.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PoolSettings {
    /// The number of workers, the caller included.
    pub threads: usize,
    /// What a thread does while it has no work.
    pub wait: Wait,
    /// Whether each thread that the pool starts is tied to one CPU. Linux and Android only.
    pub pin: bool,
}

impl Default for PoolSettings {
    fn default() -> Self {
        Self { threads: default_threads(), wait: Wait::default(), pin: false }
    }
}

/// What a thread does while it has no work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Wait {
    /// Never sleeps, so an idle pool keeps its CPUs busy.
    Spin,
    /// Sleeps at once, and pays for a wake-up in every stage.
    Park,
    /// Spins for a few milliseconds, which bridges the gaps between stages, then sleeps.
    #[default]
    SpinThenPark,
}

impl Wait {
    /// Every policy.
    pub const ALL: [Self; 3] = [Self::Spin, Self::Park, Self::SpinThenPark];

    fn name(self) -> &'static str {
        match self {
            Self::Spin => "spin",
            Self::Park => "park",
            Self::SpinThenPark => "spin-then-park",
        }
    }
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A name that is not a [`Wait`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("unknown wait policy `{0}`: expected spin, park or spin-then-park")]
pub struct UnknownWait(String);

impl FromStr for Wait {
    type Err = UnknownWait;

    fn from_str(text: &str) -> Result<Self, UnknownWait> {
        let name = text.trim().to_ascii_lowercase().replace('_', "-");
        Self::ALL.into_iter().find(|wait| wait.name() == name).ok_or_else(|| UnknownWait(text.to_owned()))
    }
}
