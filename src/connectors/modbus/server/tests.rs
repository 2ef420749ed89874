//! Tests of framing and of the limit on connections.

use std::time::Instant;

use bytes::BytesMut;
use tokio_util::codec::Decoder;

use super::clients::{Activity, ClientTable};
use super::frame::{Reply, RequestFrame, create_frame_decoder};

fn create_frame(pdu: &[u8]) -> RequestFrame {
    let header = [0x12, 0x34, 0, 0, 0, pdu.len() as u8 + 1, 9];
    let mut buffer = BytesMut::from(&[&header, pdu].concat()[..]);
    let frame = create_frame_decoder().decode(&mut buffer).unwrap().unwrap();
    assert!(buffer.is_empty());
    RequestFrame::new(frame).unwrap()
}

#[test]
fn no_request_panics_the_parser_or_the_encoder() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut valid_write_count = 0;
    for _ in 0..200_000 {
        let function = rng.choice([1, 3, 5, 6, 15, 16, 22, 23, 43, 0x83]).unwrap();
        let length = if rng.u8(..10) == 0 {
            rng.usize(..253)
        } else {
            rng.usize(..10)
        };
        let data = (0..length).map(|_| rng.choice([0, 0, 1, 2, 0x80, 0xff]).unwrap());
        let frame = create_frame(&Vec::from_iter([function].into_iter().chain(data)));
        let request = frame.parse_request();
        valid_write_count += usize::from(request.is_ok() && matches!(function, 15 | 16));
        let result = request.map(|_| Reply::Written);
        let response = frame.encode_response(result.map_err(|error| error.to_exception_code()));
        assert_eq!(usize::from(response[5]), response.len() - 6);
    }
    assert!(valid_write_count > 0);
}

#[test]
fn the_longest_frame_is_accepted_and_a_longer_one_is_an_error() {
    assert_eq!(create_frame(&[65; 253]).function_code(), 65);
    let mut header = BytesMut::from(&[0, 1, 0, 0, 0, 255][..]);
    assert!(create_frame_decoder().decode(&mut header).is_err());
}

#[test]
fn eviction_takes_an_idle_connection_of_the_host_with_the_most() {
    let mut table = ClientTable::default();
    // Returns the new client, and the host and port of the evicted one.
    let mut connect = |host: u8, port: u16| {
        let (client, evicted) = table.add_client(([192, 0, 2, host], port).into(), 4);
        assert!(evicted.iter().all(|it| it.eviction.is_cancelled()));
        (client, evicted.map(|it| it.address.to_string()))
    };
    let clients = [(1, 1), (2, 1), (2, 2), (2, 3)].map(|(host, port)| {
        let (client, evicted) = connect(host, port);
        assert_eq!(evicted, None);
        client
    });
    clients[1].activity.set(Activity::Busy);
    clients[2].activity.set(Activity::Idle(Instant::now()));
    for (host, port, expected) in [
        (3, 1, "192.0.2.2:3"),
        (4, 1, "192.0.2.2:2"),
        // A host that reconnects replaces its own connection, although another is older.
        (4, 2, "192.0.2.4:1"),
        (5, 1, "192.0.2.1:1"),
    ] {
        assert_eq!(connect(host, port).1.as_deref(), Some(expected));
    }
}
