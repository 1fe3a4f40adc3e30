"""flagd.evaluation's messages, to and from contexts and results.

Responses are written with the generated classes, once for each result. A request is different
every time, and making an object of each field and then a dict of the objects would take several
times as long as the rest of the call. So requests are read straight into plain values.
"""

import functools
import json
import math
import struct
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from relay.flags.errors import MAX_DEPTH
from relay.flags.evaluation import Result
from relay.flags.flag import canonical
from relay.wire.generated.flagd.evaluation import v1, v2
from relay.wire.generated.google.protobuf import Struct, Value
from relay.wire.protobuf import BadMessage, delimited, varint

V1, V2 = "/flagd.evaluation.v1.Service", "/flagd.evaluation.v2.Service"

MAX_FIELDS = 50_000  # At about a microsecond each. An attribute takes four, and a list item two.
MAX_EVENT_BYTES = 1 << 20  # Providers take no message over 4 MiB.

_double = struct.Struct("<d").unpack_from

# A tag is a field's number and how it is framed.
_FIRST, _SECOND = 1 << 3 | 2, 2 << 3 | 2
_NULL, _NUMBER, _STRING, _BOOL, _STRUCT, _LIST = 0x08, 0x11, 0x1A, 0x20, 0x2A, 0x32


def read_resolve(data: bytes) -> tuple[str, dict[str, Any]]:
    """The flag key and context of any Resolve request but ResolveAll. Raises BadMessage."""
    return _Reader(data).request(_SECOND)


def read_resolve_all(data: bytes) -> dict[str, Any]:
    return _Reader(data).request(_FIRST)[1]


class _Reader:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._fields_left = MAX_FIELDS

    def request(self, context_tag: int) -> tuple[str, dict[str, Any]]:
        key, context = "", dict[str, Any]()
        try:
            for tag, start, end in self._fields(0, len(self._data)):
                if tag == context_tag:
                    context |= self._struct(start, end, MAX_DEPTH)
                elif tag == _FIRST:
                    key = self._data[start:end].decode()
        except (ValueError, IndexError) as error:
            cause = "it is cut short" if isinstance(error, IndexError) else error
            raise BadMessage(f"not a valid request: {cause}") from None
        return key, context

    def _struct(self, start: int, end: int, room: int) -> dict[str, Any]:
        members = {}
        for tag, entry_start, entry_end in self._fields(start, end):
            if tag == _FIRST:
                name, value = "", None
                for part, begin, finish in self._fields(entry_start, entry_end):
                    if part == _FIRST:
                        name = self._data[begin:finish].decode()
                    elif part == _SECOND:
                        value = self._value(begin, finish, room)
                members[name] = value
        return members

    def _value(self, start: int, end: int, room: int) -> Any:
        value: Any = None
        for tag, begin, finish in self._fields(start, end):
            if tag == _STRING:
                value = self._data[begin:finish].decode()
            elif tag == _NUMBER:
                if not math.isfinite(value := _double(self._data, begin)[0]):
                    raise ValueError("the context holds a number that is not finite")
            elif tag == _BOOL:
                value = varint(self._data, begin)[0] != 0
            elif tag == _NULL:
                value = None
            elif room <= 1:
                raise ValueError(f"the context is nested more than {MAX_DEPTH} levels deep")
            elif tag == _STRUCT:
                value = self._struct(begin, finish, room - 1)
            elif tag == _LIST:
                items = self._fields(begin, finish)
                value = [self._value(a, b, room - 1) for item, a, b in items if item == _FIRST]
        return value

    def _fields(self, at: int, end: int) -> list[tuple[int, int, int]]:
        """Each field's tag, and where its content starts and ends."""
        data, fields = self._data, []
        while at < end:
            self._fields_left -= 1
            if self._fields_left < 0:
                raise ValueError(f"it has more than {MAX_FIELDS} fields")
            tag, start = (data[at], at + 1) if data[at] < 0x80 else varint(data, at)
            if (framing := tag & 7) == 2:
                size, start = (
                    (data[start], start + 1) if data[start] < 0x80 else varint(data, start)
                )
                at = start + size
            elif framing == 0:
                at = varint(data, start)[1]
            elif framing in (1, 5):
                at = start + (8 if framing == 1 else 4)
            else:
                raise ValueError(f"there is no wire type {framing}")
            fields.append((tag, start, at))
        if at > end:
            raise IndexError
        return fields


@dataclass(frozen=True, eq=False)
class Kind:
    """One of the typed Resolve calls."""

    name: str
    fits: Callable[[Any], bool]
    convert: Callable[[Any], Any]
    any_field: str | None
    """Where ResolveAll puts such a value."""

    def response(self, result: Result, metadata: Mapping[str, Any]) -> bytes:
        """For either version: v1 differs only in that it reads a missing value as a zero."""
        response = getattr(v2, f"Resolve{self.name}Response")
        value = None if result.variant is None else self.convert(result.value)
        return bytes(response(value, result.reason, result.variant, _struct(metadata)))


def _struct(members: Mapping[str, Any]) -> Struct:
    """A Struct's numbers are doubles, and an integer too large for one becomes infinity."""
    return Struct.from_dict(json.loads(canonical(members), parse_int=float))


def _is_number(value: Any, limit: float) -> bool:
    return type(value) in (int, float) and -limit <= value <= limit


KINDS = (
    Kind("Boolean", lambda value: type(value) is bool, bool, "bool_value"),
    Kind("String", lambda value: type(value) is str, str, "string_value"),
    Kind("Float", lambda value: _is_number(value, sys.float_info.max), float, "double_value"),
    Kind("Int", lambda value: _is_number(value, 2**63 - 1), int, None),  # 0.5 is 0, as in flagd.
    Kind("Object", lambda value: type(value) is dict, _struct, "object_value"),
)


def resolve_all_part(result: Result, metadata: Mapping[str, Any]) -> bytes:
    """A response with one flag. Such responses, joined end to end, are a response with them all."""
    value = {
        k.any_field: k.convert(result.value) for k in KINDS if k.any_field and k.fits(result.value)
    }
    flag = v1.AnyFlag(result.reason, result.variant or "", metadata=_struct(metadata), **value)
    return bytes(v1.ResolveAllResponse({result.key: flag}))


def resolve_all_end(metadata: Mapping[str, Any]) -> bytes:
    return bytes(v1.ResolveAllResponse(metadata=_struct(metadata)))


@functools.cache
def event(name: str) -> bytes:
    return bytes(v2.EventStreamResponse(name))


def change_events(kinds: Mapping[str, str]) -> list[bytes]:
    """Events whose data is {"flags": {KEY: {"type": KIND}}}, as many as it takes for these keys.

    They are put together here, since there may be thousands of keys.
    """
    values = {kind: bytes(Value.from_dict({"type": kind})) for kind in set(kinds.values())}
    parts: list[bytearray] = []
    for key, kind in kinds.items():
        member = _member(key, values[kind])
        if not parts or len(parts[-1]) + len(member) > MAX_EVENT_BYTES:
            parts.append(bytearray())
        parts[-1] += member
    data = (_member("flags", delimited(_STRUCT, bytes(part))) for part in parts)
    return [event("configuration_change") + delimited(_SECOND, each) for each in data]


def _member(name: str, value: bytes) -> bytes:
    return delimited(_FIRST, delimited(_FIRST, name.encode()) + delimited(_SECOND, value))
