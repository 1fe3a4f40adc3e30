"""Reading flagd documents into flags that every provider accepts."""

import codecs
import difflib
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import islice
from typing import Any

import msgspec
from msgspec import Raw

from relay.flags.errors import MAX_DEPTH, TOO_DEEP, BadDocument, BadFlag, with_line
from relay.flags.flag import Flag, canonical, flag_set_of
from relay.flags.names import without_credentials
from relay.flags.rules import Evaluators, with_whole_weights

MAX_BYTES = 64 << 20
FAULT_BYTES = 400  # About what it takes to remember why a flag was refused.

_MEMBERS = frozenset(["state", "variants", "defaultVariant", "targeting", "metadata", "source"])
_MISSPELT = 0.87  # About one letter off. "targets" and "defaultValue" may well be someone's own.


class _Document(msgspec.Struct):
    flags: dict[str, Raw] | list[Raw]
    evaluators: dict[str, Any] | None = msgspec.field(default=None, name="$evaluators")
    metadata: dict[str, Any] | None = None


class _Keyed(msgspec.Struct):
    key: str


class _Read(msgspec.Struct, gc=False):
    """What a definition's text gave."""

    text: Raw
    flag: Flag | BadFlag
    size: int


def size_of(entry: Flag | BadFlag | None) -> int:
    """What it counts for against the limit."""
    if isinstance(entry, Flag):
        return len(entry.key) + len(entry.json)
    return 0 if entry is None else FAULT_BYTES + len(entry.id[1])


def check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise BadDocument(f"the flags come to more than the limit of {max_bytes} bytes")


