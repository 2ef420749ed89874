//! Malformed input to the decoders and to the chunk codec.

use opcua::crypto::SecurityPolicy;
use opcua::types::{
    BinaryEncodable, ContextOwned, Guid, LocalizedText, NodeId, QualifiedName, StatusCode, Variant,
};
use serde_json::json;

use super::chunk::ChunkCodec;
use super::response::{parse_abort, parse_response};
use super::{ChannelSecurity, KeyPair, Reader};
use crate::connectors::opcua::client::IdentityStore;
use crate::connectors::opcua::settings::ConnectionSettings;

/// Encodes with the library, as an independent implementation.
fn encode_value(variant: impl Into<Variant>) -> Vec<u8> {
    opcua::types::DataValue::new_now(variant).encode_to_vec(&ContextOwned::default().context())
}

fn describe_value(bytes: &[u8], mut available_bytes: usize) -> String {
    match Reader(bytes).read_data_value(&mut available_bytes) {
        Ok(value) => value
            .reading
            .map_or_else(|it| it.to_string(), |it| it.to_string()),
        Err(error) => error.0.to_owned(),
    }
}

fn list_encoded_values() -> Vec<(Vec<u8>, String)> {
    let guid = "72962b91-fa75-4ae6-8d28-b404dc7daf63";
    let nested = Variant::Variant(Box::new(Variant::from(-5_i8)));
    vec![
        (
            encode_value(guid.parse::<Guid>().unwrap()),
            json!(guid).to_string(),
        ),
        (
            encode_value(NodeId::new(300, "a")),
            r#""ns=300;s=a""#.into(),
        ),
        (
            encode_value(LocalizedText::new("de", "Tür")),
            r#""Tür""#.into(),
        ),
        (encode_value(QualifiedName::new(2, "b")), r#""b""#.into()),
        (
            encode_value(StatusCode::BadTimeout),
            r#""BadTimeout""#.into(),
        ),
        (
            encode_value(opcua::types::ByteString::from(vec![1, 2])),
            r#""AQI=""#.into(),
        ),
        (encode_value(vec![0.1_f32, f32::NAN]), "[0.1,null]".into()),
        (
            encode_value(vec!["a".to_owned(), String::new()]),
            r#"["a",""]"#.into(),
        ),
        (
            encode_value(vec![u64::MAX]),
            "[18446744073709551615]".into(),
        ),
        (encode_value(f64::INFINITY), "not_finite".into()),
        (encode_value(Variant::Empty), "invalid".into()),
        (encode_value(nested), "-5".into()),
    ]
}

#[test]
fn values_are_decoded_and_no_truncated_one_is() {
    for (bytes, expected) in list_encoded_values() {
        assert_eq!(describe_value(&bytes, 1000), expected);
        for length in 0..bytes.len() {
            assert!(
                Reader(&bytes[..length]).read_data_value(&mut 1000).is_err(),
                "{expected}"
            );
        }
    }
}

#[test]
fn lengths_and_nesting_are_bounded() {
    assert_eq!(
        describe_value(&encode_value(vec![0_u8; 100]), 1000),
        "too_large"
    );
    for (bytes, expected) in [
        // An array of Int32, and a structure in XML, each with a length of 2^31 - 1.
        (
            b"\x01\x86\xff\xff\xff\x7f".to_vec(),
            "a length exceeds the message",
        ),
        (
            b"\x01\x16\0\x01\x02\xff\xff\xff\x7f".to_vec(),
            "a length exceeds the message",
        ),
        (
            [&[1][..], &[24; 100_000]].concat(),
            "a value is nested too deeply",
        ),
        // A chain of inner DiagnosticInfo.
        (
            [&[1, 25][..], &[0x40; 1_000_000], &[0]].concat(),
            "unsupported_type",
        ),
        // A vendor's status code.
        (b"\x02\0\0\xff\x8f".to_vec(), "0x8FFF0000"),
    ] {
        assert_eq!(describe_value(&bytes, 1000), expected);
    }
}

#[test]
fn mutated_values_never_panic_or_exceed_their_budget() {
    let (mut rng, samples) = (fastrand::Rng::with_seed(18), list_encoded_values());
    for _ in 0..50_000 {
        let mut bytes = samples[rng.usize(..samples.len())].0.clone();
        for _ in 0..rng.usize(1..4) {
            let index = rng.usize(..bytes.len());
            bytes[index] = rng.u8(..) >> rng.u32(..8);
        }
        assert!(describe_value(&bytes, 400).len() <= 400);
        let _ = parse_response(bytes, 0);
    }
}

#[test]
fn an_aborted_response_never_has_the_status_of_its_request() {
    for status in [StatusCode::Good, StatusCode::BadNotWritable] {
        let error = parse_abort(Reader(&status.bits().to_le_bytes()));
        assert!(error.get_status().is_none(), "{error}");
    }
}

async fn create_keys() -> KeyPair {
    let directory = tempfile::tempdir().unwrap();
    let settings = ConnectionSettings::new("opc.tcp://127.0.0.1".parse().unwrap());
    let store = IdentityStore::new(directory.path(), "test");
    store.load_client_keys(&settings).await.unwrap()
}

#[tokio::test]
async fn only_an_intact_chunk_from_the_trusted_key_is_accepted() {
    let (client, server) = (create_keys().await, create_keys().await);
    let create_codec = |own: &KeyPair, peer: &KeyPair, nonces: [u8; 2]| {
        let mut codec = ChunkCodec::new(Some(ChannelSecurity {
            policy: SecurityPolicy::Basic256Sha256,
            is_encrypted: true,
            client: own.clone(),
            server: peer.certificate.clone(),
        }));
        codec.add_token((1, 1), &[nonces[0]; 32], &[nonces[1]; 32]);
        codec
    };
    let receiver = create_codec(&client, &server, [1, 2]);
    let sender = create_codec(&server, &client, [2, 1]);
    // It encrypts for the client, and signs with a key that is not the server's.
    let impostor = create_codec(&client, &client, [3, 1]);
    let mut unsecured = ChunkCodec::new(None);
    unsecured.add_token((1, 1), &[], &[]);
    for chunk_type in [*b"OPNF", *b"MSGF"] {
        let chunk = sender.seal_chunk(chunk_type, b"payload").unwrap();
        assert_eq!(receiver.open_chunk(&chunk).unwrap(), b"payload");
        for codec in [&impostor, &unsecured] {
            let chunk = codec.seal_chunk(chunk_type, b"payload").unwrap();
            assert!(receiver.open_chunk(&chunk).is_err());
        }
        for length in 0..chunk.len() {
            assert!(receiver.open_chunk(&chunk[..length]).is_err());
        }
        for index in (0..chunk.len()).step_by(chunk.len() / 16) {
            let mut chunk = chunk.clone();
            chunk[index] ^= 1;
            assert!(receiver.open_chunk(&chunk).is_err());
        }
    }
}
