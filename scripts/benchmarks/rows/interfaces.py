"""Each kind of source, each kind of stream and each command, at every size."""

import itertools
import os
import subprocess
import sys
import textwrap
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path

import msgspec
import yaml

from benchmarks import Failure, fanout
from benchmarks.backend import Backend
from benchmarks.flags import Change, Flags
from benchmarks.load.client import Client, Endpoint, Listener
from benchmarks.load.crowd import Crowd, Timing
from benchmarks.load.probe import Probe
from benchmarks.load.watchers import RpcWatcher, SseWatcher
from benchmarks.report import Table
from benchmarks.rows.wide import FLAG_COUNTS, SEED
from benchmarks.run import Run

POLL_SECS = 0.25
SOURCES = {
    "deltas": "a backend with deltas",
    "snapshots": "a backend with snapshots",
    "grpc": "a node, by gRPC",
    "ws": "a node, by WebSocket",
    "http": "a node, polled",
    "json": "a JSON file",
    "yaml": "a YAML file",
}


def sources(run: Run, table: Table) -> None:
    """One edit, from each kind of source to one subscriber"""
    for (kind, label), count in itertools.product(SOURCES.items(), FLAG_COUNTS):
        with _fed_by(run, kind, Flags(count, seed=SEED)) as relay:
            fanout.subscribe(run, relay, 1, deltas=True)
            timing = relay.median(1 if run.quick else 3)
            with Probe(relay.crowd.server.port) as probe:
                probe.longest_wait()
                relay.once()
                wait = {"longest wait, ms": probe.longest_wait() * 1000}
        table.figures[f"{label}, {count:,} flags"] = timing.figures() | wait
    table.notes.append(
        f"A URL is polled every {POLL_SECS} s here. A file is looked at every 0.1 s, and must then "
        "lie still for 50 ms. The CPU is that of the last node alone."
    )


@contextmanager
def _fed_by(run: Run, kind: str, flags: Flags) -> Iterator[fanout.Fanout]:
    with ExitStack() as stack:
        backend = stack.enter_context(
            Backend(flags, "snapshots" if kind == "snapshots" else "deltas")
        )
        source, prepare = {"uri": f"grpc://{backend.address}"}, backend.prepare
        if kind in ("json", "yaml"):
            file = run.servers.folder() / f"flags.{kind}"
            source, prepare = {"uri": str(file)}, partial(_prepare_edit, file, flags)
            prepare(None)()
        elif kind in ("grpc", "ws", "http"):
            parent = stack.enter_context(run.servers.relay(backend))
            source = {"uri": f"{kind}://127.0.0.1:{parent.port}{'/v1/flags' * (kind == 'http')}"}
        settings = {"sources": [{**source, "interval_secs": POLL_SECS}]}
        server = stack.enter_context(run.servers.relay(backend, **settings))
        yield fanout.Fanout(flags, stack.enter_context(Crowd[Listener](server)), prepare)


def _prepare_edit(file: Path, flags: Flags, _: Change | None) -> Callable[[], None]:
    draft = file.with_name("draft")
    draft.write_bytes(_as_yaml(flags) if file.suffix == ".yaml" else flags.document())
    return partial(os.replace, draft, file)


def _as_yaml(flags: Flags) -> bytes:
    entries = (_yaml_entry(key, bytes(flag)) for key, flag in flags.encoded.items())
    return b"flags:\n" + b"".join(entries)


@cache  # Writing YAML takes far longer than reading it.
def _yaml_entry(key: str, json: bytes) -> bytes:
    text = yaml.dump({key: msgspec.json.decode(json)}, Dumper=yaml.CSafeDumper)
    return textwrap.indent(text, "  ").encode()


def streams(run: Run, table: Table) -> None:
    """Joining and one change, for clients that evaluate at the node"""
    for count in FLAG_COUNTS:
        flags = Flags(count, seed=SEED)
        with fanout.relay(run, flags) as relay, Crowd[Client](relay.crowd.server) as crowd:
            address, key_bytes = Endpoint(crowd.server.port), sum(map(len, flags.keys))
            kinds = {
                "RPC": partial(RpcWatcher, address, key_bytes),
                "SSE": partial(SseWatcher, address),
            }
            for (kind, connect), clients in itertools.product(kinds.items(), (1, 1000, 10_000)):
                if kind == "RPC" and count * clients > 1e8:
                    continue
                joining = crowd.join(clients, lambda _, connect=connect: connect())
                changes = (flags.change() for _ in range(1 if run.quick else 3))
                timing = Timing.median(
                    crowd.await_change(change.keys[0].encode(), relay.prepare(change))
                    for change in changes
                )
                crowd.disperse()
                crowd.server.wait_until_idle()
                label = f"{count:,} flags, {clients:,} {kind}"
                table.figures[label] = {"join ms": joining.secs * 1000, **timing.figures()}
    table.notes.append(
        "Left out: 10,000 RPC clients at 100,000 flags, who are each sent every key."
    )


def commands(run: Run, table: Table) -> None:
    """Milliseconds for each command, from its start to its exit"""
    figures: dict[str, dict[str, float]] = {}
    for count in FLAG_COUNTS:
        flags, folder = Flags(count, seed=SEED), run.servers.folder()
        (folder / "flags.json").write_bytes(flags.document())
        (folder / "flags.yaml").write_bytes(_as_yaml(flags))
        trusted = _command(folder, "keygen --out key").strip()
        key = next(key for key in flags.keys if "on" in flags[key]["variants"])
        with Backend(flags) as backend, run.servers.relay(backend, folder=folder) as relay:
            lines = {
                "check, JSON": "check flags.json",
                "check, YAML": "check flags.yaml",
                "get": "get --state-dir state",
                "status": "status --state-dir state",
                "usage": "usage --state-dir state",
                "resolve": "resolve country=DE --state-dir state",
                "export": f"export 127.0.0.1:{relay.port} --key key --out export.fgs",
                "verify": f"verify export.fgs --trusted-key {trusted}",
                "override set": f"override set {key} off --state-dir state",
            }
            for name, line in lines.items():
                started = time.perf_counter()
                _command(folder, line)
                millis = (time.perf_counter() - started) * 1000
                figures.setdefault(name, {})[f"{count:,} flags"] = millis
    table.figures.update(figures)


def _command(folder: Path, line: str) -> str:
    command = [sys.executable, "-m", "relay", *line.split()]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        raise Failure(f"relay {line} exited with {done.returncode}: {done.stderr[-500:]}")
    return done.stdout
