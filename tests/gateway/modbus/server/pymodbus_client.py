"""Reads and writes through the gateway's server with pymodbus: `PORT`."""

import sys

from pymodbus.client import ModbusTcpClient
from pymodbus.payload import BinaryPayloadBuilder, BinaryPayloadDecoder
from pymodbus.register_write_message import MaskWriteRegisterRequest

ORDERS = [(">", ">"), (">", "<"), ("<", ">"), ("<", "<")]  # ABCD, CDAB, BADC, DCBA


def check_response(response):
    assert not response.isError(), response
    return response


client = ModbusTcpClient("127.0.0.1", port=int(sys.argv[1]), timeout=60)
assert client.connect()

# One block, with a gap of one register after each byte order.
block = check_response(client.read_input_registers(0, 39, slave=1)).registers
for index, (byteorder, wordorder) in enumerate(ORDERS):
    registers = block[10 * index :]
    decoder = BinaryPayloadDecoder.fromRegisters(registers, byteorder, wordorder)
    assert abs(decoder.decode_32bit_float() - 230.2) < 1e-5
    assert decoder.decode_32bit_int() == -123456789
    assert decoder.decode_64bit_float() == 1234.5678
    assert decoder.decode_16bit_int() == 2302
assert block[9::10] == [0, 0, 0]
bits = check_response(client.read_discrete_inputs(0, 16, slave=255)).bits
assert bits == [index == 9 for index in range(16)]

builder = BinaryPayloadBuilder(byteorder=">", wordorder=">")
builder.add_32bit_float(-6.8)
builder.add_64bit_uint(2**64 - 2)
builder.add_string("pump 7\0\0")
words = builder.to_registers()
check_response(client.write_registers(0, words, slave=1))
check_response(client.write_register(10, 42, slave=1))
check_response(client.execute(MaskWriteRegisterRequest(11, 0xFFF7, 0x0008, unit=1)))
check_response(client.write_coils(0, [False, True], slave=1))
check_response(client.write_coil(0, True, slave=1))
assert client.write_register(10, 101, slave=1).exception_code == 3
assert client.write_register(12, 1, slave=1).exception_code == 2

registers = check_response(client.read_holding_registers(0, 12, slave=1)).registers
assert registers == [*words, 42, 0x0008], registers
assert check_response(client.read_coils(0, 2, slave=1)).bits[:2] == [True, True]
