"""Reading protobuf from peers, strictly.

betterproto generates the message classes and writes them. Its reader trusts its input: it takes a
cut-off field as whole, puts a number in a string field if one is sent, and needs quadratic time
for unknown fields. So this reader fills the same classes, from their own field descriptions.
"""

import functools
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import betterproto2

MAX_DEPTH = 310  # 100 levels of Struct, at three messages each.
MAX_ITEMS = 1 << 20  # In one list. An empty item is two bytes to send, and far more to hold.
MAX_OPENING_BYTES = 16 << 10  # Ample for a name, a key and the longest selector.

_VARINT, _FIXED_64, _DELIMITED, _FIXED_32 = 0, 1, 2, 5


class BadMessage(ValueError):
    """A peer sent something that its protocol does not allow."""


class _Field(NamedTuple):
    name: str
    wire_type: int
    convert: Callable[[Any], Any] | None
    message: Any
    repeated: bool
    mapped: bool


def parse[M: betterproto2.Message](kind: type[M], data: bytes) -> M:
    try:
        message: M = _message(kind, memoryview(data), MAX_DEPTH)
    except (ValueError, IndexError) as error:
        cause = "it is cut short" if isinstance(error, IndexError) else error
        raise BadMessage(f"not a valid {kind.__name__}: {cause}") from None
    return message


def parse_opening[M: betterproto2.Message](kind: type[M], data: bytes) -> M:
    """A call's first message, which a stranger can make us read, and a stream keeps for life."""
    if len(data) > MAX_OPENING_BYTES:
        raise BadMessage(
            f"a {kind.__name__} may open a call with at most {MAX_OPENING_BYTES} bytes"
        )
    return parse(kind, data)


def _message(kind: Any, data: memoryview, room: int) -> Any:
    if not room:
        raise ValueError("it is nested too deep")
    fields, values, at = _fields(kind), dict[str, Any](), 0
    while at < len(data):
        tag, at = varint(data, at)
        value: Any
        if tag < 8:
            raise ValueError("there is no field 0")
        if (wire_type := tag & 7) == _VARINT:
            value, at = varint(data, at)
        else:
            if wire_type == _DELIMITED:
                size, at = varint(data, at)
            elif wire_type in (_FIXED_64, _FIXED_32):
                size = 8 if wire_type == _FIXED_64 else 4
            else:
                raise ValueError(f"there is no wire type {wire_type}")
            value, at = data[at : at + size], at + size
            if at > len(data):
                raise IndexError
        if (field := fields.get(tag >> 3)) is None:
            continue
        if wire_type != field.wire_type:
            raise ValueError(f"{field.name} has the wrong type")
        value = field.convert(value) if field.convert else _message(field.message, value, room - 1)
        if field.mapped:
            values.setdefault(field.name, {})[value.key] = value.value
        elif field.repeated:
            (items := values.setdefault(field.name, [])).append(value)
            if len(items) > MAX_ITEMS:
                raise ValueError(f"{field.name} has more than {MAX_ITEMS} items")
        else:
            values[field.name] = value
    return kind(**values)


def delimited(tag: int, content: bytes) -> bytes:
    """Write one field directly, for messages that may hold thousands."""
    if (size := len(content)) < 0x80:
        return b"%c%c%b" % (tag, size, content)
    return b"%c%b%b" % (tag, betterproto2.encode_varint(size), content)


def varint(data: bytes | memoryview, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte = data[at]
        at += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            if value >> 64:
                break
            return value, at
    raise ValueError("a number has more than 64 bits")


_SCALARS: dict[str, tuple[int, Callable[[Any], Any]]] = {
    betterproto2.TYPE_BOOL: (_VARINT, bool),
    betterproto2.TYPE_ENUM: (_VARINT, int),
    betterproto2.TYPE_UINT64: (_VARINT, int),
    betterproto2.TYPE_DOUBLE: (_FIXED_64, lambda data: struct.unpack("<d", data)[0]),
    betterproto2.TYPE_STRING: (_DELIMITED, lambda data: str(data, "utf-8")),
    betterproto2.TYPE_BYTES: (_DELIMITED, bytes),
}
"""The types that the messages we read use."""


@functools.cache
def _fields(kind: Any) -> dict[int, _Field]:
    described, fields = kind._betterproto, {}
    for name, meta in described.meta_by_field_name.items():
        mapped = meta.proto_type == betterproto2.TYPE_MAP
        nested = mapped or meta.proto_type == betterproto2.TYPE_MESSAGE
        wire_type, convert = (_DELIMITED, None) if nested else _SCALARS[meta.proto_type]
        message = described.cls_by_field[name]
        fields[meta.number] = _Field(name, wire_type, convert, message, bool(meta.repeated), mapped)
    return fields
