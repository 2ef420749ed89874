"""The profiles in boards/."""

import tomllib
from dataclasses import dataclass, replace
from pathlib import Path

from .host import CHECKOUT, Failure
from .targets import TARGETS, Target

FOLDER = CHECKOUT / "boards"


@dataclass(frozen=True)
class Board:
    name: str
    title: str
    target: Target
    init: str
    serial_ports: list[str]
    notes: list[str]
    unverified: list[str]
    gateway: dict

    def built_for(self, target):
        return replace(self, target=TARGETS[target]) if target else self


def names():
    return sorted(path.stem for path in FOLDER.glob("*.toml"))


def load(name):
    """By its name, by the path of a profile of one's own, or by a target for its generic board."""
    if name.endswith(".toml"):
        path = Path(name)
    elif name in names() or name in TARGETS:
        path = FOLDER / f"{'generic-' * (name in TARGETS)}{name}.toml"
    else:
        raise Failure(f"there is no board {name}; choose from {', '.join(names())}")
    try:
        fields = tomllib.loads(path.read_text("utf-8-sig"))
        board = Board(name=path.stem, **fields | {"target": TARGETS[fields["target"]]})
        if board.init not in ("systemd", "procd") or not {"data_dir", "memory"} <= set(board.gateway):
            raise ValueError("init is systemd or procd, and [gateway] needs data_dir and memory")
    except (KeyError, TypeError, ValueError) as error:
        raise Failure(f"{path} is not a profile like those in {FOLDER}: {error}") from error
    return board
