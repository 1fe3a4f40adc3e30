"""Flags as a JSON list of [flag set, key, definition]: how relay.v1 carries them.

Unlike a flagd document, a list can hold one key in several sets, and can say "deleted".
"""

from collections.abc import Iterator

import msgspec
from msgspec import Raw

from relay.flags.errors import TOO_DEEP, BadDocument
from relay.flags.flag import Changes, FlagId

_DELETED = Raw(b"null")
_decoder = msgspec.json.Decoder(list[tuple[str, str, Raw]])


def write_entries(changes: Changes, part_bytes: int) -> list[bytes]:
    """At least one list, each within `part_bytes` unless it holds a single flag."""
    encode = msgspec.json.Encoder().encode
    parts: list[list[bytes]] = [[]]
    size = 1
    for (flag_set, key), flag in changes.items():
        entry = encode((flag_set, key, Raw(flag.json) if flag else _DELETED))
        size += len(entry) + 1
        if size > part_bytes and parts[-1]:
            parts.append([])
            size = len(entry) + 2
        parts[-1].append(entry)
    return [b"[%b]" % b",".join(part) for part in parts]


def read_entries(data: bytes) -> Iterator[tuple[FlagId, bytes | None]]:
    """Each definition's bytes, exactly as they were sent. Raises BadDocument."""
    try:
        entries = _decoder.decode(data)
    except RecursionError:
        raise BadDocument(TOO_DEEP) from None
    except ValueError as error:
        raise BadDocument(f"unreadable flags: {error}") from None
    for flag_set, key, raw in entries:
        yield (flag_set, key), None if raw == _DELETED else bytes(raw)
