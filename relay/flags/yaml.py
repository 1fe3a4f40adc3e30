"""YAML 1.2 to JSON.

PyYAML's loaders follow YAML 1.1, where the commonest variant names, `on` and `off`, are booleans.
So only its parser is used, and values are built from the events: by 1.2's core schema, with every
key as text, and with aliases measured before they are expanded.
"""

import math
import re
from collections.abc import Iterator
from typing import Any

import msgspec
import yaml

from relay.flags.errors import MAX_DEPTH, TOO_DEEP, BadDocument

_WORDS = {
    spelling: value
    for word, value in {"true": True, "false": False, "null": None, "~": None, "": None}.items()
    for spelling in (word, word.title(), word.upper())
}
_DECIMAL = re.compile(r"[-+]?[0-9]+")
_PREFIXED = re.compile(r"0o[0-7]+|0x[0-9a-fA-F]+")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)")
_TAG = "tag:yaml.org,2002:"


def yaml_to_json(data: bytes, max_bytes: int) -> bytes:
    """Raises BadDocument, naming the line."""
    events = yaml.parse(data, Loader=yaml.CBaseLoader)
    builder = _Builder(events, max_bytes)
    try:
        starts = (event for event in events if isinstance(event, yaml.DocumentStartEvent))
        documents = [builder.value(next(events), 0) for _ in starts]
        documents = [document for document in documents if document is not None]
        if len(documents) > 1:
            raise BadDocument("it holds more than one YAML document")
        return msgspec.json.encode(documents[0]) if documents else b""
    except (yaml.YAMLError, UnicodeError) as error:  # The second is for a tag's %-escapes.
        cause = " ".join(str(error).replace('in "<byte string>",', "at").split())
        raise BadDocument(f"not valid YAML: {cause}") from None
    except RecursionError:
        raise BadDocument(TOO_DEEP) from None


class _Builder:
    def __init__(self, events: Iterator[Any], max_bytes: int) -> None:
        self._events = events
        self._max_bytes = max_bytes
        self._size = 0
        self._anchors: dict[str, tuple[Any, int]] = {}

    def value(self, event: Any, depth: int, *, is_key: bool = False) -> Any:
        before = self._size
        value: Any
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise _fault(event, f"the alias *{event.anchor} has no anchor before it")
            value, size = self._anchors[event.anchor]
            self._grow(event, size)
            return value
        if isinstance(event, yaml.ScalarEvent):
            self._grow(event, len(event.value))
            value = event.value if is_key else _scalar(event)
        elif depth >= MAX_DEPTH:
            raise _fault(event, TOO_DEEP)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self.value(item, depth + 1) for item in self._items()]
        else:
            value = self._mapping(depth + 1)
        self._grow(event, 1)
        if event.anchor:
            self._anchors[event.anchor] = value, self._size - before
        return value

    def _mapping(self, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for event in self._items():
            key = self.value(event, depth, is_key=True)
            if not isinstance(key, str):
                raise _fault(event, "a key must be text")
            value = self.value(next(self._events), depth)
            if key == "<<" and not getattr(event, "style", None):
                for other in value if isinstance(value, list) else [value]:
                    if not isinstance(other, dict):
                        raise _fault(event, "only mappings can be merged with <<")
                    merged.update({name: other[name] for name in other if name not in merged})
            elif key in own:
                raise _fault(event, f"the key {key!r} is given twice")
            else:
                own[key] = value
        return merged | own

    def _items(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _grow(self, event: Any, size: int) -> None:
        self._size += size
        if self._size > self._max_bytes:
            raise _fault(event, f"it comes to more than the limit of {self._max_bytes} bytes")


def _scalar(event: Any) -> Any:
    text: str = event.value
    typed = event.tag in (f"{_TAG}null", f"{_TAG}bool", f"{_TAG}int", f"{_TAG}float")
    if not typed and (event.style or event.tag):
        return text
    if text in _WORDS:
        return _WORDS[text]
    try:
        if _DECIMAL.fullmatch(text) and event.tag != f"{_TAG}float":
            return int(text)
        if _PREFIXED.fullmatch(text):
            return int(str(int(text, 0)))  # Writing it in decimal is what can fail.
        if _FLOAT.fullmatch(text) and math.isfinite(number := float(text)):
            return number
        if not _FLOAT.fullmatch(text) and not _NOT_FINITE.fullmatch(text):
            return text
    except ValueError:
        pass  # An integer of thousands of digits.
    raise _fault(event, f"JSON has no number {text[:40]}; put it in quotes if it is text")


def _fault(event: Any, cause: str) -> BadDocument:
    return BadDocument(f"line {event.start_mark.line + 1}: {cause}")
