//! Responses that python-snap7 does not produce, injected by a proxy in front of it.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

use parking_lot::Mutex;
use serde_json::json;

use super::{
    Plc, Server, assert_write, get_readings, start_gateway, wait_for_device_error,
    wait_for_readings,
};
use crate::support::{Gateway, reserve_port};

/// Offsets in a request's frame.
const UNIT_TYPE: usize = 5;
const FUNCTION: usize = 17;
const ITEM_COUNT: usize = 18;
const READ: u8 = 4;
const WRITE: u8 = 5;
const DEVICE: &str = r#"
    devices.d.interval = "50ms"
    devices.d.points = [
      { name = "a", address = "DB1.DBW0", type = "u16", write.read_back = true },
      { name = "b", address = "DB1.DBW100", type = "u16" },
    ]
"#;

/// Takes a request, and modifies its response.
type Fault = fn(&[u8], &mut Vec<u8>);

#[derive(Default)]
struct ProxyState {
    fault: Option<Fault>,
    /// Each request, and its unmodified response.
    exchanges: Vec<[Vec<u8>; 2]>,
}

pub(super) struct FaultProxy {
    pub port: u16,
    state: Arc<Mutex<ProxyState>>,
}

impl FaultProxy {
    pub(super) fn start(server_port: u16) -> Self {
        let (port, state) = (reserve_port(), Arc::<Mutex<ProxyState>>::default());
        let listener = TcpListener::bind(("127.0.0.1", port)).unwrap();
        let shared_state = state.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let state = shared_state.clone();
                thread::spawn(move || relay_frames(client, server_port, &state));
            }
        });
        Self { port, state }
    }

    pub(super) fn list_exchanges(&self) -> Vec<[Vec<u8>; 2]> {
        self.state.lock().exchanges.clone()
    }

    fn set_fault(&self, fault: Option<Fault>) {
        self.state.lock().fault = fault;
    }
}

fn read_frame(socket: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut frame = vec![0; 4];
    socket.read_exact(&mut frame)?;
    frame.resize(u16::from_be_bytes([frame[2], frame[3]]).into(), 0);
    socket.read_exact(&mut frame[4..])?;
    Ok(frame)
}

fn relay_frames(mut client: TcpStream, port: u16, state: &Mutex<ProxyState>) -> io::Result<()> {
    let mut server = TcpStream::connect(("127.0.0.1", port))?;
    loop {
        let request = read_frame(&mut client)?;
        server.write_all(&request)?;
        let mut response = read_frame(&mut server)?;
        let fault = {
            let mut state = state.lock();
            state.exchanges.push([request.clone(), response.clone()]);
            state.fault
        };
        if let Some(fault) = fault {
            fault(&request, &mut response);
        }
        client.write_all(&response)?;
    }
}

fn has_function(request: &[u8], function: u8) -> bool {
    request[UNIT_TYPE] == 0xf0 && request[FUNCTION] == function
}

/// Turns `response` into an acknowledgement with the error class and code `error`.
fn reject_request(response: &mut Vec<u8>, error: u16) {
    response.truncate(13);
    response.extend([0, 0, 0, 0]);
    response.extend(error.to_be_bytes());
    (response[3], response[8]) = (19, 2);
}

fn start_fixture(keys: &str) -> (Plc, FaultProxy, Gateway) {
    let plc = Plc::start(Server::Python, &[("1", &[1; 102])]);
    let proxy = FaultProxy::start(plc.port);
    let gateway = start_gateway(proxy.port, &format!("{keys}\n{DEVICE}"));
    wait_for_good_readings(&gateway);
    (plc, proxy, gateway)
}

#[track_caller]
fn wait_for_good_readings(gateway: &Gateway) {
    wait_for_readings(gateway, "d", &json!({ "a": 257, "b": 257 }));
}

