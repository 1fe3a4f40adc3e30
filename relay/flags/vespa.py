"""Vespa flag data, the form in which overrides are written. What parses here can be compiled.

Vespa ignores members that it does not know, so a misspelt `conditions` makes a rule apply to
everyone. Here it is an error.
"""

import codecs
import re
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Annotated, Any

import msgspec

from relay.flags.errors import with_line
from relay.flags.flag import canonical

type OverrideId = tuple[str | None, str]
"""(flag set, key). None covers every set, and "" is the unnamed set."""

MAX_VALUE_DEPTH = 90  # Leaves room for a document around the value within 100 levels.
MAX_EXACT_INTEGER = 2**53  # Go and JavaScript round what is larger.
MAX_OPERAND = 250  # JavaScript reads no version of over 256 characters, and ".0.0" may be added.

_PREDICATE = re.compile(r"(==|!=|<=|>=|<|>)(.*)", re.DOTALL)
_IDENTIFIER = r"(?:0|[1-9][0-9]*|[0-9]*[A-Za-z-][0-9A-Za-z-]*)"
_VERSION = re.compile(
    rf"(?P<numbers>[0-9]{{1,15}}(?:\.[0-9]{{1,15}}){{0,2}})"
    rf"(?P<prerelease>-{_IDENTIFIER}(?:\.{_IDENTIFIER})*)?"
)


class BadFlagData(ValueError):
    """The writer's fault. The message says what to change."""


class _Strict(
    msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True, rename="camel"
):
    pass


class Condition(_Strict, frozen=True):
    type: str
    dimension: str
    values: tuple[str, ...] = ()
    predicate: str | None = None

    def __post_init__(self) -> None:
        msgspec.structs.force_setattr(self, "type", self.type.lower())
        _check_dimension(self.dimension)
        if self.type == "relational":
            if self.values:
                raise BadFlagData("a relational condition takes a predicate, not values")
            self.comparison()
        elif self.type not in ("whitelist", "blacklist"):
            raise BadFlagData(f"type {self.type!r} is not whitelist, blacklist or relational")
        elif self.predicate is not None:
            raise BadFlagData(f"a {self.type} takes values, not a predicate")

    def comparison(self) -> tuple[str, str]:
        """A relational condition's operator, and its operand as a whole semantic version."""
        predicate = _PREDICATE.fullmatch(self.predicate or "")
        if not predicate:
            raise BadFlagData('a predicate starts with ==, !=, <, <=, > or >=, as in ">= 8.1"')
        operator, operand = predicate[1], predicate[2].strip()
        version = _VERSION.fullmatch(operand) if len(operand) <= MAX_OPERAND else None
        if not version:
            raise BadFlagData(
                f"providers compare semantic versions, such as 8.1.2 or 8.1.2-rc1, "
                f"and {operand[:MAX_OPERAND]!r} is not one"
            )
        major, minor, patch, *_ = *map(int, version["numbers"].split(".")), 0, 0
        return operator, f"{major}.{minor}.{patch}{version['prerelease'] or ''}"


class Rule(_Strict, frozen=True):
    conditions: tuple[Condition, ...] = ()
    value: Any = None
    """None ends the search with no answer, which leaves the look-up to what lies below."""

    def __post_init__(self) -> None:
        _check_value(self.value, MAX_VALUE_DEPTH)


