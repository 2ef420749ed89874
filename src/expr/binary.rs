//! Decodes binary frames. Expressions and templates both call these functions, under the same
//! names.

use std::borrow::Cow;

use base64::alphabet;
use base64::engine::{DecodePaddingMode, Engine, GeneralPurpose, GeneralPurposeConfig};

use super::number::Number;
use crate::model::bits::{Encoding, make_mask};
use crate::model::trim_json_padding;

const BASE64_DECODER: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    GeneralPurposeConfig::new()
        .with_decode_padding_mode(DecodePaddingMode::Indifferent)
        .with_decode_allow_trailing_bits(true),
);

#[derive(Debug, thiserror::Error)]
pub(crate) enum BinaryError {
    #[error(
        "offset {offset} with length {length} is out of range: the data has {data_length} bytes"
    )]
    OutOfRange {
        offset: i128,
        length: i128,
        data_length: usize,
    },
    #[error("the float at offset {offset} is {value}, which is not a finite number")]
    NotFinite { offset: i128, value: f64 },
    #[error("bit offset {offset} with width {width} is out of range: an integer has 64 bits")]
    BitsOutOfRange { offset: i128, width: i128 },
    #[error("the text is not hex: {0}")]
    InvalidHex(#[from] hex::FromHexError),
    #[error("the text is not base64: {0}")]
    InvalidBase64(#[from] base64::DecodeError),
}

/// The type and byte order of a number in a frame. Its name is a function, as in `i16le`.
#[derive(Debug, Clone, Copy)]
pub(crate) struct NumberFormat {
    encoding: Encoding,
    bit_width: u32,
    is_little_endian: bool,
}

impl NumberFormat {
    pub(crate) fn from_name(name: &str) -> Option<Self> {
        let (kind, rest) = name.split_at_checked(1)?;
        let (width, order) = rest.split_at_checked(2).unwrap_or((rest, ""));
        let encoding = match (kind, width) {
            ("f", "32" | "64") => Encoding::Float,
            ("u", _) => Encoding::Unsigned,
            ("i", _) => Encoding::Signed,
            _ => return None,
        };
        let is_valid = matches!(
            (width, order),
            ("8", "") | ("16" | "24" | "32" | "40" | "48" | "56" | "64", "be" | "le")
        );
        Some(Self {
            encoding,
            bit_width: width.parse().ok().filter(|_| is_valid)?,
            is_little_endian: order == "le",
        })
    }

    pub(crate) fn list_formats() -> impl Iterator<Item = (String, Self)> {
        let types = (1..=8).flat_map(|bytes| ["u", "i", "f"].map(|kind| (kind, 8 * bytes)));
        types
            .flat_map(|(kind, width)| ["", "be", "le"].map(|order| format!("{kind}{width}{order}")))
            .filter_map(|name| Self::from_name(&name).map(|format| (name, format)))
    }

    pub(crate) fn read_number(self, data: &[u8], offset: i128) -> Result<Number, BinaryError> {
        let end = offset.saturating_add((self.bit_width / 8).into());
        let bytes = slice_bytes(data, offset, Some(end))?.iter();
        let push = |bits: u64, byte: &u8| bits << 8 | u64::from(*byte);
        let bits = match self.is_little_endian {
            true => bytes.rev().fold(0, push),
            false => bytes.fold(0, push),
        };
        let value = match (self.encoding, self.bit_width) {
            // Through its shortest decimal form, so that 23.4 does not become 23.399999618530273.
            (Encoding::Float, 32) => ryu::Buffer::new()
                .format(f32::from_bits(bits as u32))
                .parse()
                .unwrap_or(f64::NAN),
            (Encoding::Float, _) => f64::from_bits(bits),
            (encoding, width) => return read_bits(bits.into(), 0, width.into(), encoding),
        };
        match value.is_finite() {
            true => Ok(Number::Float(value)),
            false => Err(BinaryError::NotFinite { offset, value }),
        }
    }
}

/// Returns the bytes from `start` up to `end`, which is exclusive and defaults to the length.
pub(crate) fn slice_bytes(
    data: &[u8],
    start: i128,
    end: Option<i128>,
) -> Result<&[u8], BinaryError> {
    let end = end.unwrap_or(start.max(data.len() as i128));
    let range = usize::try_from(start).ok().zip(usize::try_from(end).ok());
    range
        .and_then(|(start, end)| data.get(start..end))
        .ok_or(BinaryError::OutOfRange {
            offset: start,
            length: end.saturating_sub(start),
            data_length: data.len(),
        })
}

/// Returns `width` bits of `value`. Offset 0 is the least significant bit.
pub(crate) fn read_bits(
    value: i128,
    offset: i128,
    width: i128,
    encoding: Encoding,
) -> Result<Number, BinaryError> {
    let is_in_range = (0..64).contains(&offset) && (1..=64 - offset).contains(&width);
    let read_field = || (value as u64) >> offset & make_mask(width as u32);
    is_in_range
        .then(read_field)
        .and_then(|bits| encoding.decode_integer(bits, width as u32))
        .map(Number::Integer)
        .ok_or(BinaryError::BitsOutOfRange { offset, width })
}

/// Accepts either case, and groups of whole bytes with a `0x` prefix or with separators.
pub(crate) fn decode_hex(text: &[u8]) -> Result<Vec<u8>, BinaryError> {
    let is_separator = |byte: &u8| byte.is_ascii_whitespace() || b":-,".contains(byte);
    let mut decoded = Vec::with_capacity(text.len() / 2);
    for group in unwrap_text(text).split(is_separator) {
        decoded.extend(hex::decode(match group {
            [b'0', b'x' | b'X', digits @ ..] => digits,
            digits => digits,
        })?);
    }
    Ok(decoded)
}

/// Accepts the standard and the URL-safe alphabet, with or without padding and line breaks.
pub(crate) fn decode_base64(text: &[u8]) -> Result<Vec<u8>, BinaryError> {
    let convert_symbol = |symbol: &u8| match symbol {
        b'\r' | b'\n' => None,
        b'-' => Some(b'+'),
        b'_' => Some(b'/'),
        other => Some(*other),
    };
    let symbols: Vec<u8> = unwrap_text(text)
        .iter()
        .filter_map(convert_symbol)
        .collect();
    Ok(BASE64_DECODER.decode(symbols)?)
}

/// Encoded text may be a whole payload, which may be padded or may be a JSON string.
fn unwrap_text(text: &[u8]) -> Cow<'_, [u8]> {
    match trim_json_padding(text) {
        json @ [b'"', ..] => serde_json::from_slice::<String>(json)
            .map_or(json.into(), |text| text.into_bytes().into()),
        text => text.into(),
    }
}

/// Whether the function takes its data as bytes, so that it needs the payload as it was received.
pub(crate) fn is_byte_function(name: &str) -> bool {
    matches!(name, "b64enc" | "b64dec" | "hexenc" | "hexdec")
        || NumberFormat::from_name(name).is_some()
}
