//! One HTTP/1.1 connection. It follows no redirects, and its caller sets timeouts.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::task::AbortOnDropHandle;
use url::Position;

pub(crate) use hyper::{Method, Request, Response, header};

use crate::model::Address;
use crate::net::{self, ClientTls, ProxySettings, Stream, Target};

/// Also the size limit of a response's header section.
pub(super) const BUFFER_BYTES: usize = 64 << 10;

/// Dropping it closes the connection, and so ends a body that is still being read.
pub(crate) struct Client {
    sender: http1::SendRequest<Full<Bytes>>,
    host: header::HeaderValue,
    _connection: AbortOnDropHandle<hyper::Result<()>>,
}

impl Client {
    /// `tls` applies if the address is `https`.
    pub(crate) async fn connect(
        address: &Address,
        tls: Option<&ClientTls>,
        proxy: ProxySettings<'_>,
    ) -> io::Result<Self> {
        let tls = (address.scheme() == Some("https")).then(|| tls.cloned().unwrap_or_default());
        let target = Target {
            proxy,
            tls: tls
                .map(|tls| tls.build_client(address.host()))
                .transpose()?,
            ..Target::new(address, 80)
        };
        let stream = target.connect().await?.stream;
        Self::from_stream(stream, get_authority(address)).await
    }

    /// Uses a stream that the caller opened; `host` is the value of the `Host` header.
    pub(crate) async fn from_stream(stream: Box<dyn Stream>, host: &str) -> io::Result<Self> {
        let (sender, connection) = http1::Builder::new()
            .max_buf_size(BUFFER_BYTES)
            // Otherwise hyper copies each body into a buffer that never shrinks.
            .writev(true)
            .title_case_headers(true)
            .handshake(TokioIo::new(IgnoreWriteErrors(stream)))
            .await
            .map_err(to_io_error)?;
        Ok(Self {
            sender,
            host: host.parse().map_err(io::Error::other)?,
            _connection: AbortOnDropHandle::new(tokio::spawn(connection)),
        })
    }

    /// The request's URI is a path and query. Read the body to its end before the next request.
    pub(crate) async fn send(&mut self, request: Request<Bytes>) -> io::Result<Response<Body>> {
        let mut request = request.map(Full::new);
        request
            .headers_mut()
            .insert(header::HOST, self.host.clone());
        self.sender.ready().await.map_err(to_io_error)?;
        let response = self
            .sender
            .send_request(request)
            .await
            .map_err(to_io_error)?;
        Ok(response.map(Body))
    }
}

/// The host and port as written: the only part of a webhook's URL that is never a secret.
pub(super) fn get_authority(address: &Address) -> &str {
    &address.url()[Position::BeforeHost..Position::AfterPort]
}

/// Adds the cause, which hyper's own message, such as "connection error", omits.
fn to_io_error(error: hyper::Error) -> io::Error {
    match (
        net::find_tls_error(&error),
        std::error::Error::source(&error),
    ) {
        (Some(cause), _) => io::Error::other(cause.clone()),
        (None, Some(cause)) => io::Error::other(format!("{error}: {cause}")),
        (None, None) => io::Error::other(error),
    }
}

/// A response's body, read as it arrives.
pub(crate) struct Body(Incoming);

impl Body {
    /// `None` at the end.
    pub(crate) async fn next_chunk(&mut self) -> io::Result<Option<Bytes>> {
        while let Some(frame) = self.0.frame().await {
            if let Ok(data) = frame.map_err(to_io_error)?.into_data() {
                return Ok(Some(data));
            }
        }
        Ok(None)
    }

    /// Appends the rest to `bytes`, and fails once that holds more than `limit`.
    pub(crate) async fn read_into(&mut self, bytes: &mut Vec<u8>, limit: usize) -> io::Result<()> {
        while let Some(chunk) = self.next_chunk().await? {
            bytes.extend_from_slice(&chunk);
            if bytes.len() > limit {
                return Err(io::Error::other(format!(
                    "the response body is over the limit of {limit} bytes"
                )));
            }
        }
        Ok(())
    }
}

/// Ignores write errors on a closed connection, which the read side then reports.
///
/// A server may respond with 413 and close while the request is still being written. If the write
/// error hid that response, the event would be resent forever.
struct IgnoreWriteErrors(Box<dyn Stream>);

fn ignore_closed_connection<T>(polled: Poll<io::Result<T>>, fallback: T) -> Poll<io::Result<T>> {
    use io::ErrorKind::{BrokenPipe, ConnectionReset};
    polled.map(|result| match result {
        Err(error) if matches!(error.kind(), BrokenPipe | ConnectionReset) => Ok(fallback),
        result => result,
    })
}

impl AsyncRead for IgnoreWriteErrors {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buffer)
    }
}

impl AsyncWrite for IgnoreWriteErrors {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        ignore_closed_connection(Pin::new(&mut self.0).poll_write(cx, bytes), bytes.len())
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let total_bytes = slices.iter().map(|slice| slice.len()).sum();
        ignore_closed_connection(
            Pin::new(&mut self.0).poll_write_vectored(cx, slices),
            total_bytes,
        )
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ignore_closed_connection(Pin::new(&mut self.0).poll_flush(cx), ())
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}
