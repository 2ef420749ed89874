//! The secure channel: requests and responses of bounded size, and the renewal of its keys.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use opcua::types::{
    BinaryEncodable, CloseSecureChannelRequest, ContextOwned, DateTime, DecodingOptions,
    MessageInfo, MessageSecurityMode, NamespaceMap, NodeId, ObjectId, OpenSecureChannelRequest,
    RequestHeader, SecurityTokenRequestType, StatusCode, TypeLoaderCollection,
};

use super::chunk::{ChunkCodec, OPEN_TYPE, SYMMETRIC_OVERHEAD_BYTES};
use super::reader::Reader;
use super::response::{Response, parse_abort, parse_response};
use super::security::ChannelSecurity;
use super::transport::Transport;
use crate::connectors::opcua::error::ClientError;
use crate::connectors::opcua::settings::ConnectionSettings;
use crate::points::SourceClock;
use crate::util::clock;

const TOKEN_LIFETIME_MS: u32 = 3_600_000;
const MIN_TOKEN_LIFETIME_MS: u32 = 1000;
/// The id of a response's binary encoding is that of its request plus this.
const RESPONSE_TYPE_OFFSET: u32 = 3;
/// A sequence number wraps from within this of the maximum to below it.
const SEQUENCE_WRAP_MARGIN: u32 = 1024;

/// A request that has been sent.
struct PendingRequest {
    id: u32,
    response_type_id: u32,
    is_deferred: bool,
    sent_at: Instant,
    /// The chunks so far. `None` once they exceed the size limit.
    body: Option<Vec<u8>>,
}

pub(crate) struct Channel {
    transport: Transport,
    codec: ChunkCodec,
    context: ContextOwned,
    pub authentication_token: NodeId,
    max_response_bytes: usize,
    last_request_id: u32,
    last_sent_sequence: u32,
    last_received_sequence: Option<u32>,
    pending_requests: Vec<PendingRequest>,
    deferred_results: VecDeque<Result<Response, ClientError>>,
    pub renewal_due_at: Instant,
    pub last_response_at: Instant,
    pub server_clock: SourceClock,
}

impl Channel {
    pub(crate) async fn open(
        settings: &ConnectionSettings,
        security: Option<ChannelSecurity>,
    ) -> Result<Self, ClientError> {
        // The default context would link a decoder for every standard type.
        let loaders = TypeLoaderCollection::new_empty();
        let mut channel = Self {
            transport: Transport::connect(settings).await?,
            codec: ChunkCodec::new(security),
            context: ContextOwned::new(NamespaceMap::new(), loaders, DecodingOptions::default()),
            authentication_token: NodeId::null(),
            max_response_bytes: settings.max_response.as_usize(),
            last_request_id: 0,
            last_sent_sequence: 0,
            last_received_sequence: None,
            pending_requests: Vec::new(),
            deferred_results: VecDeque::new(),
            renewal_due_at: Instant::now(),
            last_response_at: Instant::now(),
            server_clock: SourceClock::new(settings.max_clock_offset.0),
        };
        channel
            .request_token(SecurityTokenRequestType::Issue)
            .await?;
        Ok(channel)
    }

    pub(crate) fn security(&self) -> Option<&ChannelSecurity> {
        self.codec.security.as_ref()
    }

    /// The present time, with the offset that is subtracted from the server's timestamps.
    pub(crate) fn estimate_server_time_ms(&self) -> i64 {
        clock::now().wall_ms + self.server_clock.offset_ms()
    }

    /// Applies the limit that a session states. Zero means none.
    pub(crate) fn limit_request_size(&mut self, max_bytes: usize) {
        if max_bytes > 0 {
            self.transport.max_request_bytes = self.transport.max_request_bytes.min(max_bytes);
        }
    }

    pub(crate) fn create_header(&self) -> RequestHeader {
        RequestHeader {
            authentication_token: self.authentication_token.clone(),
            timestamp: DateTime::now(),
            request_handle: self.last_request_id.wrapping_add(1),
            ..RequestHeader::default()
        }
    }

    pub(crate) async fn renew_token(&mut self) -> Result<(), ClientError> {
        self.request_token(SecurityTokenRequestType::Renew).await
    }

