"""TLS contexts from files. A file that cannot work is a ValueError that names it and the cause."""

import ssl
import time
from os import PathLike
from pathlib import Path
from typing import NoReturn

type File = str | PathLike[str]


def server_context(
    cert_file: File, key_file: File, client_ca_file: File | None = None
) -> ssl.SSLContext:
    """A client need not show a certificate, but one that it shows must be from the client CA."""
    context = _context(ssl.PROTOCOL_TLS_SERVER)
    # Our order wins. So curl, which offers both, gets HTTP/1.1, and gRPC, which offers h2, that.
    context.set_alpn_protocols(["http/1.1", "h2"])
    # A resumed session would skip the check of a client's certificate, and tickets cost time.
    context.options |= ssl.OP_NO_TICKET
    context.num_tickets = 0
    _load_identity(context, cert_file, key_file)
    if client_ca_file is not None:
        _load_authorities(context, client_ca_file)
        context.verify_mode = ssl.CERT_OPTIONAL
    return context


def client_context(
    *,
    ca_file: File | None = None,
    cert_file: File | None = None,
    key_file: File | None = None,
    alpn: str,
) -> ssl.SSLContext:
    """The server is always verified: against `ca_file` alone, or else the system's CAs."""
    context = _context(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols([alpn])
    if ca_file is None:
        context.load_default_certs()
    else:
        _load_authorities(context, ca_file)
    if cert_file is not None:
        _load_identity(context, cert_file, key_file or cert_file)
    elif key_file is not None:
        raise ValueError(f"the key {key_file} is given without its certificate")
    return context


def certificate_expiry(cert_file: File) -> float:
    """Return when the first certificate in a file expires, as Unix time."""
    from cryptography import x509  # Slow to import.

    try:
        certificate = x509.load_pem_x509_certificates(_read(cert_file).encode())[0]
    except ValueError as error:
        if isinstance(error.__cause__, OSError):
            raise
        raise ValueError(f"{cert_file} holds no PEM certificate") from error
    return certificate.not_valid_after_utc.timestamp()


def _context(protocol: int) -> ssl.SSLContext:
    context = ssl.SSLContext(protocol)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.options |= ssl.OP_NO_RENEGOTIATION
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # An intermediate CA may be the root.
    return context


def _read(file: File) -> str:
    try:
        # PEM is ASCII. What is not, such as a BOM or a bundle's comments, lies outside its blocks.
        return Path(file).read_text("ascii", errors="ignore")
    except OSError as error:
        raise ValueError(f"cannot read {file}: {error.strerror}") from error


def _load_authorities(context: ssl.SSLContext, ca_file: File) -> None:
    text = _read(ca_file)
    try:
        context.load_verify_locations(cadata=text or "\n")
    except ssl.SSLError as error:
        raise ValueError(f"{ca_file} holds no PEM certificate") from error


def _load_identity(context: ssl.SSLContext, cert_file: File, key_file: File) -> None:
    def refuse_prompt() -> NoReturn:
        raise ValueError(f"the key in {key_file} is encrypted; give one with no passphrase")

    expiry = certificate_expiry(cert_file)
    if expiry <= time.time():
        when = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(expiry))
        raise ValueError(f"the certificate in {cert_file} expired at {when}")
    if "PRIVATE KEY-----" not in _read(key_file):
        raise ValueError(f"{key_file} holds no PEM private key")
    try:
        context.load_cert_chain(cert_file, key_file, password=refuse_prompt)
    except ssl.SSLError as error:
        if error.reason in {"KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"}:
            problem = f"the key in {key_file} does not match the certificate in {cert_file}"
        else:
            cause = (error.reason or "damaged PEM").lower().replace("_", " ")
            problem = f"cannot use {cert_file} with {key_file}: {cause}"
        raise ValueError(problem) from error
    except OSError as error:  # Replaced since it was read.
        raise ValueError(f"cannot read {cert_file} or {key_file}: {error.strerror}") from error
