//! What the lab adds to the times that it reports: `cargo run --release -p ridge-lab --example overhead`.

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../tests/it/mock.rs"]
mod mock;

use ridge_lab::target::{Command, Load, Prompt, Server};
use ridge_lab::{Error, Experiment, metric};
use serde_json::json;

fn main() -> Result<(), Error> {
    // These times include the program's own start and exit, so the lab adds less than they show.
    for line in ["/bin/true", "true;"] {
        let report = Experiment::default().target(Command::new(line)).runs(500).run()?;
        println!("{line}: {:.3} ms in all", report.results[0].metrics[metric::WALL].summary.median * 1e3);
    }

    println!("a server with its first token at 200 ms and 49 more 20 ms apart:");
    let url = mock::serve(|exchange| {
        exchange.chunks(200, 20, 50).finish("length", json!({"completion_tokens": 50}))
    });
    for streams in [1, 256] {
        let load = Load { requests: streams, concurrency: streams, ..Load::single(Prompt::Tokens(32), 50) };
        let report = Experiment::default().target(Server::new(&url, None, load)?).warmups(0).runs(3).run()?;
        let figures = ["ttft_s", "ttft_p99_s", "tpot_s", "tpot_p99_s"].into_iter().filter_map(|name| {
            Some(format!("{name} {:.2} ms", report.results[0].metrics.get(name)?.summary.median * 1e3))
        });
        println!("  {streams:3} streams: {}", figures.collect::<Vec<_>>().join(", "));
    }
    Ok(())
}
