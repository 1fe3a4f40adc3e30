"""A document that is cheap to write again after a small change.

Its flags lie in key order on pages, and only a page that has changed is encoded again.
"""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import batched
from operator import attrgetter

from relay.flags.flag import Changes, Flag, canonical

PAGE_FLAGS = 128  # A tenth of a millisecond to encode.

_OPEN, _CLOSE = b'{"flags":{', b"}}"


class _Page:
    def __init__(self, first_key: str, flags: Iterable[Flag]) -> None:
        self.first_key = first_key
        self.flags = {flag.key: flag for flag in flags}
        self.members: memoryview | None = None

    def pieces(self) -> list[bytes | memoryview]:
        """Its flags as members of an object. They are not joined here, which would copy them."""
        if self.members:
            return [self.members]
        pieces: list[bytes | memoryview] = []
        for key in sorted(self.flags):
            pieces += b",", canonical(key), b":", self.flags[key].json
        return pieces[1:]


class PagedDocument:
    """The same flags always give the same bytes. Each key may be in one flag set only."""

    def __init__(self, flags: Iterable[Flag]) -> None:
        self._pages = _paginate("", flags)

    def update(self, changes: Changes) -> None:
        for (_, key), flag in changes.items():
            place = bisect_right(self._pages, key, key=attrgetter("first_key")) - 1
            page = self._pages[place]
            page.members = None
            if flag is None:
                del page.flags[key]
                if place and not page.flags:
                    del self._pages[place]
            else:
                page.flags[key] = flag
                if len(page.flags) > 2 * PAGE_FLAGS:
                    self._pages[place : place + 1] = _paginate(page.first_key, page.flags.values())

    def write(self) -> bytes:
        pages = [page for page in self._pages if page.flags]
        pieces: list[bytes | memoryview] = []
        sizes = []
        for page in pages:
            pieces += b",", *(of_page := page.pieces())
            sizes.append(sum(map(len, of_page)))
        document = b"".join([_OPEN, *pieces[1:], _CLOSE])

        # The pages now refer to the document, so that its bytes are held only once.
        whole, at = memoryview(document), len(_OPEN)
        for page, size in zip(pages, sizes, strict=True):
            page.members = whole[at : at + size]
            at += size + 1
        return document


def _paginate(first_key: str, flags: Iterable[Flag]) -> list[_Page]:
    batches = batched(sorted(flags, key=attrgetter("key")), PAGE_FLAGS, strict=False)
    first = next(batches, ())
    return [_Page(first_key, first), *(_Page(batch[0].key, batch) for batch in batches)]
