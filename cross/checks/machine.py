"""An emulated arm64 box with 128 MB of RAM, which reaches nothing but the ports that it is given."""

import re
import subprocess
from contextlib import contextmanager

from kit.host import CHECKOUT, Failure, need, output, say

from . import system
from .support import Api, free_port, running, wait_for

# Where the box finds this machine's servers.
HOST_ADDRESS = "10.0.2.100"
WEB_PORT = 8640


def flash(destination, *options):
    """Returns the login that it printed."""
    printed = output(CHECKOUT / "cross" / "flash", destination, "--board", "generic-aarch64", *options)
    return re.search(r"^Login: (\S+)", printed, re.MULTILINE)[1]


class Machine:
    def __init__(self, console):
        self.console = console
        self.ports = {port: free_port() for port in (22, 1883, WEB_PORT)}
        self.api = Api(f"https://127.0.0.1:{self.ports[WEB_PORT]}")
        self.process: subprocess.Popen | None = None

    def wait_for(self, what, probe):
        def probe_while_alive():
            if self.process.poll() is not None:
                raise Failure(f"the machine stopped before {what}")
            return probe()

        return wait_for(what, probe_while_alive)


@contextmanager
def boot(image, root_mode, servers=None):
    """Leaving the block cuts the power. `servers` maps ports at HOST_ADDRESS to loopback ports here."""
    need({"qemu-system-aarch64": "qemu-system-arm", "nc": "netcat-openbsd"})
    kernel, ram_disk, _ = system.prepare()
    machine = Machine(image.with_suffix(".console"))
    network = ["user", "id=net", "restrict=on"]
    network += [f"hostfwd=tcp:127.0.0.1:{here}-:{there}" for there, here in machine.ports.items()]
    network += [
        f"guestfwd=tcp:{HOST_ADDRESS}:{there}-cmd:nc -N 127.0.0.1 {here}"
        for there, here in (servers or {}).items()
    ]
    command = [
        "qemu-system-aarch64", "-machine", "virt", "-cpu", "cortex-a53", "-m", "128", "-no-reboot",
        "-nodefaults", "-display", "none", "-serial", "stdio", "-kernel", kernel, "-initrd", ram_disk,
        "-append", f"console=ttyAMA0 quiet panic=-1 systemd.mask=getty.target root_mode={root_mode}",
        "-drive", f"file={image},format=raw,if=none,id=card", "-device", "virtio-blk-device,drive=card",
        "-netdev", ",".join(network), "-device", "virtio-net-device,netdev=net",
    ]  # fmt: skip
    say(f"Booting {image.name}")
    with running(command, machine.console) as machine.process:
        try:
            yield machine
        except BaseException:
            say(machine.console.read_text(errors="replace")[-6000:])
            raise