    async fn request_token(&mut self, kind: SecurityTokenRequestType) -> Result<(), ClientError> {
        let request = OpenSecureChannelRequest {
            request_header: RequestHeader {
                authentication_token: NodeId::null(),
                ..self.create_header()
            },
            client_protocol_version: 0,
            request_type: kind,
            security_mode: match self.security() {
                Some(security) if security.is_encrypted => MessageSecurityMode::SignAndEncrypt,
                Some(_) => MessageSecurityMode::Sign,
                None => MessageSecurityMode::None,
            },
            client_nonce: self.codec.get_policy().random_nonce(),
            requested_lifetime: TOKEN_LIFETIME_MS,
        };
        let response = self.call(&request).await?;
        let mut reader = response.read_body();
        // The protocol version.
        reader.read_u32()?;
        let ids = (reader.read_u32()?, reader.read_u32()?);
        reader.read_time_ms()?;
        let lifetime_ms = reader.read_u32()?;
        let (client_nonce, server_nonce) = (request.client_nonce.as_ref(), reader.read_bytes()?);
        if self.security().is_some() && server_nonce.len() != client_nonce.len() {
            return Err(ClientError::Protocol("its nonce has the wrong length"));
        }
        self.codec.add_token(ids, client_nonce, server_nonce);
        let lifetime_ms = lifetime_ms.clamp(MIN_TOKEN_LIFETIME_MS, TOKEN_LIFETIME_MS);
        self.renewal_due_at = Instant::now() + Duration::from_millis(lifetime_ms.into()) * 3 / 4;
        Ok(())
    }

    /// The server sends no response, and a failure to send changes nothing.
    pub(crate) async fn close(&mut self) {
        let request_header = self.create_header();
        let message = self.encode_request(&CloseSecureChannelRequest { request_header });
        let _ = self.send_message(message, false).await;
    }

