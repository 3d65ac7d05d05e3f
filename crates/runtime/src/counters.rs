//! The CPU's own counts of floating-point operations, cycles and instructions.

mod cycles;

pub use cycles::{Counts, CycleCounter};

/// The double-precision operations that `work` does on this thread, a multiply-add being two.
///
/// `None` where there is no usable counter: outside Linux on x86-64, in most virtual machines, and where
/// `perf_event_paranoid` forbids it. `work` is then not run.
pub fn count_flops(work: impl FnOnce()) -> Option<u64> {
    // Event numbers differ between CPUs, and a wrong one counts something else. So a counter is believed only
    // if it is right about work of a known size.
    let counts_rightly = |events: &&Events| {
        let mut known = 0;
        let counted =
            count(events, || known = crate::limits::multiply_adds(crate::simd::Isa::best(), 1000) as u64);
        counted.is_some_and(|counted| counted.abs_diff(known) <= known / 100)
    };
    count([AMD, INTEL].into_iter().find(counts_rightly)?, work)
}

/// Raw events, as a unit mask above an event number, each with the operations that one count stands for.
type Events = [(u64, u64)];

/// `fp_ret_sse_avx_ops`, from Zen 2 on.
const AMD: &Events = &[(0x0F03, 1)];
/// `FP_ARITH_INST_RETIRED` for doubles, alone and in 128, 256 and 512 bits. It counts a multiply-add twice.
const INTEL: &Events = &[(0x01C7, 1), (0x04C7, 2), (0x10C7, 4), (0x40C7, 8)];

#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
fn count(events: &Events, work: impl FnOnce()) -> Option<u64> {
    use perf_event::{Builder, events::Raw};

    let open = |&(event, _): &(u64, u64)| Builder::new(Raw::new(event)).enabled(true).build().ok();
    let mut counters = events.iter().map(open).collect::<Option<Vec<_>>>()?;
    work();
    counters
        .iter_mut()
        .zip(events)
        .map(|(counter, (_, flops))| Some(cycles::system::read(counter)? * flops))
        .sum()
}

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
fn count(_: &Events, _: impl FnOnce()) -> Option<u64> {
    None
}
