"""Show each change to a node's flags as it happens, until Ctrl-C.

  relay watch
  relay watch --url relay.eu:8015 --selector flagSetId=payments
  relay watch --json | jq .key

It sees what a provider sees, overrides included, and reconnects if the node goes away. If its
first attempt fails, it exits with 3, or with 4 for a refused key.
"""

import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from datetime import datetime
from typing import Any

import msgspec
import trio
from grpclib import GRPCError, Status

from relay.cli import Failure
from relay.cli.remote import REFUSED, UNREACHABLE, Remote, add_options, add_selector
from relay.cli.text import plain
from relay.net.errors import LinkError
from relay.net.grpc_client import open_channel
from relay.wire import sync
from relay.wire.generated.flagd.sync.v1 import SyncFlagsRequest, SyncFlagsResponse
from relay.wire.protobuf import parse

RETRY_SECS = 1
MAX_MESSAGE_BYTES = 1 << 30  # The node has applied its own limit.

_ABSENT = object()


class _Document(msgspec.Struct):
    flags: dict[str, msgspec.Raw]


def configure(parser: ArgumentParser) -> None:
    add_selector(parser)
    parser.add_argument("--json", action="store_true", help="print a JSON object for each change")
    add_options(parser)


def run(arguments: Namespace) -> None:
    trio.run(_Watcher(Remote(arguments, operator=True), arguments.selector, arguments.json).run)


class _Watcher:
    def __init__(self, remote: Remote, selector: str, as_json: bool) -> None:
        self._remote, self._selector, self._as_json = remote, selector, as_json
        self._flags: dict[str, msgspec.Raw] | None = None
        self._connected = False

    async def run(self) -> None:
        place = self._remote.place
        while True:
            try:
                await self._follow()
                cause = "it ended the stream"
            except (LinkError, ValueError) as error:
                cause = str(error)
            except GRPCError as error:
                cause = error.message or error.status.name
                if error.status in (Status.UNAUTHENTICATED, Status.PERMISSION_DENIED):
                    raise Failure(f"{place} refused: {cause}", REFUSED) from None
                if error.status in (Status.INVALID_ARGUMENT, Status.NOT_FOUND):
                    raise Failure(cause, exit_code=2) from None
            if self._flags is None:
                raise Failure(f"cannot watch {place}: {cause}", UNREACHABLE)
            if self._connected:
                print(f"lost {place}: {cause}; reconnecting", file=sys.stderr)
            self._connected = False
            await trio.sleep(RETRY_SECS)

    async def _follow(self) -> None:
        remote = self._remote
        async with (
            open_channel(remote.address.host, remote.address.port, tls=remote.tls("h2")) as channel,
            channel.call(
                sync.SYNC_FLAGS, remote.headers.items(), max_message_bytes=MAX_MESSAGE_BYTES
            ) as call,
        ):
            await call.send(bytes(SyncFlagsRequest("relay watch", self._selector)), end=True)
            while (data := await call.receive()) is not None:
                document = parse(SyncFlagsResponse, data).flag_configuration
                self._show(msgspec.json.decode(document, type=_Document).flags)

    def _show(self, new: dict[str, msgspec.Raw]) -> None:
        old, self._flags = new if self._flags is None else self._flags, new
        if not self._connected:
            print(f"watching {len(new)} flags at {self._remote.place}", file=sys.stderr)
        self._connected, now = True, datetime.now().astimezone()
        for key in sorted(old.keys() | new.keys()):
            if old.get(key) == new.get(key):
                continue
            before, after = (msgspec.json.decode(side.get(key, b"null")) for side in (old, new))
            what = "added" if before is None else "removed" if after is None else "changed"
            if self._as_json:
                change = {"time": now.isoformat(), "key": key, "change": what}
                print(json.dumps(change | {"before": before, "after": after}))
            else:
                lines = [
                    f"{now:%H:%M:%S} {key} {what}",
                    *_differences(before or {}, after or before),
                ]
                print(*map(plain, lines), sep="\n    ")
        sys.stdout.flush()


def _differences(before: Any, after: Any, path: str = "") -> Iterator[str]:
    """One line for each value that differs. A rule reads best whole, so it is not taken apart."""
    if isinstance(before, dict) and isinstance(after, dict) and path != "targeting":
        for name in sorted(before.keys() | after.keys()):
            inner = f"{path}.{name}" if path else name
            yield from _differences(before.get(name, _ABSENT), after.get(name, _ABSENT), inner)
        return
    old, new = (
        None if side is _ABSENT else json.dumps(side, ensure_ascii=False)
        for side in (before, after)
    )
    if old != new:  # As text, since 1 == True.
        yield f"{path}: {new}" if old is None else f"{path}: {old} -> {new or '(none)'}"