class Allowance:
    """Refuses flags as soon as they pass the limit: a few bytes of `$ref`s can ask for many."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._spent = 0

    def spend(self, size: int) -> None:
        self._spent += size
        check_size(self._spent, self._max_bytes)


class DocumentReader:
    """Reads one source's successive documents, and spends little on flags that it has just read.

    It remembers the last document's evaluators and metadata, since deltas rely on them.
    """

    def __init__(self, source: str, max_bytes: int = MAX_BYTES) -> None:
        self._source = source
        self._max_bytes = max_bytes
        self._preamble = b""
        self._evaluators = Evaluators({})
        self._metadata: dict[str, Any] = {}
        self._recent: dict[str | bytes, _Read] = {}
        self.strays: list[str] = []
        """What looks like a flag in the last file, but lies beside "flags" and not in it."""

    @property
    def flag_set(self) -> str:
        """The set that the last document named for all its flags."""
        return flag_set_of(self._metadata)

    def read(self, data: bytes | str) -> Iterator[Flag | BadFlag]:
        """Yield each flag or its fault, lazily so that the caller can pause. Raises BadDocument."""
        document, preamble = self._decode(data)
        if preamble != self._preamble:
            self._preamble, self._recent = preamble, {}
            self._evaluators = Evaluators(document.evaluators or {})
            self._metadata = _scalars(document.metadata)

        before, recent, allowance = self._recent, dict[str | bytes, _Read](), self.allowance()
        for place, (name, text) in enumerate(_named(document.flags), 1):
            read = before.get(name)
            if read is None or read.text != text:
                json = bytes(text) if isinstance(name, str) else name
                flag = self.read_flag(name if isinstance(name, str) else _key_in(text, place), json)
                read = _Read(Raw(json), flag, size_of(flag))
            recent[name] = read
            allowance.spend(read.size)
            yield read.flag
        self._recent = recent

    def read_strictly(self, data: bytes) -> Iterator[Flag]:
        """As `read`, for files: someone is there to mend them, so any fault refuses the whole."""
        for flag in self.read(data):
            if isinstance(flag, BadFlag):
                raise BadDocument(str(flag))
            yield flag
        self.strays = _strays(data.removeprefix(codecs.BOM_UTF8))
        try:
            self._evaluators.check()
        except ValueError as error:
            raise BadDocument(str(error)) from None

    def read_flag(self, key: str, json: bytes, flag_set: str = "") -> Flag | BadFlag:
        """One definition. A `flag_set` given beside it beats the one in its metadata."""
        own: dict[str, Any] = {}
        beside = {"flagSetId": flag_set} if flag_set else {}
        try:
            given = msgspec.json.decode(json)
            own = _metadata_of(given)  # A fault in inlining is still put down to the right set.
            # Most flags can be seen not to need a walk. An escape could spell any word.
            escaped = b"\\u" in json
            deep = json.count(b"{") + json.count(b"[") > MAX_DEPTH - 2
            if walked := escaped or deep or b"$ref" in json:
                given, _, added_bytes = self._evaluators.inline(given)
                self.check_size(added_bytes)
                own = _metadata_of(given)
            definition = _definition(key, given, self._source, walked or b"fractional" in json)
            if metadata := self._metadata | own | beside:
                definition["metadata"] = metadata
            return Flag.of(key, definition)
        except BadDocument:
            raise
        except (ValueError, RecursionError) as error:
            cause = TOO_DEEP if isinstance(error, RecursionError) else str(error)
            return BadFlag(flag_set_of({"flagSetId": self.flag_set} | own | beside), key, cause)

    def allowance(self) -> Allowance:
        """For the flags of one update."""
        return Allowance(self._max_bytes)

    def check_size(self, size: int) -> None:
        check_size(size, self._max_bytes)

    def _decode(self, data: bytes | str) -> tuple[_Document, bytes]:
        """With the bytes of all that its flags depend on."""
        data = data.encode() if isinstance(data, str) else data
        self.check_size(len(data))
        data = data.removeprefix(codecs.BOM_UTF8)
        if not data or data.isspace():
            raise BadDocument('it is empty; a document with no flags is {"flags": {}}')
        try:
            document = msgspec.json.decode(data, type=_Document)
            return document, canonical((document.evaluators, document.metadata))
        except RecursionError:
            raise BadDocument(TOO_DEEP) from None
        except msgspec.ValidationError as error:
            raise BadDocument(f"not a flagd document: {error}") from None
        except ValueError as error:
            raise BadDocument(with_line(error, data)) from None


def _definition(key: str, given: Any, source: str, may_have_weights: bool) -> dict[str, Any]:
    """All but its metadata. Raises ValueError for what some provider would refuse."""
    if not key:
        raise ValueError("its key is empty")
    if not isinstance(given, dict):
        raise ValueError("its definition must be an object")
    if not _MEMBERS.issuperset(given):
        _refuse_a_misspelling(given)
    state, variants = given.get("state"), given.get("variants")
    if state is None:
        raise ValueError("it has no state, which must be ENABLED or DISABLED")
    if not isinstance(state, str) or state[:9].upper() not in ("ENABLED", "DISABLED"):
        raise ValueError(f"its state must be ENABLED or DISABLED, not {_shown(state)}")
    if not isinstance(variants, dict) or not variants:
        raise ValueError("it has no variants")
    default = given.get("defaultVariant")
    if not isinstance(default, str | None):
        raise ValueError(f"its defaultVariant must be a name in quotes, not {_shown(default)}")
    if default and default not in variants:
        names = ", ".join(map(_shown, islice(variants, 10))) + ", ..." * (len(variants) > 10)
        raise ValueError(f"its defaultVariant {_shown(default)} is not among {names}")

    if isinstance(own_source := given.get("source"), str):
        source = without_credentials(own_source) or source
    definition = {
        "state": state.upper(),
        "defaultVariant": default or "",
        "variants": variants,
        "source": source,
    }
    if (targeting := given.get("targeting")) is not None:
        definition["targeting"] = with_whole_weights(targeting) if may_have_weights else targeting
    return definition


def _refuse_a_misspelling(given: dict[str, Any]) -> None:
    """Unknown members are dropped, but a flag must not lose its rules or its default that way."""
    missing = frozenset({"defaultVariant", "targeting", "metadata"} - given.keys())
    for name in islice(given, 50):
        if name not in _MEMBERS and (meant := _meant_by(name[:40], missing)):
            raise ValueError(f"it has {_shown(name)}, which should be {meant!r}")


@lru_cache(maxsize=256)
def _meant_by(name: str, members: frozenset[str]) -> str | None:
    """One with a prefix, such as "_targeting", has been put out of use on purpose."""
    spellings = {member.lower(): member for member in members if member[0] == name[:1].lower()}
    close = difflib.get_close_matches(name.lower().replace("_", ""), spellings, 1, _MISSPELT)
    return spellings[close[0]] if close else None


def _named(flags: dict[str, Raw] | list[Raw]) -> Iterable[tuple[str | bytes, Raw]]:
    """In a list a key may be there once for each set, so there a definition goes by its text."""
    return flags.items() if isinstance(flags, dict) else ((bytes(text), text) for text in flags)


def _strays(document: bytes) -> list[str]:
    """By custom, a template for YAML's aliases has a name that starts with "x-", "." or "_"."""
    members = msgspec.json.decode(document, type=dict[str, Raw])
    return [
        name
        for name, text in members.items()
        if name not in ("flags", "metadata") and not name.startswith(("$", "x-", ".", "_"))
        if _has_variants(text)
    ]


def _has_variants(text: Raw) -> bool:
    try:
        return "variants" in msgspec.json.decode(text, type=dict[str, Raw])
    except ValueError:
        return False


def _key_in(definition: Raw, place: int) -> str:
    try:
        return msgspec.json.decode(definition, type=_Keyed).key
    except ValueError, RecursionError:
        raise BadDocument(f'item {place} of "flags" is not an object with a "key"') from None


def _shown(value: Any) -> str:
    """For a message. It does not look into the value, which `$ref`s may have made vast."""
    if isinstance(value, dict | list):
        return "an object" if isinstance(value, dict) else "a list"
    return repr(value[:60]) if isinstance(value, str) else canonical(value).decode()


def _metadata_of(definition: object) -> dict[str, Any]:
    return _scalars(definition.get("metadata")) if isinstance(definition, dict) else {}


def _scalars(metadata: object) -> dict[str, Any]:
    """The Python provider refuses a whole document for anything else in one flag's metadata."""
    if not isinstance(metadata, dict):
        return {}
    return {k: v for k, v in metadata.items() if k and isinstance(v, str | int | float)}
