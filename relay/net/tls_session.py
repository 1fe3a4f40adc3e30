"""One connection's TLS, with no I/O: bytes in, bytes out."""

import ssl
from contextlib import suppress
from typing import Any

# A MemoryBIO keeps its largest size for life, so we write one record at a time. Records of half
# this size would save each subscriber 10 kB, but clients pay by the record.
RECORD_BYTES = 16 * 1024


class TlsSession:
    __slots__ = ("_incoming", "_outgoing", "_ssl", "ended")

    def __init__(self, context: ssl.SSLContext, server_name: str | None) -> None:
        """Begin as the client of `server_name`, or as a server if that is None."""
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        self._ssl = context.wrap_bio(
            self._incoming, self._outgoing, server_name is None, server_name
        )
        self.ended = False

    def shake_hands(self, received: bytes) -> bool:
        """Go on with the handshake, and say whether it is done. Send `output()` in any case."""
        self._incoming.write(received)
        try:
            self._ssl.do_handshake()
        except ssl.SSLWantReadError:
            return False
        return True

    def output(self) -> bytes:
        return self._outgoing.read()

    def encrypt(self, plain: bytes) -> bytes:
        if len(plain) <= RECORD_BYTES:
            self._ssl.write(plain)
            return self._outgoing.read()
        view, records = memoryview(plain), []
        for start in range(0, len(plain), RECORD_BYTES):
            self._ssl.write(view[start : start + RECORD_BYTES])
            records.append(self._outgoing.read())
        return b"".join(records)

    def decrypt(self, received: bytes) -> bytes:
        self._incoming.write(received)
        records = []
        try:
            # Asking first spares the common case an exception, which costs more than a record.
            while self._incoming.pending and not self.ended:
                records.append(self._ssl.read(RECORD_BYTES))
                self.ended = not records[-1]
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLZeroReturnError:
            self.ended = True
        return b"".join(records)

    def goodbye(self) -> bytes:
        with suppress(ssl.SSLError):  # It asks for the peer's goodbye, which nothing depends on.
            self._ssl.unwrap()
        return self._outgoing.read()

    def certificate_names(self) -> tuple[str, ...]:
        """The peer's names. The ssl module shows a certificate only if it was verified."""
        certificate: dict[str, Any] = self._ssl.getpeercert() or {}
        subject = (pair for part in certificate.get("subject", ()) for pair in part)
        pairs = (*subject, *certificate.get("subjectAltName", ()))
        return tuple({name: None for kind, name in pairs if kind in {"commonName", "DNS", "URI"}})
