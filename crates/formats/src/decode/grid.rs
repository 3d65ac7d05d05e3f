//! Blocks of 256 in which each 4 or 8 weights are a point of a fixed grid.

use half::f16;

use super::{bits, f16_at};
use crate::tables::{
    IQ1_GRID, IQ1_SHIFT, IQ2_S_GRID, IQ2_XS_GRID, IQ2_XXS_GRID, IQ3_S_GRID, IQ3_XXS_GRID, even_signs,
};

/// Scale; for each 32 weights, 4 indices and a word of signs and scale.
pub(crate) fn iq2_xxs(block: &[u8; 66], i: usize) -> f32 {
    let group = &block[2 + i / 32 * 8..];
    let (signs, scale) = signs_and_scale(&group[4..], i);
    f16_at(block, 0) * odd(scale) * 0.125 * signed(&IQ2_XXS_GRID, group[i / 8 % 4], 0, signs, i)
}

/// Scale; for each 8 weights, a 9-bit index and 7 signs; 16 scale nibbles.
pub(crate) fn iq2_xs(block: &[u8; 74], i: usize) -> f32 {
    let (low, high) = (block[2 + i / 8 * 2], block[3 + i / 8 * 2]);
    let scale = bits(&block[66..], i / 16 * 4, 4);
    f16_at(block, 0) * odd(scale) * 0.125 * signed(&IQ2_XS_GRID, low, high & 1, even_signs(high >> 1), i)
}

/// Scale, 32 indices, 32 bytes of signs, 2 more bits for each index, 16 scale nibbles.
pub(crate) fn iq2_s(block: &[u8; 82], i: usize) -> f32 {
    let (high, scale) = (bits(&block[66..], i / 8 * 2, 2), bits(&block[74..], i / 16 * 4, 4));
    f16_at(block, 0) * odd(scale) * 0.125 * signed(&IQ2_S_GRID, block[2 + i / 8], high, block[34 + i / 8], i)
}

/// Scale, 64 indices, and for each 32 weights a word of signs and scale.
pub(crate) fn iq3_xxs(block: &[u8; 98], i: usize) -> f32 {
    let (signs, scale) = signs_and_scale(&block[66 + i / 32 * 4..], i);
    f16_at(block, 0) * odd(scale) * 0.25 * signed(&IQ3_XXS_GRID, block[2 + i / 4], 0, signs, i)
}

/// Scale, 64 indices, one more bit for each, 32 bytes of signs, 8 scale nibbles.
pub(crate) fn iq3_s(block: &[u8; 110], i: usize) -> f32 {
    let (high, scale) = (bits(&block[66..], i / 4, 1), bits(&block[106..], i / 32 * 4, 4));
    f16_at(block, 0) * odd(scale) * signed(&IQ3_S_GRID, block[2 + i / 4], high, block[74 + i / 8], i)
}

/// Scale, 32 indices; for each 32 weights, 3 more bits for each index, a 3-bit scale and the shift's sign.
pub(crate) fn iq1_s(block: &[u8; 50], i: usize) -> f32 {
    let word = &block[34 + i / 32 * 2..];
    let point = shifted(block[2 + i / 8], bits(word, i / 8 % 4 * 3, 3), bits(word, 15, 1), i);
    f16_at(block, 0) * odd(bits(word, 12, 3)) * point
}

/// 32 indices; for each, 3 more bits and the shift's sign; 4 words of four 3-bit scales, whose top nibbles
/// together are the block's scale.
pub(crate) fn iq1_m(block: &[u8; 56], i: usize) -> f32 {
    let block_scale = (0..4).map(|word| u16::from(block[49 + 2 * word] >> 4) << (4 * word)).sum();
    let scale = bits(&block[48 + i / 64 * 2..], i / 16 % 4 * 3, 3);
    let extra = bits(&block[32..], i / 8 * 4, 4);
    f16::from_bits(block_scale).to_f32_const() * odd(scale) * shifted(block[i / 8], extra & 7, extra >> 3, i)
}

/// Splits a word of four 7-bit sign fields and a 4-bit scale.
fn signs_and_scale(word: &[u8], i: usize) -> (u8, u8) {
    (even_signs(bits(word, i / 8 % 4 * 7, 7)), word[3] >> 4)
}

fn odd(scale: u8) -> f32 {
    f32::from(2 * scale + 1)
}

fn coordinate<const N: usize>(grid: &[[i8; N]], low: u8, high: u8, i: usize) -> f32 {
    f32::from(grid[usize::from(u16::from_le_bytes([low, high]))][i % N])
}

fn signed<const N: usize>(grid: &[[i8; N]], low: u8, high: u8, signs: u8, i: usize) -> f32 {
    let magnitude = coordinate(grid, low, high, i);
    if (signs >> (i % 8)) & 1 == 0 { magnitude } else { -magnitude }
}

fn shifted(low: u8, high: u8, down: u8, i: usize) -> f32 {
    coordinate(&IQ1_GRID, low, high, i) + if down == 0 { IQ1_SHIFT } else { -IQ1_SHIFT }
}
