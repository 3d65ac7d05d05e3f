//! Weights of -1, 0 and 1, stored as the digits 0, 1 and 2.

use super::{f16_at, planar};

/// Runs of 32, 16 and 4 bytes, each byte a base-3 fraction of five digits (four in the last run); scale.
pub(crate) fn tq1_0(block: &[u8; 54], i: usize) -> f32 {
    let (byte, place) = match i {
        0..160 => (i % 32, i / 32),
        160..240 => (32 + i % 16, (i - 160) / 16),
        _ => (48 + i % 4, (i - 240) / 4),
    };
    let digit = (u16::from(block[byte].wrapping_mul([1, 3, 9, 27, 81][place])) * 3) >> 8;
    f16_at(block, 52) * (f32::from(digit) - 1.0)
}

/// Two runs of 32 bytes, lowest bits first; scale.
pub(crate) fn tq2_0(block: &[u8; 66], i: usize) -> f32 {
    f16_at(block, 64) * (f32::from(planar(block, i, 2, 32)) - 1.0)
}

/// One run of 32 bytes, highest bits first.
pub(crate) fn i2_s(block: &[u8; 32], i: usize) -> f32 {
    f32::from((block[i % 32] >> (6 - 2 * (i / 32))) & 3) - 1.0
}
