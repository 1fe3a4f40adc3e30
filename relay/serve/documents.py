"""A view as a flagd document: the one body that gRPC and HTTP both serve."""

from weakref import WeakKeyDictionary

from relay.flags.pages import PagedDocument
from relay.state.view import View

_last_written = WeakKeyDictionary[View, tuple[int, PagedDocument]]()


def document(view: View) -> bytes:
    """For `View.derive`. It encodes only the pages that have changed since the last time."""
    version, pages = _last_written.pop(view, (0, None))
    if pages is None or (changes := view.changes_since(version)) is None:
        pages = PagedDocument(view)
    else:
        pages.update(changes)
    _last_written[view] = view.version, pages
    return pages.write()
