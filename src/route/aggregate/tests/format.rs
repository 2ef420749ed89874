//! Changelog records as format 2 stores them, which every later version must read.

use super::*;
use crate::model::Message;

/// After `{"a":10.5,"b":"on","c":null}` and `{"a":10.4}`, with all functions.
const STATE: &str = "0773756d6d6172790b6c6f63616c0074007400000300c0a90700c0a907010103016100000102\
                     0102d00101d20101a203010100d2010100d00101010001d00101020100000000000000000001\
                     010201d00f0001620001010100010204226f6e220204226f6e22000001630000010000000001\
                     07696e76616c6964";
/// `{"a":11}`, two seconds into the window.
const SAMPLE: &str = "0773756d6d617279017400056c6f63616c0174a01f00a01f000100087b2261223a31317d";

#[test]
fn a_stored_window_continues_with_a_stored_sample() {
    let mut fixture = Fixture::new("functions = ['last', 'count']\npoints.a = ['sum', 'delta']");
    let state = Message::new("local\0t\0", hex::decode(STATE).unwrap());
    fixture.aggregator.restore_state(&state, 3).unwrap();
    fixture.next_seq = 2;
    fixture.add_sample(&postcard::from_bytes(&hex::decode(SAMPLE).unwrap()).unwrap());
    let expected = json!({
        "device": "t",
        "time": "1970-01-01T00:01:00.000Z",
        "values": { "a_sum": 31.9, "a_delta": 0.5, "b_last": "on", "b_count": 1 },
        "bad": { "c_last": "invalid", "c_count": "invalid" },
    });
    assert_eq!(fixture.advance_to(62), [expected]);
}
