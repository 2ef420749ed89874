//! Corrupts the format-2 fixture. Each four bytes of input are a file index, an offset and an XOR
//! mask, where a mask of 0 truncates the file.

#![no_main]

use std::fs;
use std::path::Path;

use tagferry::store::Store;

const FIXTURE: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/../src/store/tests/format-2/store"
);
const FILES: [&str; 6] = [
    "741d2f57.wal/db",
    "marks.a",
    "marks.b",
    "tip",
    "queues/out/000000000000-000000000050.pack",
    "queues/.dead-letters/000000000000-000000000001.pack",
];

libfuzzer_sys::fuzz_target!(|corruptions: &[u8]| {
    let mut files = FILES.map(|name| fs::read(Path::new(FIXTURE).join(name)).unwrap());
    for &[file, high, low, mask] in corruptions.as_chunks().0 {
        let bytes = &mut files[usize::from(file) % FILES.len()];
        let offset = usize::from(u16::from_be_bytes([high, low])) % bytes.len().max(1);
        match bytes.get_mut(offset) {
            Some(byte) if mask != 0 => *byte ^= mask,
            _ => bytes.truncate(offset),
        }
    }
    let directory = tempfile::tempdir().unwrap();
    for (name, bytes) in FILES.iter().zip(files) {
        let path = directory.path().join("store").join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }

    // The store opens, and its remaining records are unaltered and in order.
    let store = Store::open(directory.path()).unwrap();
    let numbers = store.queues().get("out").scan().flatten().map(|record| {
        let payload: serde_json::Value = serde_json::from_slice(&record.message.payload).unwrap();
        let n = payload["n"].as_u64().unwrap();
        assert_eq!(record.message.topic, format!("plant/{}", n / 4));
        assert_eq!(payload["unit"], "°C");
        n
    });
    assert!(numbers.is_sorted_by(|a, b| a < b));
});
