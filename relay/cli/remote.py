"""Talking to a running node: the options that commands share, and failures in plain words."""

import os
import ssl
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import Any

import httpx
import msgspec

from relay.cli import Failure
from relay.cli.target import find_target
from relay.config.settings import check_secret, read_secret
from relay.flags.selector import Selector
from relay.net.errors import explain, printable
from relay.net.peer import join_address
from relay.net.proxy import is_exempt
from relay.net.tls import client_context

UNREACHABLE, REFUSED = 3, 4
"""Exit codes, beside 1 for an answer of no and 2 for a mistake in the command."""

TIMEOUT_SECS = 30

_END_OF_CERTIFICATE = "-----END CERTIFICATE-----"


def add_options(parser: ArgumentParser, *, url: bool = True) -> None:
    """With `url=False`, the command adds an argument named `url` itself."""
    add = parser.add_argument_group("reaching the node").add_argument
    env = os.environ.get
    if url:
        add(
            "--url",
            default=env("RELAY_URL") or None,
            help="the node (RELAY_URL, or that of --config or --state-dir, or 127.0.0.1:8015)",
        )
    add(
        "--api-key-file",
        type=Path,
        metavar="FILE",
        default=env("RELAY_API_KEY_FILE") or None,
        help="a client's key (or put the key in RELAY_API_KEY)",
    )
    add(
        "--ca-file",
        type=Path,
        metavar="FILE",
        default=env("RELAY_CA_FILE") or None,
        help="a private CA to trust (RELAY_CA_FILE)",
    )
    add("--cert-file", type=Path, metavar="FILE", help="a client certificate")
    add("--cert-key-file", type=Path, metavar="FILE", help="its private key")
    add("--config", type=Path, metavar="FILE", help="on the node's host, its settings")
    add("--state-dir", type=Path, metavar="DIR", help="on the node's host, its state folder")


def add_selector(parser: ArgumentParser) -> None:
    def selector(text: str) -> str:
        try:
            Selector.parse(text)
        except ValueError as error:
            raise ArgumentTypeError(str(error)) from None
        return text

    parser.add_argument(
        "--selector", type=selector, default="", help="only some flags, as in flagSetId=payments"
    )


class Remote:
    def __init__(self, arguments: Namespace, *, operator: bool = False) -> None:
        """With `operator`, a node on this host is shown its own operator.key if no key is given."""
        self.arguments = arguments
        self.target = find_target(arguments)
        self.address = address = self.target.address
        self.place = join_address(address.host, address.port)
        self.url = f"{'https' if address.secure else 'http'}://{self.place}"
        self.key = self._find_key(operator)
        self.headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}

    def request(
        self, method: str, path: str, *, headers: dict[str, str] | None = None, **options: Any
    ) -> httpx.Response:
        """Any answer but a refusal of the key is the caller's to judge."""
        sent = self.headers | (headers or {})
        verify = self.tls("http/1.1") or False  # Plain HTTP need not load the system's CAs.
        direct = is_exempt(self.address.host, self.address.port)
        try:
            with httpx.Client(verify=verify, trust_env=not direct, timeout=TIMEOUT_SECS) as client:
                response = client.request(method, self.url + path, headers=sent, **options)
        except httpx.RemoteProtocolError:
            raise Failure(f"{self.url} gave no whole HTTP/1.1 answer", UNREACHABLE) from None
        except (httpx.HTTPError, ssl.SSLError) as error:
            cause = explain(error)
            hint = "; give --ca-file, or on its host --config" * (cause.kind == "unknown_ca")
            raise Failure(f"cannot reach {self.url}: {cause}{hint}", UNREACHABLE) from None
        if response.status_code in (401, 403):
            hint = "" if self.key else "; here, set RELAY_API_KEY or --api-key-file"
            if hint and not (self.arguments.config or self.arguments.state_dir):
                hint += ", or on the node's host give --config or --state-dir"
            raise Failure(f"{self.url} refused: {complaint(response)}{hint}", REFUSED)
        if response.is_error and "json" not in response.headers.get("content-type", ""):
            # A node's refusals are JSON. This is a proxy's, another server's, or a TLS port's.
            raise Failure(self._answered(response), UNREACHABLE)
        return response

    def get(self, path: str, **options: Any) -> httpx.Response:
        """A GET that has to succeed."""
        response = self.request("GET", path, **options)
        if not response.is_success:
            raise Failure(self._answered(response), UNREACHABLE if response.is_server_error else 1)
        return response

    def json_of(self, response: httpx.Response, shape: type) -> Any:
        """The whole body, provided that it has at least this shape."""
        try:
            msgspec.convert(body := response.json(), shape)
        except ValueError:
            raise Failure(f"{self.url} does not answer as a node does", UNREACHABLE) from None
        return body

    def _answered(self, response: httpx.Response) -> str:
        return f"{self.url} answered {response.status_code}: {complaint(response)}"

    def _find_key(self, operator: bool) -> str | None:
        if self.arguments.api_key_file:
            return read_secret(self.arguments.api_key_file)
        if key := os.environ.get("RELAY_API_KEY"):
            return check_secret(key.strip())
        if operator and (own := self.target.operator_key_file) and os.access(own, os.R_OK):
            return read_secret(own)
        return None

    def tls(self, protocol: str) -> ssl.SSLContext | None:
        if not self.address.secure:
            return None
        arguments, own = self.arguments, self.target.certificate_file
        try:
            context = client_context(
                ca_file=arguments.ca_file,
                cert_file=arguments.cert_file,
                key_file=arguments.cert_key_file,
                alpn=protocol,
            )
        except ValueError as error:
            raise Failure(str(error), exit_code=2) from None
        if own and not arguments.ca_file and not arguments.cert_file:
            return _trusting_only(own, protocol) or context
        return context


def _trusting_only(certificate_file: Path, protocol: str) -> ssl.SSLContext | None:
    """A node's certificate seldom names localhost, but on its host that very one can be asked for.

    The rest of the chain is left out: it would vouch for other certificates too.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.set_alpn_protocols([protocol])
    try:
        first, end, _ = certificate_file.read_text("utf-8-sig").partition(_END_OF_CERTIFICATE)
        context.load_verify_locations(cadata=first + end)
    except OSError, ValueError, TypeError:
        return None
    return context


def complaint(response: httpx.Response) -> str:
    """The cause in any of the node's error shapes, fit for a terminal."""
    try:
        body = response.json()
        cause = body.get("error") or body.get("message") or body.get("errorDetails")
    except ValueError, AttributeError:
        cause = None
    is_page = "html" in response.headers.get("content-type", "")
    text = "a web page; is that a node?" if is_page else response.text
    return printable(str(cause or text or response.reason_phrase), 1000)
