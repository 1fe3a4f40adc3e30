"""Runs the relay under cProfile, for the measured parts of a row only.

As a program: `python -m benchmarks.profiling FILE ARGUMENTS...` is `python -m relay ARGUMENTS...`,
which profiles from each SIGUSR1 to the next SIGUSR2, and then writes the profile to FILE.
"""

import contextlib
import cProfile
import pstats
import runpy
import signal
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks.process import Process

SHOWN_FUNCTIONS = 25


class Profiled(Process):
    def __init__(
        self, file: Path, arguments: Sequence[object], *, port: int, env: Mapping[str, str]
    ) -> None:
        command = [sys.executable, "-m", __name__, file, *arguments]
        super().__init__("relay", command, port=port, env=env)
        self._file = file

    @contextlib.contextmanager
    def measured(self) -> Iterator[None]:
        self._file.unlink(missing_ok=True)
        self.child.send_signal(signal.SIGUSR1)
        yield
        self.child.send_signal(signal.SIGUSR2)
        self.wait_until(self._file.exists, "its profile was written")
        stats = pstats.Stats(str(self._file), stream=sys.stderr)
        stats.strip_dirs().sort_stats("tottime").print_stats(SHOWN_FUNCTIONS)


def main() -> None:
    file = Path(sys.argv.pop(1))
    profile = cProfile.Profile()

    def write(*_: object) -> None:
        partial = file.with_suffix(".partial")
        profile.dump_stats(partial)
        partial.replace(file)
        profile.clear()

    signal.signal(signal.SIGUSR1, lambda *_: profile.enable())
    signal.signal(signal.SIGUSR2, write)
    runpy.run_module("relay", run_name="__main__")


if __name__ == "__main__":
    main()
