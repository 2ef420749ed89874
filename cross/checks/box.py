"""The packages and flashing over SSH, on a running box with the real dpkg and systemd."""

import time
from contextlib import contextmanager

from kit import boards, compiler, packages
from kit.host import need, run, succeeds
from kit.roots.base import File, Link
from kit.roots.image import Image
from kit.roots.ssh import Ssh

from . import system
from .demo import DEMO, expect_demo
from .machine import boot, flash
from .support import expect

DROPBEAR = b"[Service]\nExecStartPre=/bin/mkdir -p /etc/dropbear\nExecStart=/usr/sbin/dropbear -F -R -s\n"
CONFIG, TOKEN = "/etc/tagferry/tagferry.toml", "/var/lib/tagferry/admin.token"
# By its path, since this shell prefers BusyBox's own imitation.
DPKG = "PATH=/usr/sbin:/usr/bin /usr/bin/dpkg"
WATCHDOG_SECONDS = 15


@contextmanager
def running_box(folder):
    """Yields the machine, a shell on it, and flash's arguments for it."""
    need({"ssh-keygen": "openssh-client"})
    image, key = system.make_image(folder / "box.img"), folder / "key"
    run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
    with Image(image, None) as root:
        root.apply([
            File("/root/.ssh/authorized_keys", key.with_suffix(".pub").read_bytes(), 0o600),
            File("/etc/systemd/system/ssh.service", DROPBEAR),
            Link("/etc/systemd/system/multi-user.target.wants/ssh.service", "../ssh.service"),
        ])  # fmt: skip
    options = [
        f"IdentityFile={key}",
        f"UserKnownHostsFile={folder}/known",
        "StrictHostKeyChecking=accept-new",
    ]
    options += ["IdentitiesOnly=yes", "IdentityAgent=none", "BatchMode=yes"]
    with boot(image, "rw") as machine:
        url = f"ssh://root@127.0.0.1:{machine.ports[22]}"
        probe = ["ssh", "-oConnectTimeout=20", *(f"-o{option}" for option in options), url, "true"]
        machine.wait_for("SSH", lambda: succeeds(*probe))
        with Ssh(url, options) as box:
            yield machine, box, [url, *(f"--ssh-option={option}" for option in options)]


def unit(box, name):
    return box.shell(f"systemctl show --value -p {name} tagferry").decode().strip()


def expect_running(machine, box, claim):
    expect(unit(box, "ActiveState") == "active" and unit(box, "UnitFileState") == "enabled", claim)
    machine.wait_for("the token", lambda: box.exists(TOKEN))


def check_deb(machine, box, deb):
    box.apply([File("/root/tagferry.deb", deb.read_bytes())])
    box.shell(f"{DPKG} -i /root/tagferry.deb")
    expect_running(machine, box, "the .deb starts the service and enables it")
    is_unprivileged = 'cd /proc/$0; test "$(stat -c %U .)" = tagferry; grep -w ^Groups:.*20 status'
    expect(
        box.succeeds(f"sh -ec '{is_unprivileged}' {unit(box, 'MainPID')}"),
        "it runs as tagferry, in the serial ports' group",
    )
    expect_demo(box.shell(f"cd /; tagferry {' '.join(DEMO)}").decode(), "the installed .deb")

    box.shell(f"echo '# mine' >> {CONFIG}")
    kept, process = box.shell(f"cat {CONFIG} {TOKEN}"), unit(box, "MainPID")
    box.shell(f"{DPKG} -i /root/tagferry.deb")
    expect(unit(box, "MainPID") not in (process, "0"), "an upgrade restarts the service")
    box.shell(f"{DPKG} -r tagferry")
    expect(unit(box, "MainPID") == "0" and not box.exists("/usr/bin/tagferry"), "removing stops it")
    expect(box.shell(f"cat {CONFIG} {TOKEN}") == kept, "config and data outlast both")
    box.shell(f"{DPKG} -P tagferry")
    expect(
        box.exists(TOKEN) and not box.exists(CONFIG), "purging removes the config, and still keeps the data"
    )


def check_tarball(machine, box, tarball):
    box.shell(
        "busybox gunzip | tar -x --strip-components=1 -C /; /usr/share/tagferry/setup", tarball.read_bytes()
    )
    expect_running(machine, box, "the tarball installs")
    box.shell(
        "systemctl disable --now tagferry; rm -r /usr/bin/tagferry /lib/systemd/system/tagferry.service /etc/tagferry /var/lib/tagferry"
    )


def check_flash(machine, box, arguments):
    machine.api.token = flash(*arguments, "--id", "over-ssh")
    expect_running(machine, box, "flashing over SSH starts the service and enables it")
    machine.wait_for("the page", machine.api.is_up)
    expect(
        "over-ssh" in machine.api.request("/api/v1/config")[1], "the printed login opens the API over HTTPS"
    )
    config = box.read(CONFIG)
    expect(
        flash(*arguments) == machine.api.token and box.read(CONFIG) == config,
        "flashing again keeps login and config",
    )


def check_watchdog(machine, box):
    box.apply(
        [
            File(
                "/etc/systemd/system/tagferry.service.d/short.conf",
                f"[Service]\nWatchdogSec={WATCHDOG_SECONDS}\n".encode(),
            )
        ]
    )
    box.shell("systemctl daemon-reload; systemctl restart tagferry; systemctl reload tagferry")
    process = unit(box, "MainPID")
    time.sleep(2 * WATCHDOG_SECONDS)
    expect(unit(box, "MainPID") == process, "a healthy gateway feeds the watchdog, also after a reload")
    box.shell(f"kill -STOP {process}")
    machine.wait_for(
        "the restart", lambda: unit(box, "MainPID") not in (process, "0") and machine.api.is_up()
    )
    expect(unit(box, "NRestarts") == "1", "a frozen one is restarted")


def check(folder):
    board = boards.load("aarch64")
    tarball, deb = packages.make(board, compiler.build(board.target))
    run("sha256sum", "--quiet", "--check", "SHA256SUMS", cwd=packages.DIST)
    with running_box(folder) as (machine, box, arguments):
        check_deb(machine, box, deb)
        check_tarball(machine, box, tarball)
        check_flash(machine, box, arguments)
        check_watchdog(machine, box)
