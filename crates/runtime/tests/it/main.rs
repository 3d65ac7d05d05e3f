//! Integration tests of the runtime.

mod limits;
mod pool;
mod topology;
