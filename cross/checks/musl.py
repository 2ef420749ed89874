"""The benchmark with the x86-64 musl build, and in turn with the glibc build."""

import os
import statistics

from kit import compiler
from kit.host import CHECKOUT, Failure, output, say
from kit.targets import TARGETS

from .support import expect

LEAST_SPEED, ROUNDS = 0.85, 5
# The second allocates for every event, which is where C libraries differ most.
WORKS = ("Listener to MQTT", "The same, filter and template")
MOST_MEMORY = {
    ("Idle", "RSS, MiB"): 12,
    ("Backlog", "peak RSS with 1 million, MiB"): 32,
    ("Backlog", "with 10 million, times that"): 1.1,
    **{(work, "peak RSS, MiB"): 32 for work in WORKS},
}


class Figures(dict):
    def __missing__(self, key):
        raise Failure(f"the benchmark printed no figure {key}")


def bench(env, *scenarios):
    """One round's figures, by work and name."""
    figures, work = Figures(), ""
    for row in output(
        CHECKOUT / "benches" / "run", "--rounds=1", *scenarios, env=os.environ | env
    ).splitlines():
        cells = [cell.strip() for cell in row.split("|")]
        if cells[3:] and cells[3][:1].isdigit():
            work = cells[1] or work
            figures[work, cells[2]] = float(cells[3])
    return figures


def check(_folder):
    musl = {"TAGFERRY_COMMAND": os.path.relpath(compiler.build(TARGETS["x86_64"]), CHECKOUT)}
    pairs = [(bench(musl, "forwarding"), bench({}, "forwarding")) for _ in range(ROUNDS)]
    claims = {}
    for work in WORKS:
        rate, cpu = (
            statistics.median(ours[work, name] / theirs[work, name] for ours, theirs in pairs)
            for name in ("events/s", "CPU µs per event")
        )
        claims[f"{work}: {rate:.0%} of the glibc build's rate, at {cpu:.0%} of its CPU"] = rate >= LEAST_SPEED
    memory = bench(musl, "latency", "backlog")
    memory.update(pairs[0][0])
    for key, most in MOST_MEMORY.items():
        claims[f"{': '.join(key)}: {memory[key]:g}, at most {most}"] = memory[key] <= most
    for claim, holds in claims.items():
        say(f"{'ok' if holds else 'NOT SO'}: {claim}")
    expect(all(claims.values()), "the musl build meets every figure")
