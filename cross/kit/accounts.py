"""The service's user, added without running anything of the box's."""

from .host import Failure
from .roots.base import File

USER = "tagferry"
SERIAL_GROUP = "dialout"
SYSTEM_IDS = range(999, 99, -1)


def ensure(root):
    """Returns the user's uid and gid, and the steps that add what is missing."""
    tables = {path: root.read(path).decode("latin-1").splitlines() for path in ("/etc/group", "/etc/passwd")}
    changed = set()

    def id_of(name, path, rest):
        ids = {
            row[0]: int(row[2])
            for row in (line.split(":") for line in tables[path])
            if row[2:] and row[2].isdigit()
        }
        if name in ids:
            return ids[name]
        free = next((number for number in SYSTEM_IDS if number not in ids.values()), None)
        if free is None:
            raise Failure(f"{path} has no free system id")
        # A `*` here locks the account, with no line needed in the shadow file.
        tables[path].append(f"{name}:*:{free}:{rest}")
        changed.add(path)
        return free

    id_of(SERIAL_GROUP, "/etc/group", "")
    gid = id_of(USER, "/etc/group", "")
    uid = id_of(USER, "/etc/passwd", f"{gid}::/nonexistent:/bin/false")
    steps = [
        File(path, "\n".join([*lines, ""]).encode("latin-1"))
        for path, lines in tables.items()
        if path in changed
    ]
    return (uid, gid), steps
