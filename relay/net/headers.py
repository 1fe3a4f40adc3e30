"""Header fields between text and bytes, for both versions of HTTP."""

import re
from collections.abc import Iterable

HEADER_NAME = re.compile(r"[-!#$%&'*+.^_`|~0-9A-Za-z]+")
_CONTROLS_TO_SPACES = bytes.maketrans(bytes([*range(0x20), 0x7F]), b" " * 33)


def encode_headers(headers: Iterable[tuple[str, str]]) -> list[tuple[bytes, bytes]]:
    """Encode fields so that no value can start another field."""
    fields = []
    for name, value in headers:
        if not HEADER_NAME.fullmatch(name):
            raise ValueError(f"{name!r} is not a valid header name")
        raw = value.encode(errors="surrogateescape")
        fields.append((name.encode(), raw.translate(_CONTROLS_TO_SPACES).strip()))
    return fields


def decode_headers(fields: Iterable[tuple[bytes, bytes]], *, join: bool) -> dict[str, str]:
    """Decode fields with lower-case names. Repeats are joined by commas, or else dropped."""
    headers: dict[str, str] = {}
    for raw_name, raw_value in fields:
        name, value = raw_name.decode("latin-1"), raw_value.decode(errors="surrogateescape")
        if name not in headers:
            headers[name] = value
        elif join:
            headers[name] += f", {value}"
    return headers


def has_token(value: str, token: str) -> bool:
    """Say whether a comma-separated value lists a lower-case token, in any case."""
    return token in map(str.strip, value.lower().split(","))


def etag_matches(if_none_match: str, etag: str) -> bool:
    if if_none_match == etag:
        return True
    listed = (tag.strip().removeprefix("W/").strip('"') for tag in if_none_match.split(","))
    return not {"*", etag.strip('"')}.isdisjoint(listed)
