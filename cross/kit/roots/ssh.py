"""A running box. It needs a shell and nothing else, not even an SFTP server."""

import getpass
import posixpath
import subprocess
import sys
import tempfile
from shlex import quote
from urllib.parse import urlsplit

from ..host import Failure, need
from ..targets import TARGETS
from .base import Directory, File, Link, Removal, Root

MACHINES = {"aarch64": "aarch64", "armv7l": "armv7", "armv8l": "armv7", "x86_64": "x86_64"}
SSH_FAILED = 255


class Ssh(Root):
    is_running = True

    def __init__(self, url, options):
        super().__init__()
        need({"ssh": "openssh-client"})
        self.host = urlsplit(url).hostname
        # One connection for everything, so that a password is asked for once.
        socket = self.enter_context(tempfile.TemporaryDirectory(dir="/tmp")) + "/socket"
        options = [*options, "ControlMaster=auto", f"ControlPath={socket}", "ControlPersist=15m"]
        self.ssh = ["ssh", *(f"-o{option}" for option in options), url]
        self.sudo, self.password = "", b""
        self.callback(subprocess.run, [*self.ssh, "-Oexit"], capture_output=True, check=False)
        if self.shell("id -u").strip() != b"0":
            self._become_root()

    def _become_root(self):
        self.sudo = "sudo -n "
        if self.succeeds("true"):
            return
        if sys.stdin.isatty():
            self.sudo = "sudo -k -S -p '' "
            self.password = getpass.getpass(f"Password for sudo on {self.host}: ").encode() + b"\n"
            if self.succeeds("true"):
                return
        raise Failure(f"sudo refused on {self.host}; log in as root, or as a user who may use sudo")

    def _run(self, script, data=b""):
        command = [*self.ssh, f"{self.sudo}sh -ec {quote(script)}"]
        done = subprocess.run(command, input=self.password + data, capture_output=True, check=False)
        if done.returncode == SSH_FAILED:
            raise Failure(f"cannot reach {self.host}: {done.stderr.decode(errors='replace').strip()}")
        return done

    def succeeds(self, script):
        return self._run(script).returncode == 0

    def shell(self, script, data=b""):
        done = self._run(script, data)
        if done.returncode:
            raise Failure(f"on {self.host}: {done.stderr.decode(errors='replace').strip() or script}")
        return done.stdout

    def target(self):
        machine = self.shell("uname -m").decode().strip()
        if machine not in MACHINES:
            raise Failure(f"{self.host} is {machine}, and tagferry is built for {', '.join(TARGETS)} only")
        return TARGETS[MACHINES[machine]]

    def exists(self, path):
        return self.succeeds(f"test -e {quote(path)}")

    def read(self, path):
        return self.shell(f"cat {quote(path)}")

    def apply(self, steps):
        if not self.succeeds("test -w /etc && test -w /usr/bin"):
            raise Failure(f"the root of {self.host} is read-only; first run there: mount -o remount,rw /")
        super().apply(steps)
        self.shell("sync")

    def perform(self, step):
        path = quote(step.path)
        match step:
            case Removal():
                self.shell(f"rm {path}")
            case Link(_, to):
                self.shell(f"ln -sfn {quote(to)} {path}")
            case Directory(_, mode, (user, group)):
                self.shell(f"mkdir -p {path}; chown {user}:{group} {path}; chmod {mode:o} {path}")
            case File(_, data, mode, (user, group)):
                parent, name = posixpath.split(step.path)
                # A link that drops looks like the end of the file, and power can fail at any point.
                script = f"""new={quote(f"{parent}/.{name}.new")}; trap 'rm -f "$new"' EXIT
                    rm -f "$new"; set -C; umask 077; cat > "$new"; test "$(wc -c < "$new")" -eq {len(data)}
                    chmod {mode:o} "$new"; chown -h {user}:{group} "$new"; sync; mv -f "$new" {path}"""
                self.shell(script, data)
