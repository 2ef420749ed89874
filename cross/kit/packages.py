"""The .deb and the tarball, which hold the same tree."""

import gzip
import hashlib
import tarfile
import tempfile
import tomllib
from pathlib import Path

from . import config, services
from .host import CHECKOUT, WORK, need, output, run

DIST = WORK / "dist"
COMPLETIONS = {
    "bash": "bash-completion/completions/tagferry",
    "zsh": "zsh/vendor-completions/_tagferry",
    "fish": "fish/vendor_completions.d/tagferry.fish",
}


def crate():
    return tomllib.loads((CHECKOUT / "Cargo.toml").read_text())["package"]


def make(board, binary):
    """Returns the paths of the packages. A board with procd has no dpkg, and gets no .deb."""
    DIST.mkdir(parents=True, exist_ok=True)
    variant = "" if board.name.startswith("generic-") else f"_{board.name}"
    stem = f"tagferry_{crate()['version']}{variant}_{board.target.debian}"
    with tempfile.TemporaryDirectory() as folder:
        tree = Path(folder, stem)
        _write(tree, _contents(board, binary))
        made = [_tarball(tree)]
        if board.init == "systemd":
            made.append(_deb(tree, board))
    packages = sorted(DIST.glob("tagferry_*"))
    (DIST / "SHA256SUMS").write_text(_checksums("sha256", packages, DIST))
    return made


def _contents(board, binary):
    command = board.target.command(binary)
    starter = config.parse(config.STARTER.read_bytes(), config.STARTER)
    config.apply_profile(starter, board)
    files = {
        "usr/bin/tagferry": binary.read_bytes(),
        "usr/lib/systemd/system/tagferry.service": services.systemd(starter),
        "usr/share/tagferry/tagferry.procd": services.procd(starter),
        "usr/share/tagferry/starter.toml": starter.as_string().encode(),
        "usr/share/tagferry/setup": (services.FILES / "postinst").read_bytes(),
        "usr/share/man/man1/tagferry.1.gz": gzip.compress(f"{output(*command, 'man')}\n".encode(), mtime=0),
        "usr/share/doc/tagferry/copyright": b"\n".join(
            map(Path.read_bytes, sorted(CHECKOUT.glob("LICENSE*")))
        ),
    }
    for shell, path in COMPLETIONS.items():
        files[f"usr/share/{path}"] = f"{output(*command, 'completions', shell)}\n".encode()
    return files


def _write(tree, files):
    for name, data in files.items():
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        (tree / name).write_bytes(data)
    for path in (tree, *tree.rglob("*")):
        runs = path.is_dir() or path.read_bytes().startswith((b"#!", b"\x7fELF"))
        path.chmod(0o755 if runs else 0o644)


def _files(tree):
    return sorted(path for path in tree.rglob("*") if path.is_file())


def _checksums(algorithm, paths, base):
    digest = lambda path: hashlib.new(algorithm, path.read_bytes()).hexdigest()
    return "".join(f"{digest(path)}  {path.relative_to(base)}\n" for path in paths)


def _tarball(tree):
    def owned_by_root(member):
        member.uid = member.gid = 0
        member.uname = member.gname = "root"
        return member

    path = DIST / f"{tree.name}.tar.gz"
    with tarfile.open(path, "w:gz", format=tarfile.USTAR_FORMAT) as archive:
        # No entries for folders: unpacked over /, they would change the system's own.
        for file in _files(tree):
            archive.add(file, file.relative_to(tree.parent), filter=owned_by_root)
    return path


def _deb(tree, board):
    need({"dpkg-deb": "dpkg"})
    control = {
        "Package": "tagferry",
        "Version": crate()["version"].replace("-", "~"),
        "Architecture": board.target.debian,
        "Maintainer": "The tagferry project",
        "Installed-Size": sum(path.stat().st_size // 1024 + 1 for path in _files(tree)),
        "Depends": "passwd",
        "Section": "net",
        "Priority": "optional",
        "Description": f"edge gateway for Modbus, MQTT and NATS\n {crate()['description']}.",
    }
    files = {name: (services.FILES / name).read_bytes() for name in ("postinst", "prerm", "postrm")}
    files["control"] = "".join(f"{key}: {value}\n" for key, value in control.items()).encode()
    files["md5sums"] = _checksums("md5", _files(tree), tree).encode()
    _write(tree / "DEBIAN", files)
    path = DIST / f"{tree.name}.deb"
    # Before Debian 12, dpkg cannot read zstd, which is Ubuntu's default.
    run("dpkg-deb", "--root-owner-group", "-Zxz", "--build", tree, path, stdout=2)
    return path
