//! The CPU's own count of cycles and instructions.

use std::ops::{Add, Sub};

/// Totals over all the threads counted, in user mode. A thread that spins while it waits adds to both.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counts {
    /// Clock cycles.
    pub cycles: f64,
    /// Instructions retired.
    pub instructions: f64,
}

impl Sub for Counts {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self { cycles: self.cycles - earlier.cycles, instructions: self.instructions - earlier.instructions }
    }
}

impl Add for Counts {
    type Output = Self;

    fn add(self, more: Self) -> Self {
        Self { cycles: self.cycles + more.cycles, instructions: self.instructions + more.instructions }
    }
}

/// Counts for the thread that opened it and for every thread started from there later, so open it before the pool.
pub struct CycleCounter([system::Counter; 2]);

impl CycleCounter {
    /// `None` outside Linux on x86-64, in most virtual machines, and where `perf_event_paranoid` forbids it.
    pub fn open() -> Option<Self> {
        system::open().map(Self)
    }

    /// The totals so far. `None` if the counters had to take turns with others, and so missed part of the work.
    pub fn read(&mut self) -> Option<Counts> {
        let [cycles, instructions] = self.0.each_mut().map(system::read);
        Some(Counts { cycles: cycles? as f64, instructions: instructions? as f64 })
    }
}

#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
pub(super) mod system {
    pub use perf_event::Counter;
    use perf_event::{Builder, events::Hardware};

    pub fn open() -> Option<[Counter; 2]> {
        let open = |event| Builder::new(event).inherit(true).enabled(true).build().ok();
        Some([open(Hardware::CPU_CYCLES)?, open(Hardware::INSTRUCTIONS)?])
    }

    /// A counter that had to take turns with others saw only part of the work.
    pub fn read(counter: &mut Counter) -> Option<u64> {
        let reading = counter.read_count_and_time().ok()?;
        (reading.time_running == reading.time_enabled).then_some(reading.count)
    }
}

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
mod system {
    pub enum Counter {}

    pub fn open() -> Option<[Counter; 2]> {
        None
    }

    pub fn read(counter: &mut Counter) -> Option<u64> {
        match *counter {}
    }
}
