"""The .fgs format, which local snapshots and signed exports share. docs/formats.md describes it.

    relay local 1 SEAL          what it is, the format's version, and the proof of all below
    {"context": ...}            the header
    [[set, key, flag], ...]     any number of lines of flags

Only what a node has already accepted is sealed, so flags are not checked again on the way in.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple, Self

import msgspec
import trio

from relay.flags.entries import read_entries, write_entries
from relay.flags.errors import BadDocument
from relay.flags.evaluation import HashVersion
from relay.flags.flag import Changes, Flag, FlagId
from relay.state.clients import Client
from relay.state.freshness import Freshness
from relay.state.source import Lineage, Source
from relay.state.store import Store
from relay.wire.clients import decode_clients, encode_clients

type Kind = Literal["local", "export"]

VERSION = 1
FLAGS_PER_LINE = 1000  # A millisecond or two to encode, which is how long the event loop is held.

_KINDS = {b"local": "a local snapshot", b"export": "a signed export"}
_FIRST_LINE_BYTES = 256


class BadFile(ValueError):
    """Why a stored file cannot be used, in words that follow its name."""


class Header(msgspec.Struct, kw_only=True):
    """What a source holds besides flags. Each kind of file adds its own way of telling the time."""

    context: dict[str, Any]
    clients: msgspec.Raw
    sources: list[bytes]
    sources_complete: bool
    fractional: HashVersion | None

    @classmethod
    def of(cls, source: Source, **more: Any) -> Self:
        return cls(
            context=source.context,
            clients=msgspec.Raw(encode_clients(source.clients, trio.current_time())),
            sources=sorted(source.lineage.sources),
            sources_complete=source.lineage.sources_complete,
            fractional=source.lineage.fractional,
            **more,
        )

    def read_clients(self, written: float) -> tuple[Client, ...]:
        """`written` is when the header was, on trio's clock."""
        try:
            return decode_clients(bytes(self.clients), written)
        except (ValueError, RecursionError) as error:
            raise BadFile(f"its clients are unreadable: {error}") from None


class Contents(NamedTuple):
    header: Header
    flags: Changes
    clients: tuple[Client, ...]

    def fill(self, store: Store, source: Source, freshness: Freshness) -> Changes:
        """Replace all that the source holds."""
        header = self.header
        source.freshness, source.context, source.clients = freshness, header.context, self.clients
        source.lineage = Lineage(
            source.lineage.path,
            frozenset(header.sources),
            header.sources_complete,
            header.fractional,
        )
        changes = {**dict.fromkeys(source.flags), **self.flags}
        store.commit(source, changes)
        return changes


def known_current_at(freshness: Freshness) -> float:
    """An open stream counts from its last proof of life, since a file cannot take a claim back."""
    if freshness.stale_since is not None:
        return freshness.stale_since
    return min(freshness.proven_at, trio.current_time())


def label(kind: Kind) -> bytes:
    """How a file starts. A seal covers it, so none can pass for another kind or version."""
    return b"relay %b %d " % (kind.encode(), VERSION)


def first_line(kind: Kind, seal: str) -> bytes:
    return label(kind) + seal.encode() + b"\n"


def split(kind: Kind, data: bytes) -> tuple[str, bytes]:
    """Return the seal and the payload, of which nothing has been read."""
    first, newline, _ = data[:_FIRST_LINE_BYTES].partition(b"\n")
    match first.split(b" ", 3):
        case [b"relay", found, version, seal] if newline and found in _KINDS and version.isdigit():
            if found != kind.encode():
                raise BadFile(f"it is {_KINDS[found]}, not {_KINDS[kind.encode()]}")
            if version != b"%d" % VERSION:
                raise BadFile(
                    f"its format is version {version.decode()}, and this release reads {VERSION}"
                )
            return seal.decode(errors="replace"), data[len(first) + 1 :]
    raise BadFile(f"it is not {_KINDS[kind.encode()]}" if data else "it is empty")


async def encode(header: Header, changes: Iterable[tuple[FlagId, Flag | None]]) -> list[bytes]:
    """The payload's lines. This stays on the loop, a line a turn: in a thread it would take the
    GIL for 5 ms at each of a fan-out's sends."""
    lines = [msgspec.json.encode(header) + b"\n"]
    for batch in itertools.batched(changes, FLAGS_PER_LINE, strict=False):
        lines += [entries + b"\n" for entries in write_entries(dict(batch), 1 << 20)]
        await trio.lowlevel.checkpoint()
    return lines


def decode_header[H: Header](payload: bytes, shape: type[H]) -> H:
    try:
        return msgspec.json.decode(payload[: payload.index(b"\n")], type=shape)
    except (ValueError, RecursionError) as error:
        raise BadFile(f"its header is unreadable: {error}") from None


async def decode_flags(payload: bytes) -> dict[FlagId, Flag | None]:
    changes: dict[FlagId, Flag | None] = {}
    for line in payload.split(b"\n")[1:-1]:
        changes.update(_read_line(line))
        await trio.lowlevel.checkpoint()
    return changes


class _Sourced(msgspec.Struct):
    source: str = ""


_read_source = msgspec.json.Decoder(_Sourced).decode


def _read_line(line: bytes) -> Iterator[tuple[FlagId, Flag | None]]:
    try:
        for flag_id, json in read_entries(line):
            if json is None:
                yield flag_id, None
            else:
                flag = Flag.encoded(flag_id, _read_source(json).source, json)
                yield flag.id, flag
    except (BadDocument, ValueError, RecursionError) as error:
        raise BadFile(f"its flags are unreadable: {error}") from None
