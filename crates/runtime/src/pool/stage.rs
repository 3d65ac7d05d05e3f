//! The units of work: a task is a list of stages, and a stage is a number of pieces.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::{PoolError, board::Caller};

/// One call of a parallel stage's closure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    /// Which piece of the stage this is.
    pub index: usize,
    /// The worker that runs it. No two pieces run at once with the same worker.
    pub worker: usize,
}

/// Any error that a piece returns; `downcast` recovers its type.
pub type PieceError = Box<dyn std::error::Error + Send + Sync>;

/// What a stage's closure may return: nothing, or a `Result`.
pub trait Outcome {
    /// The outcome as a result.
    fn into_result(self) -> Result<(), PieceError>;
}

impl Outcome for () {
    fn into_result(self) -> Result<(), PieceError> {
        Ok(())
    }
}

impl<E: Into<PieceError>> Outcome for Result<(), E> {
    fn into_result(self) -> Result<(), PieceError> {
        self.map_err(Into::into)
    }
}

/// A closure with its return type erased. Running it never unwinds.
pub(super) trait Work {
    fn run(&self, piece: Piece) -> Result<(), PoolError>;
}

impl<F: Fn(Piece) -> R, R: Outcome> Work for F {
    fn run(&self, piece: Piece) -> Result<(), PoolError> {
        match catch_unwind(AssertUnwindSafe(|| self(piece).into_result())) {
            Ok(result) => result.map_err(PoolError::Failed),
            Err(payload) => Err(PoolError::Panicked { piece, message: panic_message(payload) }),
        }
    }
}

#[cold]
fn panic_message(payload: Box<dyn std::any::Any + Send>) -> String {
    match payload.downcast::<String>().map_err(|other| other.downcast::<&str>()) {
        Ok(text) => *text,
        Err(Ok(text)) => (*text).to_owned(),
        Err(Err(unknown)) => {
            // Its destructor could panic in turn, and unwind past workers that still borrow the stage.
            std::mem::forget(unknown);
            "no message".to_owned()
        }
    }
}

trait SerialWork {
    fn run(&self) -> Result<(), PieceError>;
}

impl<F: Fn() -> R, R: Outcome> SerialWork for F {
    fn run(&self) -> Result<(), PieceError> {
        self().into_result()
    }
}

/// One step of a task. It borrows its closure, so making one allocates nothing.
#[derive(Clone, Copy)]
pub struct Stage<'a>(Shape<'a>);

#[derive(Clone, Copy)]
enum Shape<'a> {
    Serial(&'a dyn SerialWork),
    Parallel(usize, &'a (dyn Work + Sync)),
}

impl<'a> Stage<'a> {
    /// Calls `work` once, on the calling thread.
    pub fn serial<R: Outcome>(work: &'a impl Fn() -> R) -> Self {
        Self(Shape::Serial(work))
    }

    /// Calls `work` once for every index below `pieces`, on any workers.
    pub fn parallel<R: Outcome>(pieces: usize, work: &'a (impl Fn(Piece) -> R + Sync)) -> Self {
        Self(Shape::Parallel(pieces, work))
    }

    pub(super) fn run(&self, caller: &mut Caller) -> Result<(), PoolError> {
        match self.0 {
            Shape::Serial(work) => caller.alone(1, &|_: Piece| work.run()),
            Shape::Parallel(pieces, work) => caller.share(pieces, work),
        }
    }
}
