//! Fuzzes the Modbus codec. The input is a line of JSON to encode, a line whose bytes are the
//! registers to decode, and a point's keys in TOML.

#![no_main]

use tagferry::connectors::modbus::codec::Codec;

fn fuzz_codec(input: &[u8]) -> Option<()> {
    let mut parts = input.splitn(3, |byte| *byte == b'\n');
    let (value, registers, keys) = (parts.next()?, parts.next()?, parts.next()?);
    let keys = format!("name = 'p'\naddress = 0\n{}", str::from_utf8(keys).ok()?);
    let codec = Codec::new(&toml::from_str(&keys).ok()?).ok()?;
    let mut words = registers
        .as_chunks()
        .0
        .iter()
        .copied()
        .cycle()
        .map(u16::from_be_bytes);
    let factor = Some(words.next()? % 32).map(|exponent| exponent.wrapping_sub(16));
    let words: Vec<_> = words.take(codec.register_count().into()).collect();
    if let Ok(value) = codec.decode(&words, factor) {
        serde_json::from_str::<serde_json::Value>(&value.to_string()).unwrap();
    }
    let encoded = codec.encode(&serde_json::from_slice(value).ok()?, factor);
    assert_eq!(encoded.ok()?.len(), words.len());
    Some(())
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    fuzz_codec(input);
});
