//! Stores chosen scales and codes in each type's bit layout: the inverses of the reference decoders.

use std::array;

use half::f16;

/// One block. A weight is `scale * group scale * code - minimum * group minimum`.
pub(super) struct Block<'a> {
    pub scale: f16,
    pub minimum: f16,
    pub group_scales: &'a [f32],
    pub group_minimums: &'a [f32],
    /// Signed where the type has no minimum.
    pub codes: &'a [u8],
}

#[inline(always)]
pub(super) fn q4_0(block: Block, out: &mut [u8; 18]) {
    out[..2].copy_from_slice(&block.scale.to_le_bytes());
    planar::<4, 16>(block.codes, &mut out[2..], |code| code.wrapping_add(8));
}

#[inline(always)]
pub(super) fn q5_0(block: Block, out: &mut [u8; 22]) {
    out[..2].copy_from_slice(&block.scale.to_le_bytes());
    five_bits(&array::from_fn(|i| block.codes[i].wrapping_add(16)), &mut out[2..]);
}

#[inline(always)]
pub(super) fn q5_1(block: Block, out: &mut [u8; 24]) {
    out[..2].copy_from_slice(&block.scale.to_le_bytes());
    out[2..4].copy_from_slice(&(-block.minimum).to_le_bytes());
    five_bits(&array::from_fn(|i| block.codes[i]), &mut out[4..]);
}

#[inline(always)]
fn five_bits(codes: &[u8; 32], out: &mut [u8]) {
    let fifth_bits = (0..32).fold(0, |bits, i| bits | u32::from(codes[i] >> 4) << i);
    out[..4].copy_from_slice(&fifth_bits.to_le_bytes());
    planar::<4, 16>(codes, &mut out[4..], |code| code & 15);
}

#[inline(always)]
pub(super) fn q8_0(block: Block, out: &mut [u8; 34]) {
    out[..2].copy_from_slice(&block.scale.to_le_bytes());
    out[2..].copy_from_slice(block.codes);
}

#[inline(always)]
pub(super) fn q4_k(block: Block, out: &mut [u8; 144]) {
    affine_header(&block, out);
    planar::<4, 32>(block.codes, &mut out[16..], |code| code);
}

#[inline(always)]
pub(super) fn q5_k(block: Block, out: &mut [u8; 176]) {
    affine_header(&block, out);
    planar::<1, 32>(block.codes, &mut out[16..48], |code| code >> 4);
    planar::<4, 32>(block.codes, &mut out[48..], |code| code & 15);
}

#[inline(always)]
fn affine_header(block: &Block, out: &mut [u8]) {
    out[..2].copy_from_slice(&block.scale.to_le_bytes());
    out[2..4].copy_from_slice(&block.minimum.to_le_bytes());
    let (scale, minimum) = (|i: usize| block.group_scales[i] as u8, |i: usize| block.group_minimums[i] as u8);
    for i in 0..4 {
        out[4 + i] = scale(i) | (scale(i + 4) >> 4) << 6;
        out[8 + i] = minimum(i) | (minimum(i + 4) >> 4) << 6;
        out[12 + i] = (scale(i + 4) & 15) | minimum(i + 4) << 4;
    }
}

#[inline(always)]
pub(super) fn q6_k(block: Block, out: &mut [u8; 210]) {
    planar::<4, 64>(block.codes, &mut out[..128], |code| code & 15);
    planar::<2, 32>(block.codes, &mut out[128..192], |code| code.wrapping_add(32) >> 4);
    for (out, &scale) in out[192..208].iter_mut().zip(block.group_scales) {
        *out = (scale as i8).cast_unsigned();
    }
    out[208..].copy_from_slice(&block.scale.to_le_bytes());
}

#[inline(always)]
pub(super) fn tq2_0(scale: f16, codes: &[u8; 256], out: &mut [u8; 66]) {
    planar::<2, 32>(codes, &mut out[..64], |code| code);
    out[64..].copy_from_slice(&scale.to_le_bytes());
}

/// Fills runs of `RUN` bytes with a `WIDTH`-bit field of each code, the lowest bits of every byte first.
#[inline(always)]
fn planar<const WIDTH: usize, const RUN: usize>(codes: &[u8], out: &mut [u8], field: impl Fn(u8) -> u8) {
    let runs = codes.as_chunks::<RUN>().0.chunks_exact(8 / WIDTH);
    for (planes, out) in runs.zip(out.as_chunks_mut::<RUN>().0) {
        let mut bytes = [0; RUN];
        for (plane, codes) in planes.iter().enumerate() {
            for i in 0..RUN {
                bytes[i] |= field(codes[i]) << (plane * WIDTH);
            }
        }
        *out = bytes;
    }
}
