"""A flashed image, with a read-only root, through a power cut; and a clone of it."""

import json
import re
import socketserver
import ssl
import threading
from contextlib import contextmanager

from kit.host import run

from . import system
from .machine import HOST_ADDRESS, WEB_PORT, boot, flash
from .support import expect, free_port, mosquitto, running, wait_for

EVENTS, POLLS = 500, 10
CONFIG = f"""
[inputs.bus]
type = "modbus"
url = "tcp://{HOST_ADDRESS}:502"
timeout = "10s"
devices.meter = {{ unit = 1, interval = "500ms", points = [{{ name = "boot", address = 0, type = "u16" }}] }}

[inputs.local]
type = "mqtt-listener"
listen = "0.0.0.0:1883"
allow_anonymous = true

[outputs.cloud]
type = "mqtt"
url = "mqtt://{HOST_ADDRESS}:1883"

[routes.all]
from = ["bus", "local"]
to = ["cloud"]
"""


@contextmanager
def meter(value):
    """Yields the port of a Modbus server that answers every read with one register."""

    class Answers(socketserver.StreamRequestHandler):
        def handle(self):
            while len(read := self.rfile.read(12)) == 12:
                self.wfile.write(read[:4] + bytes([0, 5, read[6], read[7], 2, 0, value]))

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Answers) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_address[1]
        server.shutdown()


@contextmanager
def gateway(image, boot_number, broker_port):
    with meter(boot_number) as meter_port, boot(image, "ro", {502: meter_port, 1883: broker_port}) as machine:
        machine.wait_for("the gateway", machine.api.is_up)
        yield machine


def claim(machine, login):
    """Logs in as the page does, and returns the box's token and certificate."""
    code, body = machine.api.request("/api/v1/login", {"token": login})
    expect(code == 200, "the printed login is accepted")
    expect(machine.api.request("/api/v1/login", {"token": login})[0] == 401, "it is accepted only once")
    machine.api.token = json.loads(body)["token"]
    return machine.api.token, ssl.get_server_certificate(("127.0.0.1", machine.ports[WEB_PORT]))


def build_backlog(machine):
    api = machine.api
    code, page = api.request("/")
    expect(code == 200 and "<title>" in page, "the gateway came up by itself and serves its page over HTTPS")
    machine.wait_for("polls to queue", lambda: api.status()["outputs"]["cloud"]["queued"] >= POLLS)
    edited = api.request("/api/v1/config")[1] + "\n# edited on the box\n"
    expect(
        api.request("/api/v1/config", edited, "PUT")[0] < 300, "the config can be edited on a read-only root"
    )
    numbers = "".join(f"{number}\n" for number in range(EVENTS))
    run(
        "mosquitto_pub",
        "-h",
        "127.0.0.1",
        "-p",
        machine.ports[1883],
        "-q",
        1,
        "-t",
        "counted",
        "-l",
        input=numbers.encode(),
    )


def expect_backlog(machine, arrivals):
    def arrived(topic):
        lines = arrivals.read_text().split("\n")[:-1]
        return [json.loads(line.partition(" ")[2]) for line in lines if line.startswith(f"{topic} ")]

    def polls(boot_number):
        return sum(event["values"].get("boot") == boot_number for event in arrived("bus/meter"))

    # The queue keeps its order, so whatever survived comes before this boot's first poll.
    machine.wait_for("the backlog to drain", lambda: polls(2))
    expect(
        list(dict.fromkeys(arrived("counted"))) == list(range(EVENTS)),
        f"all {EVENTS} acknowledged events arrived in order",
    )
    expect(polls(1) >= POLLS, f"{polls(1)} polls from before the power cut arrived")
    expect(
        "# edited on the box" in machine.api.request("/api/v1/config")[1],
        "the edited config is still in force",
    )


def check(folder):
    image, clone, config = system.make_image(folder / "card.img"), folder / "clone.img", folder / "site.toml"
    config.write_text(CONFIG)
    login = flash(image, "--config", config, "--id", "pump-house", "--data-dir", "/data/tagferry")
    run("cp", "--sparse=always", image, clone)
    port = free_port()
    with gateway(image, 1, port) as machine:
        token, certificate = claim(machine, login)
        build_backlog(machine)

    arrivals = folder / "arrivals"
    subscriber = [
        "mosquitto_sub",
        "-h",
        "127.0.0.1",
        "-p",
        port,
        "-i",
        "watcher",
        "-q",
        1,
        "-v",
        "-t",
        "#",
        "-t",
        "$SYS/broker/version",
    ]
    with mosquitto(folder, port) as log, running(subscriber, arrivals):
        wait_for("the subscriber", arrivals.read_text)
        with gateway(image, 2, port) as machine:
            machine.api.token = token
            expect_backlog(machine, arrivals)
        with gateway(clone, 3, port) as machine:
            expect(
                not {token, certificate} & set(claim(machine, login)),
                "a clone has its own token and certificate",
            )
            machine.wait_for(
                "the clone's uplink", lambda: machine.api.status()["outputs"]["cloud"]["delivered"]
            )
    client_ids = set(re.findall(r"connected from \S+ as (\S+)", log.read_text())) - {"watcher"}
    expect(len(client_ids) == 2, f"each has its own MQTT client id: {', '.join(sorted(client_ids))}")
