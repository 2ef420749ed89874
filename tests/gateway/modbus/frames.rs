//! Tests of the bus client without a gateway, using frames from the specification and from vendor
//! manuals.

use std::assert_matches;

use tagferry::connectors::modbus::bus::{Bus, BusError, BusSettings};
use tagferry::connectors::modbus::point::RegisterTable;
use tagferry::model::ConfigDuration;

use super::decode_hex;
use super::mock_slave::{Action, Framing, MockSlave, Request};
use crate::support::TEST_TIMEOUT;

async fn open_bus(slave: &MockSlave, timeout: ConfigDuration) -> Bus {
    let settings = BusSettings {
        timeout,
        ..BusSettings::new(slave.url().parse().unwrap())
    };
    Bus::open(&settings).await.unwrap()
}

fn find_recorded_reply(exchanges: &[(&str, &str)], request: &[u8]) -> Vec<u8> {
    let (_, reply) = exchanges
        .iter()
        .find(|(recorded_request, _)| decode_hex(recorded_request) == request)
        .unwrap();
    decode_hex(reply)
}

fn format_bits(bits: Vec<u16>) -> String {
    bits.iter().map(u16::to_string).collect()
}

#[tokio::test]
async fn specification_frames_encode_and_decode_over_tcp() {
    fn build_reply(request: &Request, _: Vec<u8>) -> Vec<u8> {
        let exchanges = [
            ("0000 0006 01 01 0013 0013", "0000 0006 01 01 03 CD 6B 05"),
            ("0000 0006 01 02 00C4 0016", "0000 0006 01 02 03 AC DB 35"),
            (
                "0000 0006 01 03 006B 0003",
                "0000 0009 01 03 06 022B 0000 0064",
            ),
            ("0000 0006 01 04 0008 0001", "0000 0005 01 04 02 000A"),
            ("0000 0006 01 01 04A1 0001", "0000 0003 01 81 02"),
            ("0000 0006 FF 03 0004 0001", "0000 0003 FF 83 80"),
            ("0000 0006 01 03 0000 0002", "0000 0005 01 03 02 0001"),
            ("0000 0006 01 03 0001 0001", "0000 0005 02 03 02 0001"),
            ("0000 0006 01 03 0002 0001", "0000 0005 01 03 04 0001"),
        ];
        [
            &request.frame[..2],
            &find_recorded_reply(&exchanges, &request.frame[2..]),
        ]
        .concat()
    }
    let slave = MockSlave::start(Framing::Tcp, |_| Action::ModifyReply(build_reply));
    let mut bus = open_bus(&slave, ConfigDuration::from_secs(60)).await;
    // The replies have too few registers, the wrong unit, and a byte count that exceeds the frame.
    for (address, count) in [(0, 2), (1, 1), (2, 1)] {
        let read = bus.read(1, RegisterTable::Holding, address, count).await;
        assert_matches!(read, Err(BusError::Garbled));
    }
    assert_eq!(
        format_bits(bus.read(1, RegisterTable::Coil, 0x13, 19).await.unwrap()),
        "1011001111010110101"
    );
    assert_eq!(
        format_bits(
            bus.read(1, RegisterTable::Discrete, 0xc4, 22)
                .await
                .unwrap()
        ),
        "0011010111011011101011"
    );
    assert_eq!(
        bus.read(1, RegisterTable::Holding, 0x6b, 3).await.unwrap(),
        [555, 0, 100]
    );
    assert_eq!(bus.read(1, RegisterTable::Input, 8, 1).await.unwrap(), [10]);
    assert_matches!(
        bus.read(1, RegisterTable::Coil, 0x4a1, 1).await,
        Err(BusError::Exception(2))
    );
    assert_matches!(
        bus.read(255, RegisterTable::Holding, 4, 1).await,
        Err(BusError::Exception(0x80))
    );
    for (address, count) in [(0, 0), (0, 126), (65_535, 2)] {
        let read = bus.read(1, RegisterTable::Holding, address, count).await;
        assert_matches!(read, Err(BusError::OutOfRange));
    }
    assert_eq!(slave.connection_times().len(), 1);
}

