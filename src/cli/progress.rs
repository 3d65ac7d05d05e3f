//! Signs of life on stderr. They show only on a terminal, and go when dropped.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// For work that is counted in steps.
pub fn bar(steps: u64) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{wide_bar} {percent}% {eta} {msg}").expect("the template is valid");
    ProgressBar::new(steps).with_style(style).with_finish(ProgressFinish::AndClear)
}

/// For work of unknown length.
pub fn spinner(message: &'static str) -> ProgressBar {
    let spinner = ProgressBar::new_spinner().with_message(message).with_finish(ProgressFinish::AndClear);
    if !spinner.is_hidden() {
        spinner.enable_steady_tick(Duration::from_millis(100));
    }
    spinner
}
