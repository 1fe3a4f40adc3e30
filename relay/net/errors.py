"""Why a link failed, in words for the person on call."""

import errno
import os
import socket
import ssl
from collections.abc import Iterator

import trio


class LinkError(Exception):
    """The transport failed. `kind` is a fixed word, safe to show to anyone or to use as a label."""

    def __init__(self, message: str, kind: str = "network") -> None:
        super().__init__(message)
        self.kind = kind


WANTS_TLS = "the peer expects TLS, but this link is plaintext"
_UNKNOWN_CA = "the peer's certificate is signed by an unknown CA", "unknown_ca"
_MISMATCH = "name mismatch: the peer's certificate is for another host", "name_mismatch"
_PLAINTEXT = "the peer speaks plaintext, but this link uses TLS", "plaintext_peer"
_NO_CERTIFICATE = "the peer wants a client certificate", "client_certificate"

# By OpenSSL's X509_V_ERR_* number.
_VERIFY_FAILURES = {
    2: _UNKNOWN_CA,
    9: ("the peer's certificate is not valid yet; check both clocks", "certificate"),
    10: ("the peer's certificate has expired", "certificate_expired"),
    18: ("the peer's certificate is self-signed, by an unknown CA", "unknown_ca"),
    19: _UNKNOWN_CA,
    20: _UNKNOWN_CA,
    21: _UNKNOWN_CA,
    62: _MISMATCH,
    64: _MISMATCH,
}

# By the end of OpenSSL's name for the reason, whose start differs between releases.
_TLS_FAILURES = {
    "WRONG_VERSION_NUMBER": _PLAINTEXT,
    "RECORD_LAYER_FAILURE": _PLAINTEXT,
    "PACKET_LENGTH_TOO_LONG": _PLAINTEXT,
    "ALERT_CERTIFICATE_REQUIRED": _NO_CERTIFICATE,
    "ALERT_UNKNOWN_CA": ("the peer does not trust the CA of our certificate", "rejected"),
    "ALERT_CERTIFICATE_EXPIRED": ("the peer says that our certificate has expired", "rejected"),
    "ALERT_BAD_CERTIFICATE": ("the peer rejected our certificate, or we sent none", "rejected"),
    "ALERT_CERTIFICATE_UNKNOWN": ("the peer rejected our certificate", "rejected"),
    "ALERT_NO_APPLICATION_PROTOCOL": ("the peer does not speak this version of HTTP", "protocol"),
    "UNSUPPORTED_PROTOCOL": ("the peer offers only TLS older than 1.2", "tls"),
}

_SOCKET_FAILURES = {
    errno.ECONNREFUSED: ("connection refused", "refused"),
    errno.ECONNRESET: ("the peer reset the connection", "closed"),
    errno.EPIPE: ("the peer closed the connection", "closed"),
    errno.EHOSTUNREACH: ("no route to the host", "unreachable"),
    errno.ENETUNREACH: ("the network is unreachable", "unreachable"),
}


def explain(error: BaseException) -> LinkError:
    """Name the cause of a transport failure, however many layers have wrapped it.

    The text of an error that is not known here is left out, since it may quote a URL or a header.
    """
    for cause in _causes(error, set()):
        if known := _recognise(cause):
            return known
    return LinkError(f"the connection failed ({type(error).__name__})")


def _causes(error: BaseException | None, seen: set[int]) -> Iterator[BaseException]:
    if error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        for cause in (*members, error.__cause__ or error.__context__):
            yield from _causes(cause, seen)


def _recognise(error: BaseException) -> LinkError | None:
    match error:
        case LinkError():
            return error
        case ssl.SSLCertVerificationError(verify_code=code, verify_message=message):
            other = f"the peer's certificate is not acceptable: {message}", "certificate"
            return LinkError(*_VERIFY_FAILURES.get(code, other))
        case ssl.SSLEOFError():
            return LinkError("the peer hung up during the TLS handshake", "tls")
        case ssl.SSLWantReadError() | ssl.SSLWantWriteError():
            return None
        case ssl.SSLError():
            reason = getattr(error, "reason", None) or "unknown error"
            for ending, failure in _TLS_FAILURES.items():
                if reason.endswith(ending):
                    return LinkError(*failure)
            return LinkError(f"TLS failed: {reason.lower().replace('_', ' ')}", "tls")
        case socket.gaierror():
            return LinkError(f"the DNS look-up failed: {error.strerror}", "dns")
        case TimeoutError() | trio.TooSlowError():
            return LinkError("the connection timed out", "timeout")
        case OSError(errno=int(number)) if number != errno.EAGAIN:
            return LinkError(*_SOCKET_FAILURES.get(number, (os.strerror(number), "network")))
    return None


def printable(text: bytes | str, limit: int = 200) -> str:
    """Make a peer's words fit for one line of a log."""
    if isinstance(text, bytes):
        text = text[: limit * 4].decode(errors="replace")
    return " ".join("".join(c if c.isprintable() else " " for c in text[:limit]).split())
