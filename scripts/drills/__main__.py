"""Break real nodes on loopback, and check that they keep their promises. Needs Linux.

  scripts/drill                    1,000 faults in a tree of eleven nodes
  scripts/drill --faults 40        a short round
  scripts/drill --plant age        with a bug in every node, which the checker has to find
  scripts/drill --kills 200        kill one node during updates, and check each restart

It stops at the first broken promise, exits with 1, and keeps the nodes' logs and state.
"""

import argparse
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import trio

from drills import Violation, kills, storm
from drills.planted import BUGS


def main() -> int:
    parser = argparse.ArgumentParser(
        "scripts/drill", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--faults", type=int, default=1000, metavar="N")
    which.add_argument("--kills", type=int, metavar="N")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--plant", choices=BUGS)
    arguments = parser.parse_args()

    # As for Ctrl-C, so that the nodes are stopped too.
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    sys.stdout.reconfigure(line_buffering=True)
    folder, status = Path(tempfile.mkdtemp(prefix="relay-drill-")), 0
    drill, count = (kills, arguments.kills) if arguments.kills else (storm, arguments.faults)
    try:
        trio.run(drill.run, folder, count, arguments.seed, arguments.plant)
    except* Violation as found:
        while isinstance(found, BaseExceptionGroup):
            found = found.exceptions[0]
        print(f"FAILED: {found}\nThe logs are in {folder}")
        status = 1
    else:
        shutil.rmtree(folder)
    return status


sys.exit(main())
