"""Waiting, expecting, and the servers that checks start on loopback."""

import json
import socket
import ssl
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import contextmanager

from kit.host import Failure, need, say

# An emulated boot on a busy machine takes minutes. Only a failing check waits this long.
PATIENCE_SECONDS = 900


def expect(holds, claim):
    if not holds:
        raise Failure(f"not so: {claim}")
    say(f"ok: {claim}")


def wait_for(what, probe, pause=0.5):
    """Polls until `probe` returns something true."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        try:
            if found := probe():
                return found
        except OSError:
            pass
        time.sleep(pause)
    raise Failure(f"timed out waiting for {what}")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def running(command, log, **options):
    """A process that is killed, with no warning, on the way out."""
    with log.open("ab") as file:
        options = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file} | options
        process = subprocess.Popen([str(word) for word in command], **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@contextmanager
def mosquitto(folder, port):
    """Yields its log."""
    need({"mosquitto": "mosquitto", "mosquitto_sub": "mosquitto-clients"})
    config, log = folder / "mosquitto.conf", folder / "mosquitto.log"
    config.write_text(
        f"listener {port} 127.0.0.1\nallow_anonymous true\nmax_queued_messages 0\nset_tcp_nodelay true\n"
    )
    with running(["mosquitto", "-c", config], log):
        wait_for("Mosquitto", lambda: socket.create_connection(("127.0.0.1", port)).close() is None)
        yield log


class Api:
    def __init__(self, url, token=""):
        self.url, self.token = url, token
        unverified = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        unverified.check_hostname, unverified.verify_mode = False, ssl.CERT_NONE
        self.opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=unverified)
        )

    def request(self, path, body=None, method=None):
        """Returns the status and the body."""
        headers = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        if isinstance(body, dict):
            body, headers["Content-Type"] = json.dumps(body), "application/json"
        request = urllib.request.Request(self.url + path, body and body.encode(), headers, method=method)
        try:
            with self.opener.open(request, timeout=60) as answer:
                return answer.status, answer.read().decode()
        except urllib.error.HTTPError as answer:
            return answer.code, answer.read().decode()

    def is_up(self):
        return self.request("/healthz")[0] == 200

    def status(self):
        code, body = self.request("/api/v1/status")
        if code != 200:
            raise Failure(f"the status answered {code}: {body}")
        return json.loads(body)
