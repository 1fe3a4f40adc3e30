"""A point in time that can be stored, and that a clock set back cannot make look recent."""

import functools
import time
from pathlib import Path
from typing import Self

import msgspec

_CLOCK = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


def uptime() -> float:
    """Seconds since boot, time spent suspended included. Nobody can set it."""
    return time.clock_gettime(_CLOCK)


class Moment(msgspec.Struct, frozen=True):
    unix: float
    boot: str | None
    """Names the boot that `uptime` counts from, where the system can."""
    uptime: float

    @classmethod
    def now(cls) -> Self:
        return cls(time.time(), _boot_id(), uptime())

    def since(self, earlier: Moment) -> float:
        """Seconds. Where the clocks disagree, it is the longer time."""
        by_the_wall = self.unix - earlier.unix
        if self.boot is not None and self.boot == earlier.boot and self.uptime >= earlier.uptime:
            return max(by_the_wall, self.uptime - earlier.uptime)
        if by_the_wall < 0:  # The clock is wrong, and all we know is that a boot lies between.
            return max(-by_the_wall, self.uptime)
        return by_the_wall


@functools.cache
def _boot_id() -> str | None:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return None
