//! Tests of addresses, codecs and read plans. `tests/gateway/s7` compares each type with Snap7.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value as Json, json};

use super::address::{AddressError, Operand};
use super::plan::GroupPlan;
use super::point::S7Point;
use super::settings::Tsap;
use crate::points::{BadQuality, DriverPoint, Layers, PointConfigError};

fn compile_point(keys: &str) -> Result<S7Point, PointConfigError> {
    let settings = toml::from_str(&format!("name = 'p'\n{}", keys.replace("; ", "\n"))).unwrap();
    S7Point::compile(&settings, Layers(&[]), Layers(&[]))
}

/// A point at byte 0 with the further `keys`.
fn compile_type(keys: &str) -> S7Point {
    compile_point(&format!("address = 'M0.0'; type = {keys}")).unwrap()
}

fn decode_hex(keys: &str, hex: &str) -> Result<Json, BadQuality> {
    let reading = compile_type(keys).codec.decode(&hex::decode(hex).unwrap());
    reading.map(|value| value.to_json())
}

#[test]
fn addresses_are_parsed_as_the_siemens_tools_write_them() {
    for (text, expected) in [
        ("%DB12.DBX6.2", "DB12.DBX6.2"),
        (" db1.dbd  4 ", "DB1.DBD4"),
        ("P#DB1.DBX10.0", "DB1.DBX10.0"),
        ("DBB3", "DBB3"),
        ("DBX 3.1", "DBX3.1"),
        ("E 0.7", "I0.7"),
        ("%IW64", "IW64"),
        ("AB4", "QB4"),
        ("MX1.0", "M1.0"),
        ("MD65532", "MD65532"),
        ("VW2", "DB1.DBW2"),
        ("V923.1", "DB1.DBX923.1"),
    ] {
        assert_eq!(text.parse::<Operand>().unwrap().to_string(), expected);
    }
    for (text, expected) in [
        ("", AddressError::Syntax),
        ("ü1", AddressError::Syntax),
        ("\"Tank\".level", AddressError::Syntax),
        ("DB1.0", AddressError::Syntax),
        ("MW+1", AddressError::Syntax),
        ("MW1 0", AddressError::Syntax),
        ("AI1", AddressError::Syntax),
        ("M1", AddressError::InvalidBit),
        ("DB1.DBX0.8", AddressError::InvalidBit),
        ("DB1.DBW0.1", AddressError::UnexpectedBit),
        ("DB0.DBW0", AddressError::OutOfRange),
        ("MB65536", AddressError::OutOfRange),
    ] {
        assert_eq!(text.parse::<Operand>(), Err(expected), "{text}");
    }
}

#[test]
fn a_tsap_is_two_hexadecimal_bytes() {
    let parse = |text: &str| Tsap::try_from(text.to_owned()).map(|tsap| format!("{tsap:x?}"));
    for text in ["10.0a", "100A", "0x100a"] {
        assert_eq!(parse(text).unwrap(), "Tsap(100a)");
    }
    assert!(
        ["1.00", "100.a", "200", "10.0g"]
            .iter()
            .all(|text| parse(text).is_err())
    );
}

#[test]
fn ambiguous_or_ineffective_settings_are_rejected_at_their_key() {
    for (keys, expected_key, expected_text) in [
        ("address = 'MW0'; type = 'f32'", "address", "4 bytes"),
        ("address = 'MD0'; type = 'Int'", "address", "2 bytes"),
        ("address = 'M0.1'; type = 'u8'", "address", "bits 1 to 7"),
        ("address = 'MB0'; type = 'bool'", "address", "bit address"),
        ("address = 'MD65533'; type = 'u32'", "address", "65535"),
        ("address = 'DBW0'; type = 'u16'", "address", "`db`"),
        ("address = 'MW0'", "type", "`i16` for an Int"),
        ("address = 'DB1.DBD0'", "type", "`f32` for a Real"),
        ("address = 'MB0'; type = 'string'", "length", "1 to 254"),
        ("address = 'MB0'; length = 4", "length", "requires"),
        ("address = 'M0.0'; scale = 2", "type", "numeric"),
        ("address = 'MB0'; divisor = 0", "divisor", "cannot be 0"),
        ("address = 'MB0'; invalid = [256]", "invalid", "256"),
        ("address = 'MB0'; labels.256 = 'a'", "labels", "256"),
        (
            "address = 'MB0'; labels.1 = 'a'; scale = 2",
            "labels",
            "no scaling",
        ),
        (
            "address = 'MB0'; write.read_modify_write = true",
            "write",
            "bool",
        ),
        (
            "address = 'MB0'; write = { repeat = '1s', fallback = 256 }",
            "write",
            "256",
        ),
    ] {
        let error = compile_point(keys).err().expect(keys);
        assert_eq!(error.key(), expected_key, "{keys}");
        assert!(error.to_string().contains(expected_text), "{keys}: {error}");
    }
}

