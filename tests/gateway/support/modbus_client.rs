//! A Modbus TCP client that sends any PDU, valid or not.

use std::io::{self, Read, Write};
use std::net::TcpStream;

use super::TEST_TIMEOUT;

pub(crate) struct ModbusClient {
    pub socket: TcpStream,
    transaction_id: u16,
}

impl ModbusClient {
    pub(crate) fn connect(port: u16) -> Self {
        let socket = TcpStream::connect(("127.0.0.1", port)).unwrap();
        socket.set_nodelay(true).unwrap();
        socket.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        Self {
            socket,
            transaction_id: 0,
        }
    }

    pub(crate) fn encode_frame(transaction_id: u16, pdu: &[u8]) -> Vec<u8> {
        let [high, low] = transaction_id.to_be_bytes();
        [&[high, low, 0, 0, 0, pdu.len() as u8 + 1, 1], pdu].concat()
    }

    pub(crate) fn send_request(&mut self, pdu: &[u8]) {
        self.transaction_id = self.transaction_id.wrapping_add(1);
        let frame = Self::encode_frame(self.transaction_id, pdu);
        self.socket.write_all(&frame).unwrap();
    }

    /// Returns the PDU of the response to the last request.
    pub(crate) fn receive_response(&mut self) -> Vec<u8> {
        let mut header = [0; 7];
        self.socket.read_exact(&mut header).unwrap();
        let mut pdu = vec![0; usize::from(header[5]) - 1];
        self.socket.read_exact(&mut pdu).unwrap();
        assert_eq!(header, Self::encode_frame(self.transaction_id, &pdu)[..7]);
        pdu
    }

    /// Takes a PDU in hex, which may have spaces, and returns the response's in uppercase hex.
    pub(crate) fn exchange_hex(&mut self, pdu: &str) -> String {
        self.send_request(&hex::decode(pdu.replace(' ', "")).unwrap());
        hex::encode_upper(self.receive_response())
    }

    /// Reads with function 3 or 4. The error is the exception code.
    pub(crate) fn read_registers(
        &mut self,
        function: u8,
        address: u16,
        count: u16,
    ) -> Result<Vec<u16>, u8> {
        self.send_request(
            &[
                &[function][..],
                &address.to_be_bytes(),
                &count.to_be_bytes(),
            ]
            .concat(),
        );
        let pdu = self.receive_response();
        (pdu[0] == function).ok_or(pdu[1])?;
        let words = pdu[2..].as_chunks().0.iter();
        Ok(words.map(|bytes| u16::from_be_bytes(*bytes)).collect())
    }

    /// Asserts that the server closes the connection without sending anything.
    #[track_caller]
    pub(crate) fn wait_until_closed(&mut self) {
        let result = self.socket.read(&mut [0]).map_err(|error| error.kind());
        assert!(
            matches!(result, Ok(0) | Err(io::ErrorKind::ConnectionReset)),
            "{result:?}"
        );
    }
}
