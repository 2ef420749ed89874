"""The processors that tagferry is built for."""

import platform
from dataclasses import dataclass

from .host import WORK, Failure, need

# Shares repeated runs of instructions, where that saves more than an entry in the unwind tables costs.
OUTLINER = ("-Cllvm-args=-enable-machine-outliner=always", "-Cllvm-args=-outliner-benefit-threshold=24")


@dataclass(frozen=True)
class Target:
    name: str
    triple: str
    debian: str
    qemu: str
    elf_machine: int
    rust_flags: tuple[str, ...] = ()

    @property
    def binary(self):
        return WORK / self.triple / "release" / "tagferry"

    def command(self, binary):
        """What runs `binary` on this machine."""
        if platform.machine() == self.name:
            return [str(binary)]
        need({self.qemu: "qemu-user"})
        return [self.qemu, str(binary)]


TARGETS = {
    target.name: target
    for target in (
        Target("aarch64", "aarch64-unknown-linux-musl", "arm64", "qemu-aarch64", 183, OUTLINER),
        Target("armv7", "armv7-unknown-linux-musleabihf", "armhf", "qemu-arm", 40),
        Target("x86_64", "x86_64-unknown-linux-musl", "amd64", "qemu-x86_64", 62),
    )
}


def of_program(start, what):
    """The target of the program whose first bytes are `start`."""
    if start[:4] != b"\x7fELF":
        raise Failure(f"{what} is not a Linux program")
    machine = int.from_bytes(start[18:20], "little")
    for target in TARGETS.values():
        if target.elf_machine == machine:
            return target
    raise Failure(f"{what} is for none of {', '.join(TARGETS)} (its ELF machine is {machine})")
