//! The server text that the connector parses itself: an error line, and a stored header block.

#![no_main]

use tagferry::connectors::nats::{PermissionViolation, parse_stored_headers};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let text = String::from_utf8_lossy(bytes);
    PermissionViolation::parse(&text);
    for (name, value) in parse_stored_headers(bytes).iter() {
        assert!(!name.contains([':', '\n']) && !value.contains('\n'));
    }
});
