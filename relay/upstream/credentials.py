"""What a source shows its upstream, and what must never be quoted back from it."""

import functools
import re
import ssl
from collections.abc import Callable, Iterable

import trio

from relay.config.address import Address
from relay.config.errors import BadSetting
from relay.config.settings import SourceSettings, read_secret
from relay.net.tls import client_context
from relay.state.clients import KEY_PREFIX
from relay.state.problems import Problems
from relay.watch import Reloading, read_file

TELLTALE_CHARS = 10  # A quotation may be cut short, so the start of a secret gives it away.


class Credentials:
    """A source's secret and certificates, kept current as their files and the settings change."""

    def __init__(self, options: SourceSettings) -> None:
        """Raises BadSetting if they cannot be read."""
        self.on_change: Callable[[], None] = lambda: None
        self._options = options
        name, file = options.source_name, options.client_secret_file
        self.secret = Reloading(
            f"secret for {name}",
            [file],
            lambda: read_secret(file) if file else self._options.client_secret,
        )
        files = [options.ca_file, options.cert_file, options.key_file]
        # A new context costs a poller its connection, so the same contents give the same one.
        load = functools.lru_cache(maxsize=1)(lambda *contents: self._load_contexts())
        self._contexts = Reloading(
            f"certificates for {name}", files, lambda: load(*map(read_file, filter(None, files)))
        )

    async def run(self, problems: Problems) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.secret.run, problems, lambda _: self.on_change())
            nursery.start_soon(self._contexts.run, problems)

    def reconfigure(self, sources: Iterable[SourceSettings], problems: Problems) -> None:
        """Take the secrets that new settings give this source."""
        for options in sources:
            if options.without_secrets() == self._options.without_secrets():
                self._options = options
                self.secret.reload(problems, lambda _: None)
                self.on_change()

    def tls(self, address: Address) -> ssl.SSLContext | None:
        return self._contexts.value[_protocol(address)] if address.secure else None

    def headers(self, address: Address) -> dict[str, str]:
        options, headers = self._options, {}
        key = self.secret.value
        if not key and (options.provider_id or "").startswith(KEY_PREFIX):
            key = options.provider_id  # That is how flagd gives a node its key.
        if authorization := f"Bearer {key}" if key else address.authorization:
            headers["authorization"] = authorization
        return headers | {name.lower(): value.strip() for name, value in options.headers.items()}

    def redact(self, text: str, older: Iterable[str] = ()) -> str:
        """An upstream's words may quote what we sent it, which may be `older` header values."""
        sent = [*older, self._options.provider_id or ""]
        for address in self._options.network_addresses:
            sent += [*self.headers(address).values(), *address.secrets]
        return _redact(text, {word for each in sent for word in each.split()} - {"Bearer", "Basic"})

    def _load_contexts(self) -> dict[str, ssl.SSLContext]:
        options = self._options
        make = functools.partial(
            client_context,
            ca_file=options.ca_file,
            cert_file=options.cert_file,
            key_file=options.key_file,
        )
        protocols = {_protocol(each) for each in options.network_addresses if each.secure}
        try:
            return {protocol: make(alpn=protocol) for protocol in protocols}
        except ValueError as error:
            raise BadSetting(str(error)) from None


def _protocol(address: Address) -> str:
    return "h2" if address.transport == "grpc" else "http/1.1"


def _redact(text: str, secrets: set[str]) -> str:
    patterns = [
        re.escape(secret[:TELLTALE_CHARS]) + r"\S*"
        if len(secret) >= TELLTALE_CHARS
        else rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])"  # Not within a longer word.
        for secret in sorted(secrets, key=len, reverse=True)
    ]
    return re.sub("|".join(patterns), "[redacted]", text) if patterns else text
