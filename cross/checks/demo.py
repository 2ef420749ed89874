"""What a demo that works prints."""

import re

from .support import expect

# Its uplink is up for 4 seconds and down for 5; the rest is for a slow machine.
DEMO = ("demo", "--duration", "25s")


def expect_demo(printed, where):
    outage = re.search(r"DOWN +polled +(\d+) .*queued +[1-9]", printed)
    arrived = [int(count) for count in re.findall(r"arrived +(\d+), no gap", printed)]
    expect(
        outage and max(arrived, default=0) >= int(outage[1]),
        f"{where}: the demo's backlog grows, and drains with no gap",
    )