#[tokio::test]
async fn vendor_manual_frames_encode_and_decode_over_rtu() {
    fn build_reply(request: &Request, _: Vec<u8>) -> Vec<u8> {
        let exchanges = [
            ("01 04 0000 0002 71CB", "01 04 04 4366 3334 1B38"),
            ("01 03 000C 0002 0408", "01 03 04 42C8 0000 6FB5"),
            ("01 03 0000 0001 840A", "01 83 02 C0F1"),
            ("11 03 006B 0003 7687", "11 03 06 AE41 5652 4340 49AD"),
        ];
        find_recorded_reply(&exchanges, &request.frame)
    }
    let mut bus = open_bus(
        &MockSlave::start(Framing::Rtu, |_| Action::ModifyReply(build_reply)),
        ConfigDuration::from_secs(60),
    )
    .await;
    assert_eq!(
        bus.read(1, RegisterTable::Input, 0, 2).await.unwrap(),
        [0x4366, 0x3334]
    );
    assert_eq!(
        bus.read(1, RegisterTable::Holding, 12, 2).await.unwrap(),
        [0x42c8, 0]
    );
    assert_matches!(
        bus.read(1, RegisterTable::Holding, 0, 1).await,
        Err(BusError::Exception(2))
    );
    assert_eq!(
        bus.read(17, RegisterTable::Holding, 0x6b, 3).await.unwrap(),
        [0xae41, 0x5652, 0x4340]
    );
}

/// Each register holds its own address, which exposes a reply that is matched to the wrong request.
async fn assert_replies_match_requests(framing: Framing, seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let slave = MockSlave::start(framing, move |_| match random.u8(..12) {
        0..=2 => Action::DelayReply,
        3 => Action::DropReply,
        4 => Action::ModifyReply(|_, reply| reply[..reply.len() - 2].to_vec()),
        5 => Action::ModifyReply(|_, reply| [b"\0\xffping", &reply[..]].concat()),
        _ => Action::Reply,
    });
    let mut bus = open_bus(&slave, ConfigDuration::from_millis(15)).await;
    let mut random = fastrand::Rng::with_seed(seed);
    let mut answered = 0;
    while answered < 100 {
        let (unit, address, count) = (random.u8(1..3), random.u16(..9000), random.u16(1..4));
        if let Ok(words) = bus.read(unit, RegisterTable::Holding, address, count).await {
            assert_eq!(words, Vec::from_iter(address..address + count));
            answered += 1;
        }
    }
    assert_eq!(slave.connection_times().len(), 1);
}

async fn open_with_short_window(slave: &MockSlave) -> Bus {
    let settings = BusSettings {
        timeout: ConfigDuration::from_millis(20),
        late_reply_window: ConfigDuration::from_millis(500),
        ..BusSettings::new(slave.url().parse().unwrap())
    };
    Bus::open(&settings).await.unwrap()
}

#[tokio::test]
async fn always_late_replies_are_rejected_even_after_the_window() {
    let mut bus =
        open_with_short_window(&MockSlave::start(Framing::Rtu, |_| Action::DelayReply)).await;
    for address in 0..60 {
        let read = bus
            .read(1, RegisterTable::Holding, address * 10, 1 + address / 2 % 2)
            .await;
        assert!(read.is_err(), "{read:?}");
    }
}

#[tokio::test]
async fn a_unit_that_ignores_markers_is_read_again_after_the_window() {
    let ignore_markers = |request: &Request| match request.index > 0 && request.count() == 2 {
        true => Action::Reply,
        false => Action::DropReply,
    };
    let mut bus = open_with_short_window(&MockSlave::start(Framing::Rtu, ignore_markers)).await;
    let answered = async { while bus.read(1, RegisterTable::Holding, 0, 2).await.is_err() {} };
    tokio::time::timeout(TEST_TIMEOUT, answered).await.unwrap();
}

#[tokio::test]
async fn a_late_exception_does_not_desynchronize_rtu() {
    let slave = MockSlave::start(Framing::Rtu, |request| match request.index {
        0 => Action::DropReply,
        1 => Action::ModifyReply(|_, _| decode_hex("01 83 02 C0F1")),
        // Prepends the reply to the previous request, which the late exception delayed.
        2 => {
            Action::ModifyReply(|_, reply| [decode_hex("01 03 04 42C8 0000 6FB5"), reply].concat())
        }
        _ => Action::Reply,
    });
    let mut bus = open_bus(&slave, ConfigDuration::from_millis(500)).await;
    assert!(bus.read(1, RegisterTable::Holding, 12, 10).await.is_err());
    assert_eq!(
        bus.read(1, RegisterTable::Holding, 50, 2).await.unwrap(),
        [50, 51]
    );
}

#[tokio::test]
async fn late_lost_and_truncated_replies_are_never_mismatched_on_tcp() {
    assert_replies_match_requests(Framing::Tcp, 1).await;
}

#[tokio::test]
async fn late_lost_and_truncated_replies_are_never_mismatched_on_rtu() {
    assert_replies_match_requests(Framing::Rtu, 2).await;
}
