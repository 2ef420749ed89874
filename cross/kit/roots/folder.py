"""A mounted root filesystem."""

import os

from ..host import Failure
from .base import Directory, File, Link, Offline, Removal


class Folder(Offline):
    def __init__(self, path):
        super().__init__()
        self.path = path.resolve()
        if self.path.samefile("/"):
            raise Failure("that is this machine's own root; install the .deb from cross/build instead")

    def _here(self, path):
        return self.path / path.lstrip("/")

    def link_target(self, path):
        return os.readlink(self._here(path)) if self._here(path).is_symlink() else None

    def exists(self, path):
        return self._here(self.resolve(path)).exists()

    def read(self, path):
        return self._here(self.resolve(path)).read_bytes()

    def apply(self, steps):
        if os.geteuid():
            raise Failure("setting owners takes root: run cross/build, then this with sudo and --binary")
        super().apply(steps)
        # The card is about to be pulled.
        os.sync()

    def perform(self, step):
        path = self._here(self.place(step))
        fresh = path.with_name(f".{path.name}.new")
        fresh.unlink(missing_ok=True)
        match step:
            case Removal():
                path.unlink()
            case Directory(_, mode, owner):
                path.mkdir(exist_ok=True)
                os.chown(path, *owner)
                path.chmod(mode)
            case Link(_, to):
                fresh.symlink_to(to)
                fresh.replace(path)
            case File(_, data, mode, owner):
                try:
                    fresh.touch(0o600)
                    fresh.write_bytes(data)
                    os.chown(fresh, *owner)
                    fresh.chmod(mode)
                    fresh.replace(path)
                finally:
                    fresh.unlink(missing_ok=True)
