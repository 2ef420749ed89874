//! Streams rows from disk as a JSON Lines attachment.

use std::io;

use actix_web::HttpResponse;
use actix_web::http::header::ContentDisposition;
use actix_web::web::block;
use bytes::Bytes;
use serde::Serialize;

use super::message_json::{JSON_LINES, write_json_line};

const CHUNK_BYTES: usize = 64 * 1024;

/// Reads `rows` only as fast as the client receives them. An error aborts the response, so that
/// the client does not take it for complete.
pub(crate) fn stream_json_lines(
    file_stem: &str,
    rows: impl Iterator<Item = io::Result<impl Serialize>> + Send + 'static,
) -> HttpResponse {
    // Reads on the blocking thread, so that a slow disk delays no other request.
    let chunks = futures_util::stream::try_unfold(rows, async |mut rows| {
        let read = move || io::Result::Ok(read_chunk(&mut rows)?.map(|chunk| (chunk, rows)));
        block(read).await.map_err(io::Error::other)?
    });
    HttpResponse::Ok()
        .content_type(JSON_LINES)
        .insert_header(ContentDisposition::attachment(format!("{file_stem}.jsonl")))
        .streaming(chunks)
}

fn read_chunk(
    rows: &mut impl Iterator<Item = io::Result<impl Serialize>>,
) -> io::Result<Option<Bytes>> {
    let mut chunk = Vec::new();
    while chunk.len() < CHUNK_BYTES
        && let Some(row) = rows.next()
    {
        write_json_line(&mut chunk, &row?)?;
    }
    Ok((!chunk.is_empty()).then(|| chunk.into()))
}
