//! Arbitrary bytes must never pass the signature verification of an OTA document.

#![no_main]

use tagferry::ota::Document;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(document) = Document::parse(bytes) {
        // Trust the document's own public key, so that verification reaches the signature check.
        let key = bytes.split(|byte| *byte == b' ').next().unwrap();
        assert!(
            document
                .verify(&[String::from_utf8_lossy(key).into()])
                .is_err()
        );
    }
});
