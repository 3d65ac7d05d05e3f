use std::cell::{Cell, RefCell};
use std::fs;

use ridge_lab::stats::Verdict;
use ridge_lab::target::{Closure, Context, Info, Residency, Target};
use ridge_lab::{Experiment, Failure, Plan, Report, Sample};
use tempfile::tempdir;

use crate::{assert_near, every_format, experiment, median, reporting};

/// A model that writes `+a`, `a` and `-a` to a trail as it is loaded, run and unloaded.
struct Model<'a> {
    info: Info,
    trail: &'a RefCell<String>,
}

impl<'a> Model<'a> {
    fn new(name: &str, trail: &'a RefCell<String>) -> Self {
        Self { info: Info::new(name, "model"), trail }
    }

    fn mark(&self, sign: &str) -> Sample {
        *self.trail.borrow_mut() += &format!("{sign}{} ", self.info.name);
        Sample::default().with("peak_rss_bytes", 600.0)
    }
}

impl Target for Model<'_> {
    fn info(&self) -> Info {
        self.info.clone()
    }

    fn residency(&self) -> Residency {
        Residency::Shared
    }

    fn start(&mut self, _: &Context) -> Result<Sample, Failure> {
        Ok(self.mark("+").with("load_s", 2.0))
    }

    fn run(&mut self, _: &Context) -> Result<Sample, Failure> {
        Ok(self.mark("").with("ttft_s", 0.5))
    }

    fn stop(&mut self, _: &Context) -> Result<(), Failure> {
        self.mark("-");
        Ok(())
    }
}

fn most_loaded(trail: &str) -> i32 {
    let changes = trail.chars().map(|sign| i32::from(sign == '+') - i32::from(sign == '-'));
    changes
        .scan(0, |loaded, change| Some(std::mem::replace(loaded, *loaded + change) + change))
        .max()
        .unwrap()
}

#[test]
fn models_stay_loaded_together_only_if_they_fit() {
    for (memory, together) in [(10_000, 2), (1000, 1)] {
        let trail = RefCell::default();
        let experiment =
            experiment(4).memory(memory).target(Model::new("a", &trail)).target(Model::new("b", &trail));
        let report = experiment.run().unwrap();
        assert_eq!(most_loaded(&trail.borrow()), together, "{trail:?}");
        assert_eq!(trail.borrow().matches('+').count(), trail.borrow().matches('-').count());
        assert!(report.results[1].metrics["load_s"].summary.ci.is_some());
        assert_eq!(report.results[1].metrics["ttft_s"].rounds, [0, 1, 2, 3]);
    }
}

#[test]
fn a_start_is_called_cold_only_if_the_model_left_the_page_cache() {
    let cold_start = |file: Option<&std::path::Path>| {
        let trail = RefCell::default();
        let mut model = Model::new("a", &trail);
        model.info.files.extend(file.map(Into::into));
        Experiment::new(Plan { cold_starts: 1, ..Plan::default() })
            .runs(1)
            .target(model)
            .run()
            .unwrap()
            .results
            .remove(0)
    };
    let model_in = |folder: &str| {
        let file = tempfile::NamedTempFile::new_in(folder).ok()?;
        fs::write(&file, vec![1; 1 << 20]).ok().map(|()| file)
    };
    // Files in shared memory cannot be evicted.
    for result in [cold_start(None), cold_start(model_in("/dev/shm").as_ref().map(|file| file.path()))] {
        assert!(!result.metrics.contains_key("cold_load_s") && result.notes[0].starts_with("no cold start"));
    }
    let result = cold_start(Some(model_in(env!("CARGO_TARGET_TMPDIR")).unwrap().path()));
    match result.notes.first() {
        Some(note) => println!("skipped the cold start itself, as this file system keeps its pages: {note}"),
        None => assert_eq!((median(&result, "cold_load_s"), median(&result, "cold_ttft_s")), (2.0, 2.5)),
    }
}

#[test]
fn a_killed_experiment_resumes_without_loss_or_repetition() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("runs.jsonl");
    let calls = Cell::new(0.0);
    let counting = || {
        let count = || calls.replace(calls.get() + 1.0) + 1.0;
        Experiment::default().warmups(1).runs(4).target(reporting("a", count)).target(reporting("b", count))
    };
    let whole = counting().journal(&path).run().unwrap();
    assert!(counting().journal(&path).run().unwrap_err().to_string().contains("exists already"));

    // The kill comes in the middle of the line of the last run but one.
    let text = fs::read_to_string(&path).unwrap();
    let cut = text.rmatch_indices("{\"record\"").nth(1).unwrap().0 + 20;
    fs::write(&path, &text[..cut]).unwrap();
    let partial = Report::read(&path).unwrap();
    assert!(partial.stopped.is_some() && partial.results.iter().all(|result| result.runs == 3));

    calls.set(8.0);
    let resumed = counting().resume(&path).run().unwrap();
    for report in [resumed, Report::read(&path).unwrap()] {
        assert!(report.passed());
        for (found, expected) in report.results.iter().zip(&whole.results) {
            assert_eq!(found.metrics["decode_tps"].summary, expected.metrics["decode_tps"].summary);
        }
    }
    let other = experiment(4).target(reporting("c", || 1.0)).resume(&path).run();
    assert!(other.unwrap_err().to_string().contains("other targets"));
}

#[test]
fn a_baseline_that_fails_at_once_stops_the_experiment() {
    let broken = Closure::new("broken", |_| Err("no such model".into()));
    let report =
        Experiment::default().target(broken).target(reporting("b", || unreachable!())).run().unwrap();
    assert_eq!((report.results[0].failed, report.results[1].failed, report.results[1].runs), (1, 0, 0));
    assert!(!report.passed() && every_format(&report).iter().all(|text| text.contains("no such model")));
}

#[test]
fn a_target_that_fails_runs_does_not_win() {
    let mut call = 0;
    let flaky = reporting("flaky", || {
        call += 1;
        assert!(call != 2, "out of memory");
        if call == 3 { f64::NAN } else { 200.0 }
    });
    let report = experiment(6).target(reporting("steady", || 100.0)).target(flaky).run().unwrap();
    let comparison = report.comparison("flaky", "decode_tps").unwrap();
    assert_eq!((report.results[1].failed, comparison.outcome.verdict), (2, Verdict::Undecided));
    assert_eq!(report.ranking()[0].info.name, "steady");
}

#[test]
fn runs_go_on_until_the_interval_is_tight() {
    let runs = |spread: f64| {
        let mut speeds = [100.0 - spread, 100.0 + spread].into_iter().cycle();
        Experiment::default().target(reporting("a", || speeds.next().unwrap())).run().unwrap().results[0].runs
    };
    assert_eq!((runs(0.1), runs(20.0)), (5, 30));
}

#[test]
fn a_closure_can_give_its_own_tokens_and_times() {
    let closure = Closure::new("engine", |run| {
        run.tokens(65);
        run.first_token(std::time::Duration::from_millis(400));
        run.duration(std::time::Duration::from_secs(2));
        Ok(())
    });
    let report = experiment(1).target(closure).run().unwrap();
    assert_near(median(&report.results[0], "decode_tps"), 40.0, 1e-9);
    assert_eq!(median(&report.results[0], "wall_s"), 2.0);
}
