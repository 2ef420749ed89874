//! The reasons that a request fails, and their exception codes.

use tokio_modbus::ExceptionCode;

use crate::connectors::modbus::codec::EncodeError;
use crate::connectors::modbus::point::RegisterTable;
use crate::points::{BadQuality, WriteResult, WriteStatus};

#[derive(Debug, thiserror::Error)]
pub(super) enum RequestError {
    #[error("the function is not supported")]
    UnsupportedFunction,
    #[error("the request has an invalid length, byte count or coil value")]
    Malformed,
    #[error("the quantity is {count}, and this function allows 1 to {max_count}")]
    InvalidQuantity { count: usize, max_count: usize },
    #[error("{table} address {address} is not mapped")]
    Unmapped { table: RegisterTable, address: u32 },
    #[error(
        "the request covers only part of `{point}`, at addresses {first_address} to \
         {last_address}; a value must be read or written in one request"
    )]
    PartialValue {
        point: String,
        first_address: u32,
        last_address: u32,
    },
    #[error("the mask selects bits that are not mapped, or only part of a value")]
    InvalidMask,
    #[error("`{point}` is read-only; set `write = true` on it in the server's `points`")]
    ReadOnly { point: String },
    #[error("`{point}` has `poll = false`, so it has no value to read")]
    WriteOnly { point: String },
    #[error("the input or the device of `{point}` is disabled")]
    SourceDisabled { point: String },
    #[error("`{point}` has not been read yet")]
    SourcePending { point: String },
    #[error("`{point}` is stale")]
    SourceStale { point: String },
    #[error("`{point}` is bad: {quality}")]
    SourceBad { point: String, quality: BadQuality },
    #[error("`{point}` is {value}, but the served point {error}")]
    Unrepresentable {
        point: String,
        value: String,
        error: Box<EncodeError>,
    },
    #[error("`{point}` is the text {value}; give the served point `labels`, or type = \"string\"")]
    UnexpectedText { point: String, value: String },
    #[error("the registers written to `{point}` are not a value of its `type`")]
    Undecodable { point: String },
    #[error("writing to `{device}`: {}", result.error.as_deref().unwrap_or_default())]
    WriteFailed {
        device: String,
        result: WriteResult,
        /// Values of the same request were written to another device.
        is_partly_written: bool,
    },
}

impl RequestError {
    pub(super) fn to_exception_code(&self) -> ExceptionCode {
        use BadQuality::{Garbled, SourceDisabled, SourceStale, Timeout, Unreachable};
        match self {
            Self::UnsupportedFunction => ExceptionCode::IllegalFunction,
            Self::Unmapped { .. }
            | Self::PartialValue { .. }
            | Self::InvalidMask
            | Self::ReadOnly { .. }
            | Self::WriteOnly { .. } => ExceptionCode::IllegalDataAddress,
            Self::Malformed | Self::InvalidQuantity { .. } | Self::Undecodable { .. } => {
                ExceptionCode::IllegalDataValue
            }
            Self::SourceDisabled { .. } => ExceptionCode::GatewayPathUnavailable,
            Self::SourcePending { .. } | Self::SourceStale { .. } => {
                ExceptionCode::GatewayTargetDevice
            }
            Self::SourceBad { quality, .. } => match quality {
                Timeout | Garbled | Unreachable | SourceStale => ExceptionCode::GatewayTargetDevice,
                SourceDisabled => ExceptionCode::GatewayPathUnavailable,
                _ => ExceptionCode::ServerDeviceFailure,
            },
            Self::Unrepresentable { .. } | Self::UnexpectedText { .. } => {
                ExceptionCode::ServerDeviceFailure
            }
            Self::WriteFailed {
                result,
                is_partly_written,
                ..
            } => match result.status {
                WriteStatus::Refused if !is_partly_written => ExceptionCode::IllegalDataValue,
                WriteStatus::Unknown => ExceptionCode::GatewayTargetDevice,
                _ => ExceptionCode::ServerDeviceFailure,
            },
        }
    }
}
