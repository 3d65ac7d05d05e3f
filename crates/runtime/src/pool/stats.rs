//! Where each worker's time went, counted with the CPU's own clock at a few nanoseconds a reading.
#![allow(unsafe_code, reason = "reads the CPU's time-stamp counter")]

use std::ops::{Range, Sub};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// One worker's totals. A worker adds its waits just after a stage ends, so they can trail by one stage.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WorkerStats {
    /// Time spent claiming and running pieces.
    pub work: Duration,
    /// Time without work: for worker 0, until the others finished; for the rest, until the next stage.
    pub wait: Duration,
    /// Time from the posting of a stage until this worker set about it.
    pub wake_up: Duration,
    /// The stages that `wake_up` covers.
    pub wake_ups: u64,
    /// The waits in which the thread went to sleep.
    pub sleeps: u64,
    /// The pieces that it took.
    pub pieces: u64,
    /// Those of its pieces that came from another worker's share.
    pub stolen: u64,
}

impl Sub for WorkerStats {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self {
            work: self.work.saturating_sub(earlier.work),
            wait: self.wait.saturating_sub(earlier.wait),
            wake_up: self.wake_up.saturating_sub(earlier.wake_up),
            wake_ups: self.wake_ups.saturating_sub(earlier.wake_ups),
            sleeps: self.sleeps.saturating_sub(earlier.sleeps),
            pieces: self.pieces.saturating_sub(earlier.pieces),
            stolen: self.stolen.saturating_sub(earlier.stolen),
        }
    }
}

/// A total with a single writer, which therefore needs no locked instruction.
#[derive(Default)]
struct Total(AtomicU64);

impl Total {
    fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    fn add(&self, amount: u64) {
        self.0.store(self.get().wrapping_add(amount), Relaxed);
    }

    fn add_span(&self, ticks: Range<u64>) {
        // A thread that moves between sockets can see the counter step back.
        self.add(ticks.end.saturating_sub(ticks.start));
    }
}

/// The running form of [`WorkerStats`], in ticks.
#[derive(Default)]
pub(super) struct Counters {
    work: Total,
    wait: Total,
    wake_up: Total,
    wake_ups: Total,
    sleeps: Total,
    pieces: Total,
    stolen: Total,
}

impl Counters {
    pub fn worked(&self, ticks: Range<u64>) {
        self.work.add_span(ticks);
    }

    pub fn waited(&self, ticks: Range<u64>, slept: bool) {
        self.wait.add_span(ticks);
        self.sleeps.add(slept.into());
    }

    pub fn woke(&self, ticks: Range<u64>) {
        self.wake_up.add_span(ticks);
        self.wake_ups.add(1);
    }

    pub fn ran(&self, pieces: u64, stolen: bool) {
        self.pieces.add(pieces);
        self.stolen.add(if stolen { pieces } else { 0 });
    }

    pub fn work_ticks(&self) -> u64 {
        self.work.get()
    }

    pub fn wait_ticks(&self) -> u64 {
        self.wait.get()
    }

    pub fn read(&self, seconds_per_tick: f64) -> WorkerStats {
        let time = |total: &Total| Duration::from_secs_f64(total.get() as f64 * seconds_per_tick);
        WorkerStats {
            work: time(&self.work),
            wait: time(&self.wait),
            wake_up: time(&self.wake_up),
            wake_ups: self.wake_ups.get(),
            sleeps: self.sleeps.get(),
            pieces: self.pieces.get(),
            stolen: self.stolen.get(),
        }
    }
}

/// Learns the length of a tick from the system clock, over the life of the pool.
pub(super) struct Clock {
    instant: Instant,
    ticks: u64,
}

impl Clock {
    pub fn start() -> Self {
        Self { instant: Instant::now(), ticks: ticks() }
    }

    pub fn seconds_per_tick(&self) -> f64 {
        self.instant.elapsed().as_secs_f64() / ticks().saturating_sub(self.ticks).max(1) as f64
    }
}

/// A steady count, the same on every core, in units that [`Clock`] converts.
#[cfg(target_arch = "x86_64")]
pub(super) fn ticks() -> u64 {
    // SAFETY: every x86-64 CPU has the instruction, and it touches no memory.
    unsafe { std::arch::x86_64::_rdtsc() }
}

#[cfg(target_arch = "aarch64")]
pub(super) fn ticks() -> u64 {
    let count: u64;
    // SAFETY: Linux, macOS and Windows all let programs read the virtual counter.
    unsafe { std::arch::asm!("mrs {}, cntvct_el0", out(reg) count, options(nomem, nostack)) };
    count
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
pub(super) fn ticks() -> u64 {
    static START: std::sync::LazyLock<Instant> = std::sync::LazyLock::new(Instant::now);
    START.elapsed().as_nanos() as u64
}