class FlagData(_Strict, frozen=True, eq=False):
    id: str = ""
    rules: tuple[Rule, ...] = ()
    attributes: dict[str, str] = {}
    """What a dimension is taken to be when the caller does not give it."""
    flag_set_id: str | None = None
    expires_at: Annotated[datetime, msgspec.Meta(tz=True)] | None = None
    reason: str | None = None

    def __post_init__(self) -> None:
        if not self.id:
            raise BadFlagData("Flag ID missing")
        if self.expires_at and not 1 < self.expires_at.year < 9999:  # Fit for any time zone.
            raise BadFlagData("expiresAt is out of range; leave it out for no expiry")
        for dimension in self.attributes:
            _check_dimension(dimension)
        if len(kinds := {kind_of(value) for value in self.values()}) > 1:
            raise BadFlagData(f"the rules of {self.id!r} mix types: {', '.join(sorted(kinds))}")

    def __eq__(self, other: object) -> bool:
        # By bytes, because Python holds that True == 1 == 1.0.
        return isinstance(other, FlagData) and canonical(self) == canonical(other)

    def __ne__(self, other: object) -> bool:  # A Struct's own does not follow from __eq__.
        return not self == other

    @property
    def override_id(self) -> OverrideId:
        return self.flag_set_id, self.id

    def without_reason(self) -> FlagData:
        return msgspec.structs.replace(self, reason=None)

    def values(self) -> Iterator[Any]:
        return (rule.value for rule in self.rules if rule.value is not None)


class _FlagList(_Strict, frozen=True):
    flags: tuple[FlagData, ...] = ()


def parse_flag_data(json: bytes) -> FlagData:
    return _parse(json, FlagData)


def parse_flag_list(json: bytes) -> dict[OverrideId, FlagData]:
    """Read the form of flag.db, `{"flags": [...]}`."""
    found: dict[OverrideId, FlagData] = {}
    if not json.strip():
        raise BadFlagData('it is empty; a file with no overrides is {"flags": []}')
    for data in _parse(json, _FlagList).flags:
        if found.setdefault(data.override_id, data) is not data:
            raise BadFlagData(f"{describe(data.override_id)} is listed twice")
    return found


def encode_flag_list(flags: Iterable[FlagData]) -> bytes:
    return canonical({"flags": sorted(flags, key=lambda data: sort_key(data.override_id))})


def sort_key(override_id: OverrideId) -> tuple[str, bool, str]:
    flag_set, key = override_id
    return key, flag_set is not None, flag_set or ""


def describe(override_id: OverrideId) -> str:
    flag_set, key = override_id
    return f"{key!r} in flag set {flag_set!r}" if flag_set else repr(key)


def kind_of(value: object) -> str:
    """A JSON value's type, under the name that Vespa's messages use."""
    match value:
        case bool():
            return "BOOLEAN"
        case int() | float():
            return "NUMBER"
        case str():
            return "STRING"
        case list():
            return "ARRAY"
        case dict():
            return "OBJECT"
    return "NULL"


def _parse[T](json: bytes, shape: type[T]) -> T:
    if not json.strip():
        raise BadFlagData("No content to map due to end-of-input")
    try:
        return msgspec.json.decode(json.decode("utf-8-sig"), type=shape)
    except UnicodeDecodeError as error:
        raise BadFlagData(f"not UTF-8 text (byte {error.start})") from error
    except msgspec.DecodeError as error:
        raise BadFlagData(with_line(error, json.removeprefix(codecs.BOM_UTF8))) from error
    except RecursionError as error:
        raise BadFlagData(f"nested more than {MAX_VALUE_DEPTH} levels deep") from error


def _check_dimension(dimension: str) -> None:
    # Only the JavaScript provider reads a backslash as an escape, or ".." as a step outwards.
    if "\\" in dimension or not all(dimension.split(".")):
        raise BadFlagData(
            f"dimension {dimension!r} is not an attribute's name, or names joined by dots"
        )


def _check_value(value: object, levels: int) -> None:
    if isinstance(value, int) and abs(value) > MAX_EXACT_INTEGER:
        raise BadFlagData(f"some providers would round {value}; integers go up to 2^53")
    if isinstance(value, dict | list):
        if not levels:
            raise BadFlagData(f"a value is nested more than {MAX_VALUE_DEPTH} levels deep")
        for member in value.values() if isinstance(value, dict) else value:
            _check_value(member, levels - 1)