#[test]
fn values_and_their_bytes_convert_in_both_directions() {
    for (keys, hex, value) in [
        ("'s5time'", "0999", json!(9990)),
        ("'s5time'", "2127", json!(127_000)),
        ("'date'", "ff62", json!("2168-12-31")),
        ("'DT'", "9912312359599996", json!("1999-12-31T23:59:59.999")),
        ("'Int'; scale = 10; divisor = 27648", "3600", json!(5)),
        ("'u8'; labels.2 = 'auto'", "02", json!("auto")),
        ("'bool'; labels.1 = 'on'", "01", json!("on")),
        ("'string'; length = 4", "040280e4", json!("€ä")),
        ("'wstring'; length = 3", "00030002d83dde00", json!("😀")),
        ("'char'; length = 3", "412020", json!("A")),
    ] {
        assert_eq!(decode_hex(keys, hex), Ok(value.clone()), "{keys}");
        let bytes = compile_type(keys).codec.encode(&value).unwrap();
        assert_eq!(hex::encode(bytes), hex, "{keys}");
    }
}

#[test]
fn bytes_that_the_type_does_not_allow_are_bad() {
    assert_eq!(decode_hex("'f32'", "7fc00000"), Err(BadQuality::NotFinite));
    for (keys, hex) in [
        ("'i16'; invalid = [0x8000]", "8000"),
        ("'i16'; invalid = [32767, -32768]; scale = 2", "8000"),
        ("'f32'; invalid = [-1]", "bf800000"),
        ("'s5time'", "00a0"),
        ("'date'", "ff63"),
        ("'tod'", "05265c00"),
        ("'dt'", "0000000000000000"),
        ("'dtl'", "07eb021e0100000000000000"),
        ("'ldt'", "8000000000000000"),
        ("'string'; length = 2", "01024142"),
        ("'string'; length = 2", "09034142"),
        ("'wstring'; length = 1", "00010001d83d"),
    ] {
        assert_eq!(decode_hex(keys, hex), Err(BadQuality::Invalid), "{keys}");
    }
}

#[test]
fn a_value_that_does_not_fit_is_refused() {
    for (keys, value, expected) in [
        ("'i8'", json!(128), "cannot hold 128"),
        ("'u16'", json!("1"), "takes a number"),
        ("'f32'", json!(1e39), "cannot hold"),
        ("'bool'", json!(2), "true or false"),
        ("'s5time'", json!(-10), "cannot hold"),
        ("'s5time'", json!(10_000_000), "cannot hold"),
        ("'u8'; write.max = 9.7", json!(9.6), "once rounded"),
        ("'u8'; labels.9 = 'a'; write.max = 8", json!("a"), "above 8"),
        ("'string'; length = 2", json!("abc"), "at most 2"),
        ("'string'; length = 9", json!("Ж"), "windows-1252"),
        ("'dt'", json!("2090-01-01T00:00:00"), "range"),
        ("'dtl'", json!("2027-01-01T00:00:00Z"), "time zone"),
    ] {
        let error = compile_type(keys).codec.encode(&value).unwrap_err();
        assert!(error.to_string().contains(expected), "{keys}: {error}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), ..ProptestConfig::default() })]

    #[test]
    fn any_bytes_decode_without_a_panic_to_a_value_that_can_be_written(
        bytes in prop::collection::vec(prop_oneof![0..4u8, 0..0x30u8, any::<u8>()], 12),
    ) {
        for keys in [
            "'i8'", "'u16'", "'time'", "'i64'", "'u64'", "'f32'", "'f64'", "'s5time'", "'date'",
            "'tod'", "'dt'", "'dtl'", "'ldt'", "'char'; length = 5", "'string'; length = 3",
            "'wstring'; length = 3",
        ] {
            let point = compile_type(keys);
            let reading = point.codec.decode(&bytes[..point.range.size.into()]);
            if let Ok(value) = reading.map(|value| value.to_json())
                && !value.as_str().is_some_and(|text| text.contains('\0'))
            {
                let written = point.codec.decode(&point.codec.encode(&value).unwrap());
                prop_assert_eq!(written.map(|value| value.to_json()), Ok(value), "{}", keys);
            }
        }
    }

    #[test]
    fn each_point_is_in_one_block_that_covers_it_before_and_after_splits(
        addresses in prop::collection::vec((1..3u16, 0..300u16, 1..120u16), 1..40),
        max_gap in 0..40u16,
        splits: Vec<prop::sample::Index>,
    ) {
        let points: Vec<_> = addresses.iter().map(|(number, offset, length)| {
            let keys = format!("address = 'DB{number}.DBB{offset}'; type = 'char'; length = {length}");
            compile_point(&keys).unwrap()
        }).collect();
        let all_indexes: Vec<_> = (0..points.len()).collect();
        let mut plan = GroupPlan::new(&points, &all_indexes, 100, max_gap);
        for split in splits.iter().take(5) {
            plan.split_block(split.index(plan.blocks.len()), &points);
        }
        let mut covered_indexes = Vec::new();
        for (block_index, block) in plan.blocks.iter().enumerate() {
            let indexes = plan.get_point_indexes(block_index);
            prop_assert!(block.range.size <= 100 || indexes.len() == 1);
            for &index in indexes {
                let range = points[index].range;
                prop_assert_eq!(range.area, block.range.area);
                prop_assert!(block.range.start <= range.start && range.end() <= block.range.end());
                covered_indexes.push(index);
            }
        }
        covered_indexes.sort_unstable();
        prop_assert_eq!(covered_indexes, all_indexes);
    }
}
