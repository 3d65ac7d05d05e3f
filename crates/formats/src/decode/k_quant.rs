//! Blocks of 256 whose groups have small integer scales under one `f16` scale.

use super::{bits, f16_at, planar};
use crate::tables::{IQ4_VALUES, k_scale_and_minimum};

/// 16 scale and minimum nibbles, 64 bytes of codes, scale of scales, scale of minimums.
pub(crate) fn q2_k(block: &[u8; 84], i: usize) -> f32 {
    let (scale, minimum) = (block[i / 16] & 15, block[i / 16] >> 4);
    let code = planar(&block[16..], i, 2, 32);
    f16_at(block, 80) * f32::from(scale) * f32::from(code) - f16_at(block, 82) * f32::from(minimum)
}

/// 32 bytes of high bits, 64 of low bits, 12 of 6-bit scales, scale of scales.
pub(crate) fn q3_k(block: &[u8; 110], i: usize) -> f32 {
    let scale = planar(&block[96..], i / 16, 4, 8) | planar(&block[104..], i / 16, 2, 4) << 4;
    let code = planar(&block[32..], i, 2, 32) | planar(block, i, 1, 32) << 2;
    f16_at(block, 108) * (f32::from(scale) - 32.0) * (f32::from(code) - 4.0)
}

/// The 16-byte header of [`affine`], 128 bytes of nibbles.
pub(crate) fn q4_k(block: &[u8; 144], i: usize) -> f32 {
    affine(block, i, planar(&block[16..], i, 4, 32))
}

/// The 16-byte header of [`affine`], 32 bytes of fifth bits, 128 of nibbles.
pub(crate) fn q5_k(block: &[u8; 176], i: usize) -> f32 {
    affine(block, i, planar(&block[48..], i, 4, 32) | planar(&block[16..], i, 1, 32) << 4)
}

/// Scale of scales, scale of minimums, 12 bytes of 6-bit scales and minimums.
fn affine(block: &[u8], i: usize, code: u8) -> f32 {
    let (scale, minimum) = k_scale_and_minimum(&block[4..16], i / 32);
    f16_at(block, 0) * f32::from(scale) * f32::from(code) - f16_at(block, 2) * f32::from(minimum)
}

/// 128 bytes of nibbles, 64 of high bits, 16 signed scales, scale of scales.
pub(crate) fn q6_k(block: &[u8; 210], i: usize) -> f32 {
    let code = planar(block, i, 4, 64) | planar(&block[128..], i, 2, 32) << 4;
    f16_at(block, 208) * f32::from(block[192 + i / 16].cast_signed()) * (f32::from(code) - 32.0)
}

/// Scale of scales, the high 2 and low 4 bits of 8 scales, 128 bytes of nibbles that choose a level.
pub(crate) fn iq4_xs(block: &[u8; 136], i: usize) -> f32 {
    let scale = bits(&block[4..], i / 32 * 4, 4) | bits(&block[2..], i / 32 * 2, 2) << 4;
    let level = IQ4_VALUES[usize::from(planar(&block[8..], i, 4, 16))];
    f16_at(block, 0) * (f32::from(scale) - 32.0) * f32::from(level)
}
