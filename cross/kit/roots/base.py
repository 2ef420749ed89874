"""What every root filesystem can do."""

import posixpath
from contextlib import ExitStack
from dataclasses import dataclass

from .. import targets
from ..host import Failure

ROOT = (0, 0)
MOST_LINKS = 40


@dataclass(frozen=True)
class File:
    path: str
    data: bytes
    mode: int = 0o644
    owner: tuple[int, int] = ROOT

    def __str__(self):
        return f"write   {self.path} ({len(self.data):,} bytes)"


@dataclass(frozen=True)
class Directory:
    path: str
    mode: int = 0o755
    owner: tuple[int, int] = ROOT

    def __str__(self):
        return f"make    {self.path}/"


@dataclass(frozen=True)
class Link:
    path: str
    to: str

    def __str__(self):
        return f"link    {self.path} to {self.to}"


@dataclass(frozen=True)
class Removal:
    path: str

    def __str__(self):
        return f"remove  {self.path}"


class Root(ExitStack):
    """Paths are absolute, as the box sees them. A subclass has `exists`, `read` and `perform`."""

    is_running = False
    is_for_cloning = False

    def read_if_there(self, path):
        return self.read(path) if self.exists(path) else None

    def apply(self, steps):
        for step in steps:
            if not isinstance(step, Removal):
                self._make_parents(step.path)
            self.perform(step)

    def _make_parents(self, path):
        parent = posixpath.dirname(path)
        if not self.exists(parent):
            self._make_parents(parent)
            self.perform(Directory(parent))


class Offline(Root):
    """A system that is not running. A subclass also has `link_target`."""

    def target(self):
        if not self.exists("/bin/sh"):
            raise Failure("there is no /bin/sh, so this is not a root filesystem")
        return targets.of_program(self.read("/bin/sh"), "the system's /bin/sh")

    def resolve(self, path):
        """Follows links as the box would: an absolute one leads to its root, never to ours."""
        resolved, left, links = "/", path.split("/"), 0
        while left:
            candidate = posixpath.normpath(posixpath.join(resolved, left.pop(0)))
            target = self.link_target(candidate)
            if target is None:
                resolved = candidate
                continue
            links += 1
            if links > MOST_LINKS:
                raise Failure(f"the links on the way to {path} go round in a loop")
            resolved = "/" if target.startswith("/") else resolved
            left[:0] = target.split("/")
        return resolved

    def place(self, step):
        """Where a step lands. Anything but a folder replaces a link, instead of following it."""
        if isinstance(step, Directory):
            return self.resolve(step.path)
        parent, name = posixpath.split(step.path)
        return posixpath.join(self.resolve(parent), name)
