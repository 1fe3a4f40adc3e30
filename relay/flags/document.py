"""Reading flagd documents into flags that every provider accepts."""

import codecs
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
from msgspec import Raw

from relay.flags.errors import MAX_DEPTH, BadDocument, BadFlag
from relay.flags.flag import Flag, canonical, flag_set_of
from relay.flags.names import without_credentials
from relay.flags.rules import Evaluators, with_whole_weights

MAX_BYTES = 64 << 20


class _Document(msgspec.Struct):
    flags: dict[str, Raw] | list[Raw]
    evaluators: dict[str, Any] | None = msgspec.field(default=None, name="$evaluators")
    metadata: dict[str, Any] | None = None


class _Keyed(msgspec.Struct):
    key: str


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
        self._recent: dict[tuple[str, bytes], Flag] = {}

    @property
    def flag_set(self) -> str:
        """The set that the last document named for all its flags."""
        return flag_set_of(self._metadata)

    def read(self, data: bytes | str) -> Iterator[Flag | BadFlag]:
        """Yield each flag or its fault, lazily so that the caller can pause. Raises BadDocument."""
        document = self._decode(data)
        preamble = canonical((document.evaluators, document.metadata))
        if preamble != self._preamble:
            self._preamble, self._recent = preamble, {}
            self._evaluators = Evaluators(document.evaluators or {})
            self._metadata = _scalars(document.metadata)

        recent, size = {}, 0
        for key, raw in _by_key(document.flags):
            text = key, bytes(raw)
            flag = self._recent.get(text) or self.read_flag(*text)
            if isinstance(flag, Flag):
                recent[text] = flag
                size += len(key) + len(flag.json)
                self.check_size(size)
            yield flag
        self._recent = recent

    def read_strictly(self, data: bytes) -> Iterator[Flag]:
        """As `read`, for files: someone is there to mend them, so any fault refuses the whole."""
        for flag in self.read(data):
            if isinstance(flag, BadFlag):
                raise BadDocument(str(flag))
            yield flag
        try:
            self._evaluators.check()
        except ValueError as error:
            raise BadDocument(str(error)) from None

    def read_flag(self, key: str, json: bytes, flag_set: str = "") -> Flag | BadFlag:
        """One definition. A `flag_set` given beside it beats the one in its metadata."""
        metadata = self._metadata | {"flagSetId": flag_set} if flag_set else self._metadata
        try:
            given = msgspec.json.decode(json)
            if not isinstance(given, dict):
                raise ValueError("its definition must be an object")
            metadata = metadata | _scalars(given.get("metadata"))
            if flag_set:
                metadata["flagSetId"] = flag_set
            return Flag.of(key, self._definition(key, given, json, metadata))
        except BadDocument:
            raise
        except RecursionError:
            return BadFlag(flag_set_of(metadata), key, f"nested more than {MAX_DEPTH} levels deep")
        except ValueError as error:
            return BadFlag(flag_set_of(metadata), key, str(error))

    def check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise BadDocument(f"the flags come to more than the limit of {self._max_bytes} bytes")

    def _decode(self, data: bytes | str) -> _Document:
        self.check_size(len(data))
        if isinstance(data, bytes):
            data = data.removeprefix(codecs.BOM_UTF8)
        if not data or data.isspace():
            raise BadDocument('it is empty; a document with no flags is {"flags": {}}')
        try:
            return msgspec.json.decode(data, type=_Document)
        except RecursionError:
            raise BadDocument(f"nested more than {MAX_DEPTH} levels deep") from None
        except msgspec.ValidationError as error:
            raise BadDocument(f"not a flagd document: {error}") from None
        except ValueError as error:
            raise BadDocument(str(error)) from None

    def _definition(
        self, key: str, given: dict[str, Any], json: bytes, metadata: dict[str, Any]
    ) -> dict[str, Any]:
        # Most flags can be seen not to need a walk. An escape could spell any word.
        escaped = b"\\u" in json
        if escaped or b"$ref" in json or json.count(b"{") + json.count(b"[") > MAX_DEPTH - 2:
            inlined = self._evaluators.inline([given], MAX_DEPTH - 1)
            self.check_size(inlined.added_bytes)
            [given], escaped = inlined.value, True
        if not key:
            raise ValueError("its key is empty")
        if not isinstance(given, dict):
            raise ValueError("its definition must be an object")

        state, variants = given.get("state"), given.get("variants")
        if not isinstance(state, str) or state.upper() not in ("ENABLED", "DISABLED"):
            raise ValueError(f"its state must be ENABLED or DISABLED, not {state!r}")
        if not isinstance(variants, dict) or not variants:
            raise ValueError("it has no variants")
        default = given.get("defaultVariant")
        if not isinstance(default, str | None):
            raise ValueError(f"its defaultVariant must be a string, so put {default!r} in quotes")
        if default and default not in variants:
            raise ValueError(f"its defaultVariant {default!r} is not among {list(variants)}")

        source = given.get("source")
        definition = {
            "state": state.upper(),
            "defaultVariant": default or "",
            "variants": variants,
            "source": without_credentials(source)
            if isinstance(source, str) and source
            else self._source,
        }
        if (targeting := given.get("targeting")) is not None:
            weighted = escaped or b"fractional" in json
            definition["targeting"] = with_whole_weights(targeting) if weighted else targeting
        if metadata:
            definition["metadata"] = metadata
        return definition


def write_document(flags: Iterable[Flag]) -> bytes:
    """The flags as flagd would send them. The same flags always give the same bytes."""
    return canonical({"flags": {flag.key: Raw(flag.json) for flag in flags}})


def _by_key(flags: dict[str, Raw] | list[Raw]) -> Iterator[tuple[str, Raw]]:
    if isinstance(flags, dict):
        yield from flags.items()
        return
    for place, raw in enumerate(flags, 1):
        try:
            key = msgspec.json.decode(raw, type=_Keyed).key
        except ValueError, RecursionError:
            raise BadDocument(f'item {place} of "flags" is not an object with a "key"') from None
        yield key, raw


def _scalars(metadata: object) -> dict[str, Any]:
    """The Python provider refuses a whole document for anything else in one flag's metadata."""
    if not isinstance(metadata, dict):
        return {}
    return {k: v for k, v in metadata.items() if k and isinstance(v, str | int | float)}