    /// Sends `request` and waits for its response. After a timeout the channel must be dropped.
    pub(crate) fn call<R: BinaryEncodable + MessageInfo>(
        &mut self,
        request: &R,
    ) -> impl Future<Output = Result<Response, ClientError>> + use<'_, R> {
        self.exchange_message(self.encode_request(request))
    }

    /// Sends a request whose result [`Self::take_deferred_result`] returns later.
    pub(crate) async fn send_deferred(
        &mut self,
        request: &(impl BinaryEncodable + MessageInfo),
    ) -> Result<(), ClientError> {
        self.send_message(self.encode_request(request), true).await
    }

    /// The deferred requests whose results have not been taken.
    pub(crate) fn count_deferred(&self) -> usize {
        let pending_requests = self.pending_requests.iter();
        self.deferred_results.len() + pending_requests.filter(|it| it.is_deferred).count()
    }

    pub(crate) fn has_deferred_result(&self) -> bool {
        !self.deferred_results.is_empty()
    }

    pub(crate) fn take_deferred_result(&mut self) -> Option<Result<Response, ClientError>> {
        self.deferred_results.pop_front()
    }

    /// Receives one chunk while no call is in progress. It is cancellation-safe.
    pub(crate) async fn receive_deferred(&mut self) -> Result<(), ClientError> {
        self.receive_chunk().await.map(drop)
    }

    fn encode_request(&self, request: &(impl BinaryEncodable + MessageInfo)) -> (u32, Vec<u8>) {
        let (type_id, context) = (MessageInfo::type_id(request) as u32, self.context.context());
        let mut body = NodeId::new(0, type_id).encode_to_vec(&context);
        body.extend(request.encode_to_vec(&context));
        (type_id, body)
    }

    async fn exchange_message(&mut self, message: (u32, Vec<u8>)) -> Result<Response, ClientError> {
        self.send_message(message, false).await?;
        let timeout = self.transport.timeout;
        let receive_result = async {
            loop {
                if let Some(result) = self.receive_chunk().await? {
                    return result;
                }
            }
        };
        let result = tokio::time::timeout(timeout.0, receive_result).await;
        result.map_err(|_| ClientError::Timeout(timeout))?
    }

    async fn send_message(
        &mut self,
        (type_id, body): (u32, Vec<u8>),
        is_deferred: bool,
    ) -> Result<(), ClientError> {
        let parts = body.chunks(self.transport.max_send_frame_bytes - SYMMETRIC_OVERHEAD_BYTES);
        let part_count = parts.len();
        if body.len() > self.transport.max_request_bytes
            || part_count > self.transport.max_request_chunk_count
        {
            return Err(ClientError::Status(StatusCode::BadRequestTooLarge));
        }
        let ([a, b, c], sent_at) = (get_message_type(type_id), Instant::now());
        self.last_request_id = self.last_request_id.wrapping_add(1).max(1);
        for (index, part) in parts.enumerate() {
            self.last_sent_sequence = match self.last_sent_sequence {
                last if last > u32::MAX - SEQUENCE_WRAP_MARGIN => 1,
                last => last + 1,
            };
            let ids = [self.last_sent_sequence, self.last_request_id].map(u32::to_le_bytes);
            let chunk_type = if index + 1 == part_count { b'F' } else { b'C' };
            let payload = [ids.as_flattened(), part].concat();
            let chunk = self.codec.seal_chunk([a, b, c, chunk_type], &payload);
            let chunk = chunk.map_err(|error| {
                ClientError::Local(format!("cannot encrypt a request: {error}"))
            })?;
            self.transport.write_frame(&chunk).await?;
        }
        self.pending_requests.push(PendingRequest {
            id: self.last_request_id,
            response_type_id: type_id + RESPONSE_TYPE_OFFSET,
            is_deferred,
            sent_at,
            body: Some(Vec::new()),
        });
        Ok(())
    }

    /// Returns the result of the call that the chunk completes, if any. The outer error is fatal.
    async fn receive_chunk(
        &mut self,
    ) -> Result<Option<Result<Response, ClientError>>, ClientError> {
        let frame = self.transport.read_frame().await?;
        let payload = self.codec.open_chunk(&frame)?;
        let mut reader = Reader(&payload);
        let (Ok(sequence), Ok(request_id)) = (reader.read_u32(), reader.read_u32()) else {
            return Err(ClientError::Protocol("a chunk has no sequence header"));
        };
        let is_next = |last: u32| {
            sequence == last.wrapping_add(1)
                || (last >= u32::MAX - SEQUENCE_WRAP_MARGIN && sequence < SEQUENCE_WRAP_MARGIN)
        };
        if !self
            .last_received_sequence
            .replace(sequence)
            .is_none_or(is_next)
        {
            return Err(ClientError::Protocol("a chunk is missing or repeated"));
        }
        let is_match = |request: &PendingRequest| {
            let request_type_id = request.response_type_id - RESPONSE_TYPE_OFFSET;
            request.id == request_id && frame.starts_with(&get_message_type(request_type_id))
        };
        let index = self.pending_requests.iter().position(is_match);
        let index = index.ok_or(ClientError::Protocol("a response matches no request"))?;
        // An oversize response is read to its end and discarded, so that the channel survives it.
        let body = &mut self.pending_requests[index].body;
        body.take_if(|body| body.len() + reader.0.len() > self.max_response_bytes);
        if let Some(body) = body {
            body.reserve_exact(reader.0.len());
            body.extend(reader.0);
        }
        if frame[3] == b'C' {
            return Ok(None);
        }
        let request = self.pending_requests.swap_remove(index);
        let result = match (frame[3], request.body) {
            (b'F', Some(body)) => parse_response(body, request.response_type_id),
            (b'F', None) => Err(ClientError::Status(StatusCode::BadResponseTooLarge)),
            (b'A', _) => Err(parse_abort(reader)),
            _ => return Err(ClientError::Protocol("a chunk has an unknown type")),
        };
        self.last_response_at = Instant::now();
        if let Some(time_ms) = result.as_ref().ok().and_then(|response| response.time_ms) {
            (self.server_clock).record_response(time_ms, clock::now(), request.sent_at.elapsed());
        }
        if !request.is_deferred {
            return Ok(Some(result));
        }
        self.deferred_results.push_back(result);
        Ok(None)
    }
}

fn get_message_type(request_type_id: u32) -> [u8; 3] {
    const OPEN: u32 = ObjectId::OpenSecureChannelRequest_Encoding_DefaultBinary as u32;
    const CLOSE: u32 = ObjectId::CloseSecureChannelRequest_Encoding_DefaultBinary as u32;
    match request_type_id {
        OPEN => OPEN_TYPE,
        CLOSE => *b"CLO",
        _ => *b"MSG",
    }
}
