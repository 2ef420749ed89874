"""The three places that flash writes to, each seen as a root filesystem."""

from pathlib import Path

from ..host import Failure
from .folder import Folder
from .image import Image
from .ssh import Ssh


def open_root(destination, partition, ssh_options):
    if destination.startswith("ssh://"):
        return Ssh(destination, ssh_options)
    path = Path(destination)
    if path.is_dir():
        return Folder(path)
    if path.exists():
        return Image(path, partition)
    raise Failure(f"there is no image or folder {destination}; for a running box, write ssh://USER@HOST")
