"""Runs the relay and its peers side by side, and prints how they compare."""

import argparse
import dataclasses
import gc
import json
import os
import platform
import resource
import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import Failure, rows
from benchmarks.process import LOAD_CORE, SERVER_CORE
from benchmarks.report import Table
from benchmarks.run import Run, if_installed
from benchmarks.servers import Servers


def parse_arguments() -> argparse.Namespace:
    def listing(group: dict[str, rows.Row]) -> str:
        return "\n".join(f"  {name:18}{row.__doc__}" for name, row in group.items())

    parser = argparse.ArgumentParser(
        prog="scripts/bench",
        description=__doc__,
        epilog=f"rows:\n{listing(rows.DEFAULT)}\n\nonly when named:\n{listing(rows.ON_REQUEST)}\n\n"
        "Set FLAGD_BIN to compare with flagd. The exit code is 1 if a row could not be measured.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="ROW", help="a row, or a group such as `fanout`")
    add("--quick", action="store_true", help="fewer rounds, and no fan-out by flagd")
    add("--profile", type=Path, metavar="DIR", help="profile the relay, and keep the profiles here")
    add("--minutes", type=float, default=20, help="the length of `soak` (default: 20)")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="print one JSON document")
    output.add_argument(
        "--markdown", action="store_true", help="print docs/performance.md's tables"
    )
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if not rows.named(name)]:
        parser.error(f"no row is named {unknown[0]}; there are: {', '.join(rows.ALL)}")
    return arguments


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    shared = ", shared by the server and the load" if LOAD_CORE == SERVER_CORE else ""
    return (
        f"{next(models, platform.machine())}, {os.cpu_count()} cores{shared}, "
        f"Linux {platform.release().partition('-')[0]}, Python {platform.python_version()}"
    )


def measure(run: Run, name: str) -> tuple[Table, bool]:
    row = rows.ALL[name]
    table = Table(f"{row.__doc__} ({name})")
    gc.collect()
    try:
        with if_installed(table):
            row(run, table)
    except (Failure, OSError) as error:
        table.notes += [f"FAILED: {error}", *getattr(error, "__notes__", ())]
        return table, False
    return table, True


def main() -> int:
    arguments = parse_arguments()
    names = [row for name in arguments.names for row in rows.named(name)] or rows.DEFAULT
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers are stopped.
    os.sched_setaffinity(0, {LOAD_CORE})
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    gc.disable()  # A collection in the generator would count against the server.
    if arguments.profile:
        arguments.profile.mkdir(parents=True, exist_ok=True)

    if not arguments.json:
        print(f"{machine()}.\n")
    started = time.monotonic()
    tables, failed = {}, []
    # Not in /tmp, which is often memory: the relay's writes should reach a disk.
    with tempfile.TemporaryDirectory(prefix="relay-bench-", dir="/var/tmp") as scratch:
        run = Run(Servers(Path(scratch), arguments.profile), arguments.quick, arguments.minutes)
        for name in dict.fromkeys(names):
            row_started = time.monotonic()
            tables[name], measured = measure(run, name)
            print(f"{name} took {time.monotonic() - row_started:.0f} s", file=sys.stderr)
            if not measured:
                failed.append(name)
            if not arguments.json:
                print(tables[name].render(markdown=arguments.markdown), flush=True)

    if arguments.json:
        found = {name: dataclasses.asdict(table) for name, table in tables.items()}
        print(json.dumps({"machine": machine(), "rows": found, "failed": failed}, indent=2))
    verdicts = [result.met for table in tables.values() for result in table.results]
    print(
        f"{verdicts.count(True)} targets met, {verdicts.count(False)} missed, "
        f"{len(failed)} rows failed, in {time.monotonic() - started:.0f} s",
        file=sys.stderr,
    )
    return 1 if failed else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
