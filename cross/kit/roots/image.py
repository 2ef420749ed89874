"""An ext2, ext3 or ext4 root inside an image, edited by debugfs: no mounting, and so no sudo."""

import json
import os
import re
import stat
import subprocess
import tempfile

from ..host import Failure, need
from .base import Directory, File, Link, Offline, Removal

EXT_MAGIC, EXT_MAGIC_AT = b"\x53\xef", 1080
COMPRESSED = (b"\xfd7zXZ", b"\x1f\x8b", b"PK\x03\x04", b"BZh", b"\x28\xb5\x2f\xfd")
# For folders that grow, and for the blocks that index a large file.
SPARE_BLOCKS = 64


class Image(Offline):
    def __init__(self, path, partition):
        super().__init__()
        need({"debugfs": "e2fsprogs", "sfdisk": "fdisk"})
        self.stats = {}
        self.is_for_cloning = path.is_file()
        try:
            # On a card, O_EXCL fails if any of its partitions is mounted.
            os.close(os.open(path, os.O_RDONLY | os.O_EXCL))
        except OSError as error:
            raise Failure(
                f"cannot open {path}: {error.strerror}; if it is mounted, give its folder"
            ) from error
        self.file = self.enter_context(path.open("rb"))
        if self.file.read(8).startswith(COMPRESSED):
            raise Failure(f"{path} is compressed; unpack it first")
        self.offset = self._find_root(path, partition)
        if (
            "needs_recovery" in self._superblock("Filesystem features")
            or self._superblock("Filesystem state") != "clean"
        ):
            raise Failure(
                "the root filesystem is in use or was not shut down cleanly, and writing would damage it; "
                f"once nothing uses it, run: e2fsck '{path}?offset={self.offset}'"
            )

    def _find_root(self, path, wanted):
        listing = subprocess.run(["sfdisk", "--json", path.absolute()], capture_output=True, check=False)
        table = json.loads(listing.stdout)["partitiontable"] if listing.returncode == 0 else {}
        offsets = {
            int(re.search(r"\d+$", entry["node"])[0]): entry["start"] * table.get("sectorsize", 512)
            for entry in table.get("partitions", [])
        } or {0: 0}
        roots = {
            number: at for number, at in offsets.items() if wanted in (None, number) and self._is_root(at)
        }
        if len(roots) > 1:
            raise Failure(
                f"partitions {' and '.join(map(str, roots))} each hold a system; choose with --partition"
            )
        if not roots:
            raise Failure(
                f"found no ext4 root filesystem in {path}; mount any other kind and give its folder, "
                "or boot it and use ssh://"
            )
        return roots.popitem()[1]

    def _is_root(self, offset):
        self.offset = offset
        return os.pread(self.file.fileno(), 2, offset + EXT_MAGIC_AT) == EXT_MAGIC and self.exists(
            "/etc/passwd"
        )

    def _debugfs(self, commands, *options, source=None):
        """Its exit status is 0 whatever happens, so errors are told by what it prints."""
        files = [file.fileno() for file in (self.file, source) if file]
        # By descriptor, since a `?` in the image's own name would be taken for options.
        device = f"/proc/self/fd/{files[0]}?offset={self.offset}"
        command = ["debugfs", *options, *(["-R", commands] if "\n" not in commands else ["-f", "-"]), device]
        done = subprocess.run(
            command, input=commands.encode(), capture_output=True, pass_fds=files, check=False,
            env=os.environ | {"LC_ALL": "C"},
        )  # fmt: skip
        complaint = " ".join(done.stderr.decode(errors="replace").splitlines()[1:])
        if complaint and ("-w" in options or "not found by ext2_lookup" not in complaint):
            raise Failure(f"debugfs: {complaint}")
        return done.stdout

    def _superblock(self, field):
        return re.search(
            rf"^{field}: *(.*)", self._debugfs("stats -h").decode(errors="replace"), re.MULTILINE
        )[1]

    def _stat(self, path):
        if (self.offset, path) not in self.stats:
            self.stats[self.offset, path] = self._debugfs(f"stat {_quoted(path)}").decode(errors="replace")
        return self.stats[self.offset, path]

    def link_target(self, path):
        facts = self._stat(path)
        if "Type: symlink" not in facts:
            return None
        short = re.search(r'^Fast link dest: "(.*)"$', facts, re.MULTILINE)
        return short[1] if short else self._debugfs(f"cat {_quoted(path)}").decode()

    def exists(self, path):
        return bool(self._stat(self.resolve(path)))

    def read(self, path):
        return self._debugfs(f"cat {_quoted(self.resolve(path))}")

    def apply(self, steps):
        block = int(self._superblock("Block size"))
        files = [step for step in steps if isinstance(step, File)]
        wanted = SPARE_BLOCKS + sum(len(step.data) // block + 2 for step in files)
        freed = sum(len(self.read_if_there(step.path) or b"") // block for step in files)
        short = (wanted - freed - int(self._superblock("Free blocks"))) * block
        if short > 0 or int(self._superblock("Free inodes")) < 2 * len(steps):
            raise Failure(
                f"the root filesystem needs {max(short, 0) // 2**20 + 1} MiB more room; nothing was changed"
            )
        super().apply(steps)

    def perform(self, step):
        path = self.place(step)
        parent, name = map(_quoted, os.path.split(path))
        is_there = bool(self._stat(path))
        commands = [f"cd {parent}", *[f"rm {name}"] * (is_there and not isinstance(step, Directory))]
        with tempfile.TemporaryFile() as source:
            match step:
                case Removal():
                    pass
                case Link(_, to):
                    commands.append(f"symlink {name} {_quoted(to)}")
                case Directory(_, mode, owner):
                    commands += [f"mkdir {name}"] * (not is_there) + _ownership(
                        name, stat.S_IFDIR | mode, owner
                    )
                case File(_, data, mode, owner):
                    source.write(data)
                    source.flush()
                    commands.append(f"write /proc/self/fd/{source.fileno()} {name}")
                    commands += _ownership(name, stat.S_IFREG | mode, owner)
            self._debugfs("\n".join(commands) + "\n", "-w", source=source)
        del self.stats[self.offset, path]
        if isinstance(step, File) and self.read(step.path) != step.data:
            raise Failure(f"{step.path} did not read back as it was written")


def _ownership(name, mode, owner):
    fields = {"mode": f"0{mode:o}", "uid": owner[0], "gid": owner[1]}
    return [f"set_inode_field {name} {field} {value}" for field, value in fields.items()]


def _quoted(path):
    if not path.isprintable():
        raise Failure(f"cannot use the name {path!r} in an image")
    return '"' + path.replace('"', '""') + '"'
