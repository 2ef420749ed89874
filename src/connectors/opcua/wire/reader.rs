//! Decodes the fields of a response. No length in the input causes an allocation beyond the bytes
//! that are present, and nesting is limited.

use opcua::types::{ByteString, Guid, Identifier, NodeId, StatusCode};

use crate::connectors::opcua::error::DecodeError;

const TRUNCATED: DecodeError = DecodeError("it is truncated");
/// From 1601 to 1970.
const UNIX_EPOCH_MS: i64 = 11_644_473_600_000;
const TICKS_PER_MS: i64 = 10_000;
/// The end of the year 9999.
const MAX_UNIX_TIME_MS: i64 = 253_402_300_799_999;
const HAS_NAMESPACE_URI: u8 = 0x80;
const HAS_SERVER_INDEX: u8 = 0x40;

pub(super) type DecodeResult<T> = Result<T, DecodeError>;

#[derive(Clone)]
pub(crate) struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub(crate) fn read_slice(&mut self, length: usize) -> DecodeResult<&'a [u8]> {
        self.0.split_off(..length).ok_or(TRUNCATED)
    }

    pub(super) fn read_fixed<const N: usize>(&mut self) -> DecodeResult<[u8; N]> {
        let (bytes, rest) = self.0.split_first_chunk().ok_or(TRUNCATED)?;
        self.0 = rest;
        Ok(*bytes)
    }

    pub(crate) fn read_u8(&mut self) -> DecodeResult<u8> {
        self.read_fixed().map(u8::from_le_bytes)
    }

    pub(crate) fn read_u16(&mut self) -> DecodeResult<u16> {
        self.read_fixed().map(u16::from_le_bytes)
    }

    pub(crate) fn read_u32(&mut self) -> DecodeResult<u32> {
        self.read_fixed().map(u32::from_le_bytes)
    }

    pub(crate) fn read_f64(&mut self) -> DecodeResult<f64> {
        self.read_fixed().map(f64::from_le_bytes)
    }

    pub(crate) fn read_status(&mut self) -> DecodeResult<StatusCode> {
        self.read_u32().map(StatusCode::from)
    }

    /// Milliseconds since the Unix epoch. `None` for the null time and for the maximum.
    pub(crate) fn read_time_ms(&mut self) -> DecodeResult<Option<i64>> {
        let ticks = self.read_fixed().map(i64::from_le_bytes)?;
        let time_ms = ticks / TICKS_PER_MS - UNIX_EPOCH_MS;
        Ok((ticks > 0 && time_ms <= MAX_UNIX_TIME_MS).then_some(time_ms))
    }

    /// The length of an array or a string, which is zero for a null one.
    pub(crate) fn read_length(&mut self) -> DecodeResult<usize> {
        match self.read_fixed().map(i32::from_le_bytes)? {
            -1 => Ok(0),
            length => usize::try_from(length)
                .ok()
                .filter(|length| *length <= self.0.len())
                .ok_or(DecodeError("a length exceeds the message")),
        }
    }

    /// Reads the length of an array that has one result for each of `expected_count` operations.
    pub(crate) fn read_result_count(&mut self, expected_count: usize) -> DecodeResult<()> {
        match self.read_length()? == expected_count {
            true => Ok(()),
            false => Err(DecodeError("it has the wrong number of results")),
        }
    }

    /// A byte string, or the bytes of a string.
    pub(crate) fn read_bytes(&mut self) -> DecodeResult<&'a [u8]> {
        let length = self.read_length()?;
        self.read_slice(length)
    }

    /// Replaces invalid UTF-8.
    pub(crate) fn read_string(&mut self) -> DecodeResult<String> {
        Ok(String::from_utf8_lossy(self.read_bytes()?).into_owned())
    }

    /// Returns the text without its locale.
    pub(crate) fn read_localized_text(&mut self) -> DecodeResult<&'a [u8]> {
        let mask = self.read_u8()?;
        if mask & 1 != 0 {
            self.read_bytes()?;
        }
        match mask & 2 {
            0 => Ok(&[]),
            _ => self.read_bytes(),
        }
    }

    pub(super) fn read_guid(&mut self) -> DecodeResult<Guid> {
        self.read_fixed().map(Guid::from_bytes)
    }

    pub(crate) fn read_node_id(&mut self) -> DecodeResult<NodeId> {
        let encoding = self.read_u8()?;
        self.read_node_id_body(encoding)
    }

    /// `None` if the node is on another server, or its namespace is not given by an index.
    pub(crate) fn read_expanded_node_id(&mut self) -> DecodeResult<Option<NodeId>> {
        let encoding = self.read_u8()?;
        let node_id = self.read_node_id_body(encoding & !(HAS_NAMESPACE_URI | HAS_SERVER_INDEX))?;
        let has_uri = encoding & HAS_NAMESPACE_URI != 0 && !self.read_bytes()?.is_empty();
        let is_remote = encoding & HAS_SERVER_INDEX != 0 && self.read_u32()? != 0;
        Ok((!has_uri && !is_remote).then_some(node_id))
    }

    fn read_node_id_body(&mut self, encoding: u8) -> DecodeResult<NodeId> {
        let namespace = match encoding {
            0 => 0,
            1 => self.read_u8()?.into(),
            _ => self.read_u16()?,
        };
        let identifier = match encoding {
            0 => Identifier::Numeric(self.read_u8()?.into()),
            1 => Identifier::Numeric(self.read_u16()?.into()),
            2 => Identifier::Numeric(self.read_u32()?),
            3 => self.read_string()?.into(),
            4 => self.read_guid()?.into(),
            5 => ByteString::from(self.read_bytes()?).into(),
            _ => return Err(DecodeError("a node id has an unknown encoding")),
        };
        Ok(NodeId::new(namespace, identifier))
    }

    /// The numeric id of a standard type, or zero for any other.
    pub(super) fn read_type_id(&mut self) -> DecodeResult<u32> {
        let node_id = self.read_node_id()?;
        let id = node_id.as_u32().filter(|_| node_id.namespace == 0);
        Ok(id.unwrap_or(0))
    }

    /// Returns the type id and the undecoded body.
    pub(crate) fn read_extension_object(&mut self) -> DecodeResult<(u32, Self)> {
        let type_id = self.read_type_id()?;
        match self.read_u8()? {
            0 => Ok((type_id, Self(&[]))),
            1 | 2 => Ok((type_id, Self(self.read_bytes()?))),
            _ => Err(DecodeError("a structure has an unknown encoding")),
        }
    }

    pub(super) fn skip_diagnostic_info(&mut self) -> DecodeResult<()> {
        loop {
            let mask = self.read_u8()?;
            self.read_slice((mask & 0x0F).count_ones() as usize * 4)?;
            if mask & 0x10 != 0 {
                self.read_bytes()?;
            }
            if mask & 0x20 != 0 {
                self.read_status()?;
            }
            if mask & 0x40 == 0 {
                return Ok(());
            }
        }
    }

    pub(crate) fn skip_diagnostic_infos(&mut self) -> DecodeResult<()> {
        (0..self.read_length()?).try_for_each(|_| self.skip_diagnostic_info())
    }

    pub(crate) fn skip_strings(&mut self) -> DecodeResult<()> {
        (0..self.read_length()?).try_for_each(|_| self.read_bytes().map(drop))
    }

    /// Returns the timestamp and the service result.
    pub(super) fn read_response_header(&mut self) -> DecodeResult<(Option<i64>, StatusCode)> {
        let time_ms = self.read_time_ms()?;
        // The request handle.
        self.read_u32()?;
        let status = self.read_status()?;
        self.skip_diagnostic_info()?;
        self.skip_strings()?;
        self.read_extension_object()?;
        Ok((time_ms, status))
    }
}
