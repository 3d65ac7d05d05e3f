//! Constants and bit layouts that the block formats define, shared by decoders and kernels.

/// The levels that a nibble of `IQ4_NL` or `IQ4_XS` chooses from.
pub const IQ4_VALUES: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// The 4-bit floats (E2M1) of `MXFP4` and `NVFP4`, doubled so that they are integers.
pub const FP4_VALUES: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// How far `IQ1_S` and `IQ1_M` move a whole grid point up or down.
pub const IQ1_SHIFT: f32 = 0.125;

/// The points of `IQ1_S` and `IQ1_M`.
pub static IQ1_GRID: [[i8; 8]; 2048] = grid(include_bytes!("iq1.txt"), &[-1, 0, 1]);
/// The magnitudes of `IQ2_XXS`.
pub static IQ2_XXS_GRID: [[i8; 8]; 256] = grid(include_bytes!("iq2_xxs.txt"), &[8, 25, 43]);
/// The magnitudes of `IQ2_XS`.
pub static IQ2_XS_GRID: [[i8; 8]; 512] = grid(include_bytes!("iq2_xs.txt"), &[8, 25, 43]);
/// The magnitudes of `IQ2_S`.
pub static IQ2_S_GRID: [[i8; 8]; 1024] = grid(include_bytes!("iq2_s.txt"), &[8, 25, 43]);
/// The magnitudes of `IQ3_XXS`.
pub static IQ3_XXS_GRID: [[i8; 4]; 256] =
    grid(include_bytes!("iq3_xxs.txt"), &[4, 12, 20, 28, 36, 44, 52, 62]);
/// The magnitudes of `IQ3_S`.
pub static IQ3_S_GRID: [[i8; 4]; 512] = grid(include_bytes!("iq3_s.txt"), &[1, 3, 5, 7, 9, 11, 13, 15]);

/// Expands a grid written as one word for each point, with one digit for each coordinate's level.
const fn grid<const WIDTH: usize, const POINTS: usize>(text: &[u8], levels: &[i8]) -> [[i8; WIDTH]; POINTS] {
    let mut points = [[0; WIDTH]; POINTS];
    let (mut at, mut filled) = (0, 0);
    while at < text.len() {
        if text[at].is_ascii_digit() {
            points[filled / WIDTH][filled % WIDTH] = levels[(text[at] - b'0') as usize];
            filled += 1;
        }
        at += 1;
    }
    assert!(filled == WIDTH * POINTS);
    points
}

/// Completes 7 stored sign bits with an eighth that makes the number of negative weights even.
#[inline]
pub const fn even_signs(seven: u8) -> u8 {
    seven | (seven.count_ones() as u8 & 1) << 7
}

/// The 6-bit scale and minimum of one of 8 groups, from the 12 packed bytes of a `Q4_K` or `Q5_K` block.
#[inline]
pub const fn k_scale_and_minimum(packed: &[u8], group: usize) -> (u8, u8) {
    if group < 4 {
        return (packed[group] & 63, packed[group + 4] & 63);
    }
    let low = packed[group + 4];
    ((low & 15) | (packed[group - 4] >> 6) << 4, (low >> 4) | (packed[group] >> 6) << 4)
}

/// The factor for [`FP4_VALUES`] in an `MXFP4` block: 2 to the power `exponent` - 128.
#[inline]
pub const fn mxfp4_scale(exponent: u8) -> f32 {
    f32::from_bits(if exponent < 2 { 1 << (21 + exponent) } else { (exponent as u32 - 1) << 23 })
}

/// The factor for [`FP4_VALUES`] in an `NVFP4` group: half of an unsigned E4M3 float, or 0 for its NaN.
#[inline]
pub const fn nvfp4_scale(code: u8) -> f32 {
    let (exponent, mantissa) = ((code >> 3) & 15, (code & 7) as u32);
    let units = match exponent {
        _ if code == 0x7f => 0,
        0 => mantissa,
        _ => (8 + mantissa) << (exponent - 1),
    };
    units as f32 / 1024.0
}
