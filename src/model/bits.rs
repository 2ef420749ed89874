//! The encodings of integers in a field of bits, for registers and for binary payloads.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Encoding {
    Bool,
    Unsigned,
    Signed,
    Float,
    Text,
    Bcd,
    SignMagnitude,
    Mod10k,
    SignedMod10k,
}

/// A mask of the lowest `width` bits. `width` is 1 to 64.
pub(crate) fn make_mask(width: u32) -> u64 {
    u64::MAX >> (64 - width)
}

impl Encoding {
    /// Decodes an integer of `width` bits. Returns `None` if `bits` is invalid in this encoding.
    pub(crate) fn decode_integer(self, bits: u64, width: u32) -> Option<i128> {
        let magnitude = i128::from(bits & make_mask(width) >> 1);
        let negative = bits >> (width - 1) == 1;
        Some(match self {
            Self::Signed if negative => i128::from(bits) - (1 << width),
            Self::SignMagnitude if negative => -magnitude,
            Self::Bcd => decode_digits(bits, 4, 10)?,
            // The most significant word of a counter may exceed 9999.
            Self::Mod10k => {
                let top_shift = width - 16;
                let lower = decode_digits(bits & make_mask(top_shift), 16, 10_000)?;
                i128::from(bits >> top_shift) * 10_000i128.pow(top_shift / 16) + lower
            }
            Self::SignedMod10k => {
                let low = Some(bits as i16).filter(|low| low.unsigned_abs() < 10_000)?;
                i128::from((bits >> 16) as i16) * 10_000 + i128::from(low)
            }
            _ => bits.into(),
        })
    }

    /// Encodes `number` in `width` bits. Returns `None` if it is out of range.
    pub(crate) fn encode_integer(self, number: i128, width: u32) -> Option<u64> {
        let magnitude = u64::try_from(number.unsigned_abs()).ok()?;
        let bits = match self {
            Self::SignMagnitude => magnitude | u64::from(number < 0) << (width - 1),
            Self::Bcd => encode_digits(magnitude, 4, 10, width),
            Self::Mod10k => encode_digits(magnitude, 16, 10_000, width),
            Self::SignedMod10k => {
                ((number / 10_000) as u64) << 16 | (number % 10_000) as u16 as u64
            }
            _ => number as u64,
        } & make_mask(width);
        (self.decode_integer(bits, width) == Some(number)).then_some(bits)
    }
}

fn decode_digits(bits: u64, digit_width: u32, base: u64) -> Option<i128> {
    (0..64 / digit_width).rev().try_fold(0, |number, index| {
        let digit = bits >> (index * digit_width) & make_mask(digit_width);
        (digit < base).then(|| number * i128::from(base) + i128::from(digit))
    })
}

fn encode_digits(mut number: u64, digit_width: u32, base: u64, width: u32) -> u64 {
    let top_shift = width - digit_width;
    let mut bits = 0;
    for shift in (0..top_shift).step_by(digit_width as usize) {
        bits |= (number % base) << shift;
        number /= base;
    }
    bits | number << top_shift
}
