//! The lab, used as a library.

mod command;
mod dialect;
mod experiment;
mod hotspot;
#[cfg(feature = "http")]
mod mock;
mod report;
#[cfg(feature = "http")]
mod server;
mod simulation;
mod tune;

use ridge_lab::report::TargetResult;
use ridge_lab::target::Closure;
use ridge_lab::{Experiment, Report, render};

/// An experiment of exactly `runs` runs, without warm-ups.
fn experiment<'a>(runs: usize) -> Experiment<'a> {
    Experiment::default().warmups(0).runs(runs)
}

/// A target whose generation speed is whatever `speed` returns.
fn reporting<'a>(name: &str, mut speed: impl FnMut() -> f64 + 'a) -> Closure<'a> {
    Closure::new(name, move |run| {
        run.metric("decode_tps", speed());
        Ok(())
    })
}

fn median(result: &TargetResult, metric: &str) -> f64 {
    result.metrics.get(metric).unwrap_or_else(|| panic!("no {metric} in {result:#?}")).summary.median
}

fn every_format(report: &Report) -> [String; 6] {
    [
        render::table(report, render::Colour::Never),
        render::markdown(report),
        render::csv(report).unwrap(),
        render::json(report).unwrap(),
        render::html(report).unwrap(),
        render::llama_bench(report).unwrap(),
    ]
}

#[track_caller]
fn assert_near(found: f64, expected: f64, share: f64) {
    assert!((found - expected).abs() <= share * expected.abs(), "{found} is not near {expected}");
}
