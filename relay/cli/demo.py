"""Run an origin, a relay and an edge on this machine, and say what to try.

  relay demo
  relay demo --port 9000 --outage-secs 10

It needs no files and no network, and leaves nothing behind. Ctrl-C ends it.
"""

import functools
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from pathlib import Path

import httpx
import trio

from relay.cli import Failure

START_SECS = 30

FLAGS = """\
flags:
  new-checkout:
    state: ENABLED
    variants: {on: true, off: false}
    defaultVariant: on
  banner:
    state: ENABLED
    variants: {plain: Welcome, staff: "Welcome, colleague"}
    defaultVariant: plain
    targeting:
      if: [{ends_with: [{var: email}, "@example.com"]}, staff, null]
"""

GUIDE = """
Three nodes are running, each in its own process:

    flags.yaml -> origin :{origin} -> relay :{relay} -> edge :{edge}

Try these in another terminal.

1. Read the flags at the edge. The FluxGate-Config-Age header says how old they are.

    curl -i localhost:{edge}/v1/flags

2. Edit {flags} and read them again. A provider sees the edit at once, given

    FLAGD_RESOLVER=in-process FLAGD_SYNC_PORT={edge}

3. See the whole tree, live: http://localhost:{origin}/fleet

4. Cause an outage. The edge serves on and its age grows; the origin returns in {outage:g} s.

    kill -9 {pid}
    curl -s localhost:{edge}/health/detail

5. Fire a kill switch at the relay while the origin is down, and see the edge obey.

    {command} override set banner "Back soon" --for 10m --state-dir {state}
    {command} get --url localhost:{edge}

Ctrl-C ends the demo.
"""


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--port",
        type=int,
        default=8015,
        help="the edge's port; the other two take the next free ones (8015)",
    )
    parser.add_argument(
        "--outage-secs", type=float, default=60, help="how long a killed node stays down (60)"
    )


def run(arguments: Namespace) -> None:
    with tempfile.TemporaryDirectory(prefix="relay-demo-") as folder:
        failure = trio.run(_demo, Path(folder), _free_ports(arguments.port), arguments.outage_secs)
    if failure:
        raise Failure(failure)


async def _demo(folder: Path, ports: list[int], outage_secs: float) -> str | None:
    edge, relay, origin = ports
    flags = folder / "flags.yaml"
    flags.write_text(FLAGS)
    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals:
        async with trio.open_nursery() as nursery:
            keep = functools.partial(nursery.start, _keep_running, folder, outage_secs)
            with trio.move_on_after(START_SECS) as timer:
                pid = await keep("origin", origin, flags.name)
                await keep("relay", relay, f"grpc://127.0.0.1:{origin}")
                await keep("edge", edge, f"grpc://127.0.0.1:{relay}")
            if not timer.cancelled_caught:
                where = {
                    "origin": origin,
                    "relay": relay,
                    "edge": edge,
                    "flags": shlex.quote(str(flags)),
                    "state": shlex.quote(str(folder / "relay")),
                    "command": _this_command(),
                }
                print(GUIDE.format(**where, pid=pid, outage=outage_secs), flush=True)
                await anext(signals)
            nursery.cancel_scope.cancel()
    return f"the nodes were not ready in {START_SECS} s" if timer.cancelled_caught else None


async def _keep_running(
    folder: Path,
    outage_secs: float,
    name: str,
    port: int,
    uri: str,
    *,
    task_status: trio.TaskStatus[int],
) -> None:
    """Starts, with the process's id, once the node is ready."""
    settings = folder / f"{name}.toml"
    settings.write_text(
        f'name = "{name}"\nsync_port = {port}\nstate_dir = "{name}"\ndrain_secs = 0\n'
        f'retry.max_secs = 2\nsources = [{{uri = "{uri}"}}]\n'
    )
    command = [sys.executable, "-m", "relay", "serve", "--config", str(settings)]
    run_node = functools.partial(
        trio.run_process, command, check=False, stderr=subprocess.PIPE, start_new_session=True
    )
    first = True
    while True:
        async with trio.open_nursery() as nursery:
            process = await nursery.start(run_node)
            nursery.start_soon(_show_log, name, process.stderr)
            if first:
                await _until_ready(port)
                task_status.started(process.pid)
            else:
                print(f"The {name} is back, as process {process.pid}.", flush=True)
        first = False
        print(f"The {name} is down, and will be back in {outage_secs:g} s.", flush=True)
        await trio.sleep(outage_secs)


async def _show_log(name: str, log: trio.abc.ReceiveStream) -> None:
    unfinished = b""
    async for data in log:
        *lines, unfinished = (unfinished + data).split(b"\n")
        for line in lines:
            print(f"{name:>6} | {line.decode(errors='replace')}", flush=True)


async def _until_ready(port: int) -> None:
    async with httpx.AsyncClient(trust_env=False) as client:
        while True:
            try:
                if (await client.get(f"http://127.0.0.1:{port}/readyz")).is_success:
                    return
            except httpx.TransportError:
                pass
            await trio.sleep(0.05)


def _this_command() -> str:
    """As another terminal can run it, where this one's environment may not be active."""
    script = Path(sys.executable).with_name("relay")
    return shlex.join([str(script)] if script.exists() else [sys.executable, "-m", "relay"])


def _free_ports(first: int) -> list[int]:
    ports = []
    for port in range(max(first, 1), min(first + 100, 65536)):
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        ports.append(port)
        if len(ports) == 3:
            return ports
    raise Failure(f"there are no three free ports from {first} up; try --port", exit_code=2)
