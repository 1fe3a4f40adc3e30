"""Source names, which travel inside every flag and so must hold no secret."""

import functools
import hashlib
import re

_USER_AND_PASSWORD = re.compile(r"(?<=://)[^/?#]*@")


@functools.lru_cache(maxsize=256)
def without_credentials(name: str) -> str:
    """Drop a URL's user, password, fragment and query, where signed URLs keep their tokens.

    `selector=` stays: it is no secret, and it tells two sources on one server apart.
    """
    if "://" not in name:
        return name
    address, _, query = _USER_AND_PASSWORD.sub("", name).partition("#")[0].partition("?")
    kept = "&".join(item for item in query.split("&") if item.startswith("selector="))
    return f"{address}?{kept}" if kept else address


@functools.lru_cache(maxsize=256)
def source_hash(name: str) -> bytes:
    """A name that a child can recognise but not read."""
    return hashlib.sha256(name.encode()).digest()[:16]
