"""The outlet of a subscriber that has a connection to itself."""

from collections.abc import Callable

from relay.net.buffers import SMALL_BYTES
from relay.net.link import Link


class LinkOutlet:
    """An `Outlet` that writes messages as they are. Subclasses put frames around them."""

    def __init__(self, link: Link) -> None:
        self.on_ready: Callable[[], None] | None = None
        self._link = link
        self.abandoned = False
        self._blocked = False
        link.on_drained = self._on_drained

    @property
    def unsent(self) -> int:
        # A backlog of the protocol's own, such as a pong, is not ours to report.
        return self._link.unsent if self._blocked else 0

    def send_nowait(self, *parts: bytes) -> None:
        self._write(b"", parts, sum(map(len, parts)), b"")

    def abandon(self) -> None:
        """Send no more, and do not wait for what is unsent."""
        self.abandoned = True
        self.on_ready = None

    def _write(self, head: bytes, parts: tuple[bytes, ...], size: int, tail: bytes) -> None:
        if not self.abandoned:
            size += len(head) + len(tail)
            if size > SMALL_BYTES:
                self._link.write_all([*filter(None, (head, *parts, tail))], size)
            elif size:
                self._link.write(b"".join((head, *parts, tail)))
            self._blocked = self._link.unsent > 0

    def _on_drained(self) -> None:
        if self._blocked:
            self._blocked = False
            if self.on_ready is not None:
                self.on_ready()


class ChunkOutlet(LinkOutlet):
    """Each message is a chunk of an HTTP/1.1 body."""

    def send_nowait(self, *parts: bytes) -> None:
        if size := sum(map(len, parts)):  # An empty chunk would end the body.
            self._write(b"%x\r\n" % size, parts, size, b"\r\n")
