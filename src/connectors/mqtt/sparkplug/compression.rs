//! Eclipse Tahu's compressed payload: an envelope whose `body` is another payload.

use flate2::{Compress, Compression, FlushCompress, Status};
use prost::Message as _;
use schemars::JsonSchema;
use serde::Deserialize;

use super::payload::Payload;

const COMPRESSED_UUID: &str = "SPBV1.0_COMPRESSED";
/// An upper bound on the encoder's window, hash tables and buffers.
const COMPRESSOR_BYTES: usize = 384 * 1024;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(super) enum PayloadCompression {
    #[default]
    None,
    Deflate,
}

impl PayloadCompression {
    pub(super) fn get_memory_bytes(self) -> usize {
        match self {
            Self::None => 0,
            Self::Deflate => COMPRESSOR_BYTES,
        }
    }
}

/// Reuses the encoder's memory for every message.
pub(super) struct PayloadCompressor(Compress);

impl PayloadCompressor {
    pub(super) fn new() -> Self {
        // What Tahu calls DEFLATE has a zlib header.
        Self(Compress::new(Compression::default(), true))
    }

    /// Returns the encoded envelope, unless it is no smaller than `encoded`. An envelope without
    /// the metric `algorithm` means DEFLATE.
    pub(super) fn compress_payload(&mut self, encoded: &[u8], seq: Option<u64>) -> Option<Vec<u8>> {
        let mut body = Vec::with_capacity(encoded.len());
        self.0.reset();
        let status = self
            .0
            .compress_vec(encoded, &mut body, FlushCompress::Finish);
        if status.ok()? != Status::StreamEnd {
            return None;
        }
        let envelope = Payload {
            seq,
            uuid: Some(COMPRESSED_UUID.to_owned()),
            body: Some(body),
            ..Payload::default()
        };
        (envelope.encoded_len() < encoded.len()).then(|| envelope.encode_to_vec())
    }
}
