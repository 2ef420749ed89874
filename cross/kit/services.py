"""Service files, filled in for one config."""

from . import config
from .host import CHECKOUT

FILES = CHECKOUT / "cross" / "files"
# The limit also counts the kernel's socket buffers and pages that wait to be written. It is there
# to stop a leak from taking the box down, and must never be what a healthy gateway runs into.
MEMORY_LIMIT_FACTOR = 3


def _memory_max(document):
    return f"{MEMORY_LIMIT_FACTOR * config.memory_bytes(document) >> 20}M"


def _render(name, document):
    text = (FILES / name).read_text()
    return (
        text.replace("@DATA_DIR@", config.data_dir(document))
        .replace("@MEMORY_MAX@", _memory_max(document))
        .encode()
    )


def systemd(document):
    return _render("tagferry.service", document)


def procd(document):
    return _render("tagferry.procd", document)
