//! The header and the result of a service response.

use opcua::types::StatusCode;

use super::reader::Reader;
use crate::connectors::opcua::error::{ClientError, DecodeError, strip_flags};

/// The body of a successful response.
pub(crate) struct Response {
    bytes: Vec<u8>,
    /// The end of the response header.
    offset: usize,
    /// When the server sent it, on the server's clock.
    pub time_ms: Option<i64>,
}

impl Response {
    pub(crate) fn read_body(&self) -> Reader<'_> {
        Reader(&self.bytes[self.offset..])
    }
}

pub(crate) fn parse_response(
    bytes: Vec<u8>,
    expected_type_id: u32,
) -> Result<Response, ClientError> {
    let mut reader = Reader(&bytes);
    let type_id = reader.read_type_id()?;
    let (time_ms, status) = reader.read_response_header()?;
    if status.is_bad() {
        return Err(ClientError::Status(strip_flags(status)));
    }
    if type_id != expected_type_id {
        return Err(DecodeError("it has the wrong type").into());
    }
    let offset = bytes.len() - reader.0.len();
    Ok(Response {
        bytes,
        offset,
        time_ms,
    })
}

/// The server may have executed a request whose response it aborts, so its status is no result.
pub(super) fn parse_abort(mut reader: Reader<'_>) -> ClientError {
    match reader.read_status().map(ClientError::Status) {
        Ok(error) if error.is_size_limit() => ClientError::Status(StatusCode::BadResponseTooLarge),
        _ => DecodeError("it was aborted").into(),
    }
}