#[test]
fn a_malformed_oversize_or_missing_reply_yields_no_value() {
    // Each fault applies to reads, and changes a value so that its acceptance would show.
    macro_rules! corrupt {
        ($response:ident => $change:expr) => {
            |request, $response| {
                if has_function(request, READ) {
                    $response[26] = 9;
                    $change;
                }
            }
        };
    }
    let faults: [(Fault, &str, &str); 9] = [
        (corrupt!(it => it[0] = b'H'), "garbled", "TPKT version"),
        (
            corrupt!(it => { it[2] = 0xff; it.resize(1 << 20, 0) }),
            "garbled",
            "TPKT length",
        ),
        (
            corrupt!(it => { it[6] = 0; *it = it.repeat(1000) }),
            "garbled",
            "PDU size",
        ),
        (corrupt!(it => it[12] ^= 1), "garbled", "PDU reference"),
        (corrupt!(it => it[19] = WRITE), "garbled", "function"),
        (corrupt!(it => it[20] = 1), "garbled", "item count"),
        (corrupt!(it => it[30] = 8), "garbled", "item length"),
        (corrupt!(it => it.truncate(28)), "timeout", "no reply"),
        (
            corrupt!(it => *it = [3, 0, 0, 7, 2, 0xf0, 0].repeat(1000)),
            "timeout",
            "no reply",
        ),
    ];
    let (_plc, proxy, gateway) = start_fixture("timeout = '500ms'");
    for (fault, reason, error) in faults {
        proxy.set_fault(Some(fault));
        gateway.wait_for_status("/inputs/plc/devices/d/error", |actual| {
            assert_ne!(get_readings(&gateway, "d")["a"], 0x0109, "{error}");
            actual.as_str().is_some_and(|text| text.contains(error))
        });
        let bad = json!({ "bad": reason });
        wait_for_readings(&gateway, "d", &json!({ "a": bad, "b": bad }));
        proxy.set_fault(None);
        wait_for_good_readings(&gateway);
        gateway.wait_for_value("/inputs/plc/devices/d/error", json!(null));
    }
    assert!(!gateway.read_log().contains("panic"));
}

#[test]
fn a_cpu_without_put_get_access_is_offline_with_that_reason() {
    let (_plc, proxy, gateway) = start_fixture("");
    proxy.set_fault(Some(|request, response| {
        if has_function(request, READ) || has_function(request, WRITE) {
            reject_request(response, 0x8104);
        }
    }));
    let bad = json!({ "bad": "exception_81" });
    wait_for_readings(&gateway, "d", &json!({ "a": bad, "b": bad }));
    gateway.wait_for_value("/inputs/plc/devices/d/online", false);
    wait_for_device_error(&gateway, "d", "PUT/GET");
    assert_write(&gateway, "d", json!({ "a": 257 }), "failed", "PUT/GET");
    let result = gateway.call_api("POST", "/api/v1/inputs/plc/detect", "");
    assert!(result.body.contains("PUT/GET"), "{result:?}");
    proxy.set_fault(None);
    wait_for_good_readings(&gateway);
}

#[test]
fn a_request_that_is_refused_for_one_item_costs_only_that_point_until_it_is_accepted() {
    let (_plc, proxy, gateway) = start_fixture("");
    proxy.set_fault(Some(|request, response| {
        let has_byte_100 = request.ends_with(&800u16.to_be_bytes());
        if has_function(request, READ) && (request[ITEM_COUNT] > 1 || has_byte_100) {
            reject_request(response, 0x8404);
        }
    }));
    let expected = json!({ "a": 257, "b": { "bad": "exception_84" } });
    wait_for_readings(&gateway, "d", &expected);
    proxy.set_fault(None);
    wait_for_good_readings(&gateway);
}

#[test]
fn an_unconfirmed_write_is_unknown_and_is_sent_once() {
    let (_plc, proxy, gateway) = start_fixture("");
    proxy.set_fault(Some(|request, response| {
        if has_function(request, WRITE) {
            response[12] ^= 1;
        }
    }));
    assert_write(&gateway, "d", json!({ "a": 5 }), "unknown", "garbled");
    wait_for_readings(&gateway, "d", &json!({ "a": 5, "b": 257 }));
    let exchanges = proxy.list_exchanges();
    let writes = exchanges.iter().filter(|[it, _]| has_function(it, WRITE));
    assert_eq!(writes.count(), 1);

    proxy.set_fault(Some(|request, response| {
        if has_function(request, READ) {
            response[26] = 9;
        }
    }));
    assert_write(&gateway, "d", json!({ "a": 6 }), "failed", "reads back");
}

#[test]
fn the_settings_select_the_tsaps_and_a_refusal_names_them() {
    let plc = Plc::start(Server::Python, &[]);
    for (keys, tsaps, error) in [
        ("", "c1020100c2020101", "`slot` = 1"),
        (
            "rack = 1\nslot = 3\nconnection_type = 'op'",
            "c1020100c2020223",
            "`rack` = 1",
        ),
        (
            "local_tsap = '10.00'\nremote_tsap = '02.00'",
            "c1021000c2020200",
            "`remote_tsap`",
        ),
    ] {
        let proxy = FaultProxy::start(plc.port);
        proxy.set_fault(Some(|_, response| response[UNIT_TYPE] = 0x80));
        let gateway = start_gateway(proxy.port, &format!("{keys}\n{DEVICE}"));
        gateway.wait_for_error("/inputs/plc", error);
        assert!(hex::encode(&proxy.list_exchanges()[0][0]).ends_with(tsaps));
    }
}
