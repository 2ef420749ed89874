"""The two ways to install with cargo alone."""

import tarfile

from kit import packages
from kit.host import CHECKOUT, WORK, output, run

from .demo import DEMO, expect_demo

BUILD = WORK.parent


def install_and_run(folder, name, *source):
    # Unoptimised and in the checkout's cache, to save minutes: the question is which files are there.
    run(
        "cargo",
        "install",
        "--locked",
        "--debug",
        "--target-dir",
        BUILD,
        "--root",
        folder / name,
        *source,
        cwd=folder,
    )
    expect_demo(output(folder / name / "bin" / "tagferry", *DEMO, cwd=folder), name)


def check(folder):
    commit = output("git", "rev-parse", "HEAD", cwd=CHECKOUT)
    install_and_run(folder, "cargo install --git", "--git", CHECKOUT.as_uri(), "--rev", commit, "tagferry")

    run("cargo", "package", "--locked", "--no-verify", "--allow-dirty", cwd=CHECKOUT)
    crate = f"tagferry-{packages.crate()['version']}"
    with tarfile.open(BUILD / "package" / f"{crate}.crate") as archive:
        archive.extractall(folder)
    install_and_run(folder, "cargo package", "--path", folder / crate)
