//! Integration tests of graphs, optimisers and kernels.

mod kernels;
mod optimizers;
mod printing;
mod random;
