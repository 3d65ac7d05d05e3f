//! Reference decoders. Each states where weight `i` of a block is stored and what it means.

pub(crate) mod grid;
pub(crate) mod k_quant;
pub(crate) mod simple;
pub(crate) mod ternary;

use half::f16;

/// Decodes block after block, given a function from a block and a position in it to the weight there.
pub(crate) fn blocks<const BYTES: usize, const WEIGHTS: usize>(
    bytes: &[u8],
    out: &mut [f32],
    weight: impl Fn(&[u8; BYTES], usize) -> f32,
) {
    assert_eq!(
        bytes.len() * WEIGHTS,
        out.len() * BYTES,
        "bytes and weights differ in their number of blocks"
    );
    assert!(out.len().is_multiple_of(WEIGHTS), "only whole blocks can be decoded");
    for (block, out) in bytes.as_chunks().0.iter().zip(out.as_chunks_mut::<WEIGHTS>().0) {
        for (i, out) in out.iter_mut().enumerate() {
            *out = weight(block, i);
        }
    }
}

#[inline]
fn f16_at(block: &[u8], at: usize) -> f32 {
    // The table-free software conversion can be hoisted out of the loop over a block; the detecting one cannot.
    f16::from_le_bytes([block[at], block[at + 1]]).to_f32_const()
}

/// `width` bits of a little-endian bit string, starting at bit `at`.
#[inline]
fn bits(bytes: &[u8], at: usize, width: usize) -> u8 {
    let pair = u16::from_le_bytes([bytes[at / 8], bytes[(at + width - 1) / 8]]);
    ((pair >> (at % 8)) & ((1 << width) - 1)) as u8
}

/// Field `i` of bytes that are filled in runs of `run`: the lowest `width` bits of every byte of a run come
/// first, then the next bits of each, and so on. SIMD code unpacks this with one shift for each plane.
#[inline]
fn planar(bytes: &[u8], i: usize, width: usize, run: usize) -> u8 {
    let planes = 8 / width;
    let byte = bytes[i / (run * planes) * run + i % run];
    (byte >> (i / run % planes * width)) & ((1 << width) - 1)
}
