//! Loom runs the real pool through its interleavings and weak-memory outcomes. The pieces write plain
//! cells, so a piece run twice, or not ordered with the caller, is reported as a race; a lost wake-up is
//! reported as a deadlock.
#![allow(unsafe_code, reason = "loom checks every access to these cells")]

use loom::cell::Cell;

use super::{Piece, Pool, PoolError, PoolSettings, Wait};

struct Tally(Vec<Cell<usize>>);

// SAFETY: that no two threads race on a cell is what the models check.
unsafe impl Sync for Tally {}

impl Tally {
    fn new(pieces: usize) -> Self {
        Self((0..pieces).map(|_| Cell::new(0)).collect())
    }

    fn count(&self, piece: Piece) {
        let cell = &self.0[piece.index];
        cell.set(cell.get() + 1);
    }
}

fn check(threads: usize, wait: Wait, preemptions: usize, test: impl Fn(&mut Pool) + Send + Sync + 'static) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(preemptions);
    model.check(move || test(&mut Pool::new(&PoolSettings { threads, wait, pin: false }).unwrap()));
}

fn stage_runs_once(pool: &mut Pool, pieces: usize) {
    let tally = Tally::new(pieces);
    pool.for_each(pieces, |piece| tally.count(piece)).unwrap();
    assert!(tally.0.iter().all(|cell| cell.get() == 1));
}

#[test]
fn owner_and_thief_never_take_the_same_piece() {
    for wait in Wait::ALL {
        check(2, wait, 2, |pool| stage_runs_once(pool, 4));
    }
}

#[test]
fn a_late_worker_cannot_mix_two_stages() {
    for wait in Wait::ALL {
        check(2, wait, 2, |pool| {
            stage_runs_once(pool, 2);
            stage_runs_once(pool, 2);
        });
    }
}

#[test]
fn a_worker_left_out_of_a_stage_does_no_harm() {
    check(3, Wait::Park, 1, |pool| {
        stage_runs_once(pool, 3);
        stage_runs_once(pool, 2);
    });
}

#[test]
fn an_error_reaches_its_own_stage_and_no_other() {
    check(2, Wait::Park, 2, |pool| {
        let result = pool.try_for_each(2, |piece| if piece.index == 1 { Err("no") } else { Ok(()) });
        assert!(matches!(result, Err(PoolError::Failed(_))));
        stage_runs_once(pool, 2);
    });
}

/// The caller cannot finish this stage by stealing, so it ends only if the worker really is woken.
#[test]
fn a_sleeping_worker_is_woken() {
    use loom::sync::{Condvar, Mutex};

    check(2, Wait::Park, 4, |pool| {
        let (arrived, bell) = (Mutex::new(0), Condvar::new());
        let meet = |_| {
            let mut count = arrived.lock().unwrap();
            *count += 1;
            bell.notify_one();
            while *count < 2 {
                count = bell.wait(count).unwrap();
            }
        };
        pool.for_each(2, meet).unwrap();
    });
}
