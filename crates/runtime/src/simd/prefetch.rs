//! Asking for memory before it is needed.

use std::ops::Range;

/// Bytes in a cache line, or the least of them on CPUs that have longer ones.
pub const CACHE_LINE: usize = 64;

/// Asks for the cache line `offset` bytes after the start of `near`, which may lie outside it.
#[inline(always)]
pub fn prefetch<T>(near: &[T], offset: usize) {
    let address = near.as_ptr().cast::<i8>().wrapping_add(offset);
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is a hint; it never faults, whatever the address.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address);
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: as above.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
    let _ = address;
}

/// Asks for the lines at `offsets` from the start of `near`, and again for those `LAG` bytes before them.
///
/// A core drops a prefetch when its queue of misses is full, so a stream at full speed needs a second try.
#[inline(always)]
pub fn prefetch_twice<const LAG: usize>(near: &[u8], offsets: Range<usize>) {
    #[cfg(target_arch = "x86_64")]
    if !offsets.is_empty() {
        // SAFETY: it only prefetches. The loop is assembly so that it is not unrolled: the hardware's own
        // prefetcher joins in when it sees one instruction step through memory.
        unsafe {
            std::arch::asm!(
                "2:",
                "prefetcht0 [{at}]",
                "prefetcht0 [{at} - {lag}]",
                "add {at}, {line}",
                "cmp {at}, {end}",
                "jb 2b",
                at = inout(reg) near.as_ptr().wrapping_add(offsets.start) => _,
                end = in(reg) near.as_ptr().wrapping_add(offsets.end),
                lag = const LAG,
                line = const CACHE_LINE,
                options(nostack, readonly),
            );
        }
    }
    #[cfg(not(target_arch = "x86_64"))]
    for offset in offsets.step_by(CACHE_LINE) {
        prefetch(near, offset);
        prefetch(near, offset.wrapping_sub(LAG));
    }
}
