//! The bytes that publishers put around a payload's content: a byte order mark from .NET, or the
//! terminator and unused remainder of a C buffer.

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Returns `payload` without a leading byte order mark and trailing NUL bytes.
pub(crate) fn trim_text_padding(payload: &[u8]) -> &[u8] {
    trim_end(trim_byte_order_marks(payload), |byte| byte == 0)
}

/// Returns `payload` without a leading byte order mark, surrounding whitespace and trailing NUL
/// bytes. Around an object or an array it also removes other control characters (STX, ETX, SUB) and
/// 0xFF from erased flash. Next to a scalar those bytes indicate a binary payload, so they stay.
pub(crate) fn trim_json_padding(payload: &[u8]) -> &[u8] {
    let content = trim_byte_order_marks(payload.trim_ascii_start()).trim_ascii_start();
    let is_filler = |byte| matches!(byte, 0..=b' ' | 0xff);
    let start = content.iter().position(|byte| !is_filler(*byte));
    match trim_end(&content[start.unwrap_or(0)..], is_filler) {
        container @ ([b'{', .., b'}'] | [b'[', .., b']']) => container,
        _ => trim_end(content, |byte| byte == 0 || byte.is_ascii_whitespace()),
    }
}

fn trim_byte_order_marks(mut bytes: &[u8]) -> &[u8] {
    while let Some(rest) = bytes.strip_prefix(BYTE_ORDER_MARK) {
        bytes = rest;
    }
    bytes
}

fn trim_end(bytes: &[u8], is_padding: impl Fn(u8) -> bool) -> &[u8] {
    let last = bytes.iter().rposition(|byte| !is_padding(*byte));
    &bytes[..last.map_or(0, |last| last + 1)]
}
