//! What the lab needs from the operating system. All of the crate's `unsafe` is here.

mod capture;
pub mod interrupt;
mod machine;
pub(crate) mod page_cache;
mod process;

pub use machine::{Machine, peak_memory};
pub use process::{Ending, Finished, Process};
