//! Asks a model a question and prints the answer as it comes: `cargo run --release --example chat [MODEL]`.

use ridgepoint::{Chat, DEFAULT_MODEL, Model, Options, Settings};

fn main() -> ridgepoint::Result<()> {
    let source = std::env::args().nth(1).as_deref().unwrap_or(DEFAULT_MODEL).parse()?;
    let mut model = Model::load(&source, &Settings::default())?;
    let reply = Chat::new(&mut model).ask("Why is the sky blue?", &Options::default(), |text| {
        print!("{text}");
        std::ops::ControlFlow::Continue(())
    })?;
    println!("\n({:.0} tokens/s)", reply.decode.tokens_per_second());
    Ok(())
}
