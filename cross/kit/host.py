"""Running programs on this machine, and failing with a message instead of a traceback."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
WORK = CHECKOUT / os.environ.get("CARGO_TARGET_DIR", "target") / "cross"

# Debian keeps debugfs, mke2fs and sfdisk out of an ordinary user's PATH.
os.environ["PATH"] += ":/usr/sbin:/sbin"


class Failure(Exception):
    """Something that the user can mend; the text says how."""


def main(command):
    try:
        command()
    except (Failure, OSError) as failure:
        sys.exit(f"error: {failure}")
    except KeyboardInterrupt:
        sys.exit(130)


def say(text):
    print(text, file=sys.stderr, flush=True)


def run(*command, **options):
    """Runs a program to its end, and fails if it does."""
    words = [str(word) for word in command]
    done = subprocess.run(words, check=False, **options)
    if done.returncode:
        raise Failure(f"`{shlex.join(words)}` failed with status {done.returncode}")
    return done


def output(*command, **options):
    return run(*command, stdout=subprocess.PIPE, text=True, **options).stdout.strip()


def succeeds(*command):
    return (
        bool(shutil.which(command[0]))
        and not subprocess.run(command, check=False, capture_output=True).returncode
    )


def need(packages):
    """Installs the Debian package of each missing program, or names it where that takes a password."""
    missing = sorted({package for program, package in packages.items() if not shutil.which(program)})
    if not missing:
        return
    sudo = [] if os.geteuid() == 0 else ["sudo", "-n"]
    if not succeeds(*sudo, "apt-get", "--version"):
        raise Failure(f"install these first: sudo apt-get install {' '.join(missing)}")
    say(f"Installing {', '.join(missing)}")
    apt = [*sudo, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq", "-oDPkg::Lock::Timeout=300"]
    run(*apt, "update")
    run(*apt, "install", "--no-install-recommends", *missing, stdout=subprocess.DEVNULL)


def from_pypi(*pins):
    """A folder of this checkout with these packages in it."""
    folder = WORK / "-".join(pin.replace("==", "-") for pin in pins)
    if not folder.exists():
        say(f"Installing {' and '.join(pins)} in {folder}")
        need({"pip3": "python3-pip"})
        run("pip3", "install", "--quiet", "--target", folder, *pins)
    return folder
