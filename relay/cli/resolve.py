"""Work out every flag's value for one host or service, for programs that have no SDK.

  relay resolve hostname=web-1 cluster=eu version=8.1.2
  relay resolve hostname=web-1 --out /etc/shop/flags.json --watch

The output is {"format": 1, "generation": N, "values": {KEY: VALUE}}, overrides included. A flag
that gives no value is left out. The file is replaced in one step, and only when a value changes.
"""

import os
import signal
import stat
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

import msgspec
import trio

from relay.cli import Failure
from relay.cli.follow import following
from relay.cli.remote import Remote, add_options, add_selector
from relay.flags.evaluation import CompiledFlag
from relay.flags.flag import Flag, canonical
from relay.flags.selector import Selector
from relay.net.errors import printable
from relay.net.tasks import background
from relay.state.clients import Scope
from relay.state.store import Store
from relay.state.view import Lens
from relay.storage.disk import write_atomically

CLOCK_SECS = 1  # A rule may read the time, which counts whole seconds.

_EVERYTHING = Lens(Scope(), Selector())


class Resolved(msgspec.Struct, forbid_unknown_fields=True):
    format: Literal[1]
    generation: int
    values: dict[str, Any]


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "dimensions",
        nargs="*",
        type=_dimension,
        metavar="DIMENSION=VALUE",
        help="an attribute of the evaluation context; a dot means nesting",
    )
    add("--out", type=Path, metavar="FILE", help="write here, and print nothing")
    add("--watch", action="store_true", help="keep running, and follow every change")
    add_selector(parser)
    add_options(parser)


def run(arguments: Namespace) -> None:
    trio.run(_resolve, Remote(arguments, operator=True), arguments)


async def _resolve(remote: Remote, arguments: Namespace) -> None:
    out: Path | None = arguments.out
    resolver = _Resolver(_nested(arguments.dimensions))
    last = _read(out) if out else None
    async with following(remote, arguments.selector) as state, background() as nursery:
        store = state.store
        if arguments.selector and not store.view(_EVERYTHING):
            raise Failure(f"no flag matches the selector {arguments.selector!r}")
        nursery.start_soon(store.overrides.expire_on_time)
        nursery.start_soon(_cancel_on_sigterm, nursery.cancel_scope)
        while True:
            values = resolver.values(store)
            if last is None or canonical(values) != canonical(last.values):
                last = Resolved(1, last.generation + 1 if last else 1, values)
                _write(last, out, one_line=arguments.watch)
            if not arguments.watch:
                return
            with trio.move_on_after(CLOCK_SECS):
                await store.changed.wait()


class _Resolver:
    def __init__(self, dimensions: Mapping[str, Any]) -> None:
        self._dimensions = dimensions
        self._compiled: dict[tuple[Flag, str], CompiledFlag] = {}
        self._errors: dict[str, str] = {}

    def values(self, store: Store) -> dict[str, Any]:
        # As in a provider, the node's context beats the caller's.
        context = {**self._dimensions, **msgspec.json.decode(store.context.value)}
        hashing = store.fractional
        self._compiled = {
            (flag, hashing): self._compiled.get((flag, hashing)) or CompiledFlag(flag, hashing)
            for flag in store.view(_EVERYTHING)
        }
        results = [compiled.evaluate(context) for compiled in self._compiled.values()]
        errors = {result.key: result.details for result in results if result.error}
        for key, details in sorted(errors.items() - self._errors.items()):
            print(printable(f"relay resolve: {key!r} is left out: {details}"), file=sys.stderr)
        self._errors = errors
        return {result.key: result.value for result in results if result.variant is not None}


def _dimension(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals or not all(name.split(".")):
        raise ArgumentTypeError(f"{text!r} is not like hostname=web-1")
    return name, value


def _nested(dimensions: Iterable[tuple[str, str]]) -> dict[str, Any]:
    context: dict[str, Any] = {}
    for name, value in dimensions:
        *outer, last = name.split(".")
        place = context
        for part in outer:
            place = place.setdefault(part, {}) if isinstance(place, dict) else place
        if not isinstance(place, dict) or last in place:
            raise Failure(f"{name} clashes with an earlier dimension", exit_code=2)
        place[last] = value
    return context


def _read(path: Path) -> Resolved | None:
    """What an earlier run wrote, so that the generation goes on from there."""
    try:
        text = path.read_text("utf-8-sig")
        return msgspec.json.decode(text, type=Resolved) if text.strip() else None
    except FileNotFoundError:
        return None
    except OSError as error:
        raise Failure(f"cannot read {path}: {error.strerror}") from None
    except ValueError:
        raise Failure(f"{path} was not written by relay resolve, and is left as it is") from None


def _write(resolved: Resolved, path: Path | None, *, one_line: bool) -> None:
    json = canonical(resolved)
    if path is None:
        sys.stdout.buffer.write((json if one_line else msgspec.json.format(json)) + b"\n")
        sys.stdout.buffer.flush()
        return
    os.umask(umask := os.umask(0))
    try:
        mode = stat.S_IMODE(path.stat().st_mode) if path.exists() else 0o666 & ~umask
        write_atomically(path.resolve(), msgspec.json.format(json) + b"\n", mode=mode)
    except OSError as error:
        raise Failure(f"cannot write {path}: {error.strerror}") from None


async def _cancel_on_sigterm(scope: trio.CancelScope) -> None:
    with trio.open_signal_receiver(signal.SIGTERM) as signals:
        await anext(signals)
    scope.cancel()
