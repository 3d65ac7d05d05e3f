//! Converts a model from Rust: `cargo run --release -p ridge-checkpoint --example quantize IN OUT.gguf Q4_K_M`.

use std::error::Error;
use std::ops::ControlFlow::Continue;

use ridge_runtime::{Pool, PoolSettings};

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [input, output, recipe] = &arguments[..] else {
        return Err("usage: quantize IN OUT.gguf TYPE".into());
    };
    let mut pool = Pool::new(&PoolSettings::default())?;
    let written = ridge_checkpoint::quantize(input, output, recipe.parse()?, &mut pool, |_| Continue(()))?;
    written.notes.iter().for_each(|note| eprintln!("{note}"));
    println!("{} weights in {} bytes", written.parameters, written.bytes);
    Ok(())
}
