//! Waiting for another thread: spinning, then yielding, then sleeping.

use std::sync::PoisonError;
use std::time::{Duration, Instant};

use super::Wait;
use super::sync::atomic::{AtomicBool, Ordering, fence};
use super::sync::{Condvar, Mutex, lock, thread};

/// Longer than the gaps within a forward pass. Past it a thread offers its CPU to whoever else needs it.
const SPIN: Duration = Duration::from_micros(200);
/// Longer than the gap between two tokens, in which the caller samples.
const AWAKE: Duration = Duration::from_millis(3);
/// Reading the clock costs about as much as a look, so it is done once for this many.
const LOOKS_PER_CLOCK: usize = 64;

/// How long a waiting thread keeps its CPU, and how long it stays awake.
#[derive(Clone, Copy)]
pub(super) struct Patience {
    spin: Duration,
    awake: Duration,
}

impl Patience {
    /// In a `crowded` pool threads outnumber CPUs, so the one waited for may need the waiter's.
    pub fn new(wait: Wait, crowded: bool) -> Self {
        let awake = match wait {
            Wait::Spin => Duration::MAX,
            Wait::Park => Duration::ZERO,
            Wait::SpinThenPark => AWAKE,
        };
        Self { spin: if crowded || cfg!(loom) { Duration::ZERO } else { SPIN }, awake }
    }

    /// Whether `ready` came true before it was time to sleep.
    fn poll(self, ready: impl Fn() -> bool) -> bool {
        if self.awake.is_zero() {
            return false;
        }
        let spin = || {
            (0..LOOKS_PER_CLOCK).any(|_| {
                let done = ready();
                if !done {
                    std::hint::spin_loop();
                }
                done
            })
        };
        if !self.spin.is_zero() && spin() {
            return true;
        }
        let start = Instant::now();
        while start.elapsed() < self.spin {
            if spin() {
                return true;
            }
        }
        while !ready() {
            // Loom needs runs that repeat, so there patience ends after one look.
            let tired = if cfg!(loom) { self.awake < Duration::MAX } else { start.elapsed() > self.awake };
            if tired {
                return false;
            }
            thread::yield_now();
        }
        true
    }
}

/// Where one thread sleeps.
///
/// The sleeper raises its flag and then checks its condition; the waker makes the condition true and then
/// checks the flag. With a full fence between the two steps on each side, one of them sees the other.
#[derive(Default)]
pub(super) struct Bed {
    asleep: AtomicBool,
    mutex: Mutex<()>,
    bell: Condvar,
}

impl Bed {
    /// Returns once `ready` is true, and tells whether the thread had to sleep.
    pub fn wait_until(&self, patience: Patience, ready: impl Fn() -> bool) -> bool {
        !patience.poll(&ready) && self.sleep_until(&ready)
    }

    #[cold]
    fn sleep_until(&self, ready: &dyn Fn() -> bool) -> bool {
        let mut guard = lock(&self.mutex);
        let mut slept = false;
        loop {
            self.asleep.store(true, Ordering::Relaxed);
            fence(Ordering::SeqCst);
            if ready() {
                self.asleep.store(false, Ordering::Relaxed);
                return slept;
            }
            guard = self.bell.wait(guard).unwrap_or_else(PoisonError::into_inner);
            slept = true;
        }
    }

    /// Wakes whoever sleeps in `beds`. Call it after making their conditions true.
    pub fn wake<'a>(beds: impl IntoIterator<Item = &'a Self>) {
        fence(Ordering::SeqCst);
        for bed in beds.into_iter().filter(|bed| bed.asleep.load(Ordering::Relaxed)) {
            let guard = lock(&bed.mutex);
            // Lowered here, so that a thread slow to get a CPU costs one system call and not one a stage.
            bed.asleep.store(false, Ordering::Relaxed);
            drop(guard);
            bed.bell.notify_one();
        }
    }
}
