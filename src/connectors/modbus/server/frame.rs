//! Modbus TCP frames: the MBAP header, the validation of a request, and the response.

use std::io;

use bytes::{BufMut, Bytes, BytesMut};
use tokio_modbus::{ExceptionCode, Request};
use tokio_util::codec::LengthDelimitedCodec;

use super::error::RequestError;
use crate::connectors::modbus::register_point::MAX_WRITE_REGISTERS;
use crate::connectors::modbus::write::MAX_WRITE_COILS;

pub(super) const MAX_FRAME_BYTES: usize = 260;
/// The transaction id, the protocol id, the length and the unit id.
const HEADER_BYTES: usize = 7;
const LENGTH_OFFSET: usize = 4;
/// The length field counts the bytes from here on.
const UNIT_ID_OFFSET: usize = 6;
const EXCEPTION_FLAG: u8 = 0x80;

/// Yields whole frames, with their headers.
pub(super) fn create_frame_decoder() -> LengthDelimitedCodec {
    LengthDelimitedCodec::builder()
        .length_field_offset(LENGTH_OFFSET)
        .length_field_type::<u16>()
        .length_adjustment(UNIT_ID_OFFSET as isize)
        .num_skip(0)
        .max_frame_length(MAX_FRAME_BYTES - UNIT_ID_OFFSET)
        .new_codec()
}

/// The result of a request.
#[derive(Debug, PartialEq)]
pub(super) enum Reply {
    /// Each element is 0 or 1.
    Bits(Vec<u16>),
    Registers(Vec<u16>),
    Written,
}

/// A frame with a valid header and a function code.
pub(super) struct RequestFrame(Bytes);

impl RequestFrame {
    /// After an error the stream has lost its framing, and the connection must be closed.
    pub(super) fn new(frame: BytesMut) -> io::Result<Self> {
        match frame[..] {
            [_, _, 0, 0, _, _, _, _, ..] => Ok(Self(frame.freeze())),
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }

    pub(super) fn function_code(&self) -> u8 {
        self.0[HEADER_BYTES]
    }

    /// tokio-modbus 0.17 panics on a write whose quantity exceeds its data (`decode_packed_coils`,
    /// and `quantity * 2`), so the quantity is validated first.
    pub(super) fn parse_request(&self) -> Result<Request<'static>, RequestError> {
        let pdu = self.0.slice(HEADER_BYTES..);
        match self.function_code() {
            1..=6 | 22 => Ok(()),
            15 => check_write_data(pdu.get(3..), MAX_WRITE_COILS as usize, 1),
            16 => check_write_data(pdu.get(3..), MAX_WRITE_REGISTERS.into(), 16),
            _ => Err(RequestError::UnsupportedFunction),
        }?;
        Request::try_from(pdu).map_err(|_| RequestError::Malformed)
    }

    pub(super) fn encode_response(&self, result: Result<Reply, ExceptionCode>) -> Vec<u8> {
        let mut frame = Vec::with_capacity(MAX_FRAME_BYTES);
        frame.extend(&self.0[..=HEADER_BYTES]);
        match result {
            Ok(Reply::Bits(bits)) => {
                frame.push(bits.len().div_ceil(8) as u8);
                let pack_byte =
                    |bits: &[u16]| bits.iter().rfold(0, |byte, bit| byte << 1 | *bit as u8);
                frame.extend(bits.chunks(8).map(pack_byte));
            }
            Ok(Reply::Registers(words)) => {
                frame.push(2 * words.len() as u8);
                words.into_iter().for_each(|word| frame.put_u16(word));
            }
            // The response to a write repeats its address, and its value, quantity or two masks.
            Ok(Reply::Written) => {
                let echo_bytes = if self.function_code() == 22 { 6 } else { 4 };
                frame.extend(&self.0[HEADER_BYTES + 1..][..echo_bytes]);
            }
            Err(code) => {
                frame[HEADER_BYTES] |= EXCEPTION_FLAG;
                frame.push(code.into());
            }
        }
        let length = (frame.len() - UNIT_ID_OFFSET) as u16;
        frame[LENGTH_OFFSET..UNIT_ID_OFFSET].copy_from_slice(&length.to_be_bytes());
        frame
    }
}

/// `fields` are the quantity, the byte count and the data of a write.
fn check_write_data(
    fields: Option<&[u8]>,
    max_count: usize,
    bits_per_item: usize,
) -> Result<(), RequestError> {
    let Some([high, low, byte_count, data @ ..]) = fields else {
        return Err(RequestError::Malformed);
    };
    let count = u16::from_be_bytes([*high, *low]).into();
    check_quantity(count, max_count)?;
    let expected_bytes = (count * bits_per_item).div_ceil(8);
    (usize::from(*byte_count) == expected_bytes && data.len() == expected_bytes)
        .ok_or(RequestError::Malformed)
}

pub(super) fn check_quantity(count: usize, max_count: usize) -> Result<(), RequestError> {
    (1..=max_count)
        .contains(&count)
        .ok_or(RequestError::InvalidQuantity { count, max_count })
}
