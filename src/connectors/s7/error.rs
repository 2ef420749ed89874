//! Errors in a point's settings, in a value to write, and in a request.

use serde_json::{Number, Value as Json};

use super::address::AddressError;
use super::wire::{ProtocolError, Rejection};
use crate::connector::ConnectorError;
use crate::points::{BadQuality, ConversionError, LimitError, PointConfigError, UnknownLabelError};

/// An error in a point's settings, which is reported at [`Self::key`].
#[derive(Debug, thiserror::Error)]
pub(super) enum SettingsError {
    #[error(transparent)]
    Address(#[from] AddressError),
    #[error("the address names no data block; write it like DB1.DBW4, or set the device's `db`")]
    MissingDataBlock,
    #[error("the value's {size} bytes end after byte 65535")]
    EndOutOfRange { size: u16 },
    #[error("only a `bool` can start at bits 1 to 7; use a byte, word or double word address")]
    UnalignedValue,
    #[error("a `bool` needs a bit address, such as DB1.DBX6.2 or M6.2")]
    BoolWithoutBit,
    #[error(
        "the type has {size} bytes and the address {address_size}; use B for 1 byte, W for 2 and \
         D for 4"
    )]
    WidthMismatch { size: u16, address_size: u16 },
    #[error(
        "a word can be signed or unsigned; set `type` to `i16` for an Int, or `u16` for a Word"
    )]
    WordWithoutType,
    #[error(
        "a double word can be a float or an integer; set `type` to `f32` for a Real, `i32` for a \
         DInt, or `u32` for a DWord"
    )]
    DoubleWordWithoutType,
    #[error("set `length` to the declared number of characters, from 1 to {max_length}")]
    InvalidLength { max_length: u16 },
    #[error("`length` requires the type `string`, `wstring` or `char`")]
    LengthOnOtherType,
    #[error("the device's `encoding` is `{label}`; use a code page such as windows-1252 or gbk")]
    UnknownEncoding { label: String },
    #[error("`scale`, `divisor`, `offset`, `invalid`, `min` and `max` require a numeric type")]
    NumericKeyOnOtherType,
    #[error("this type cannot hold {value}; give the raw value, before scaling")]
    SentinelOutOfRange { value: Number },
    #[error("labels name raw integers; use `bool` or an integer type with no scaling")]
    UnsupportedLabels,
    #[error("`read_modify_write` requires the type `bool`")]
    ReadModifyWriteOnOtherType,
    #[error("`fallback` is refused: the point {0}")]
    InvalidFallback(EncodeError),
    #[error(transparent)]
    Conversion(#[from] ConversionError),
    #[error(transparent)]
    Common(#[from] PointConfigError),
}

impl SettingsError {
    pub(super) fn key(&self) -> &'static str {
        match self {
            Self::Address(_)
            | Self::MissingDataBlock
            | Self::EndOutOfRange { .. }
            | Self::UnalignedValue
            | Self::BoolWithoutBit
            | Self::WidthMismatch { .. } => "address",
            Self::InvalidLength { .. } | Self::LengthOnOtherType => "length",
            Self::WordWithoutType
            | Self::DoubleWordWithoutType
            | Self::UnknownEncoding { .. }
            | Self::NumericKeyOnOtherType => "type",
            Self::SentinelOutOfRange { .. } => "invalid",
            Self::UnsupportedLabels => "labels",
            Self::ReadModifyWriteOnOtherType | Self::InvalidFallback(_) => "write",
            Self::Conversion(error) => error.key(),
            Self::Common(error) => error.key(),
        }
    }
}

/// The message continues a sentence that begins with the point's name.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(super) enum EncodeError {
    #[error("takes text")]
    ExpectedText,
    #[error("takes true or false")]
    ExpectedBool,
    #[error("takes a number, without quotes")]
    ExpectedNumber,
    #[error("takes text like \"{example}\", without a time zone and within the range of its type")]
    InvalidDateTime { example: &'static str },
    #[error("takes at most {max_length} characters, and the text has {length}")]
    TextTooLong { length: usize, max_length: u16 },
    #[error("takes only characters of the code page {encoding}, without NUL")]
    UnmappableText { encoding: &'static str },
    #[error("needs {size} bytes for this value, and one request to this PLC carries {max_size}")]
    ExceedsPdu { size: usize, max_size: u16 },
    #[error("cannot hold {value}")]
    Unrepresentable { value: Json },
    #[error(transparent)]
    UnknownLabel(#[from] UnknownLabelError),
    #[error(transparent)]
    OutsideLimits(#[from] LimitError),
    #[error("{0} once rounded")]
    OutsideLimitsAfterRounding(LimitError),
}

#[derive(Debug, thiserror::Error)]
pub(super) enum RequestError {
    #[error("no reply in time; check the network, and raise `timeout` for a busy CPU")]
    Timeout,
    #[error("garbled reply: {0}")]
    Garbled(#[from] ProtocolError),
    #[error(transparent)]
    Rejected(#[from] Rejection),
    /// The connection could not be opened, or it broke.
    #[error(transparent)]
    Connection(#[from] ConnectorError),
}

impl RequestError {
    /// The quality of the points that the failed request covers.
    pub(super) fn to_bad_quality(&self) -> BadQuality {
        match self {
            Self::Timeout => BadQuality::Timeout,
            Self::Garbled(_) => BadQuality::Garbled,
            Self::Rejected(rejection) => BadQuality::Exception(rejection.get_code()),
            Self::Connection(_) => BadQuality::Unreachable,
        }
    }
}
