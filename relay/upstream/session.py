"""What every network transport works with: the way in, and the way to tell that a link is dead."""

import functools
import re
import ssl
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import NoReturn

import trio

from relay.config.address import Address
from relay.config.errors import BadSetting
from relay.config.settings import Settings, SourceSettings, read_secret
from relay.flags.document import DocumentReader
from relay.net.errors import LinkError
from relay.net.tls import client_context
from relay.state.clients import KEY_PREFIX
from relay.state.node import NodeState
from relay.state.problems import Problems
from relay.state.usage import Outbox
from relay.upstream.intake import Intake
from relay.upstream.link import Link
from relay.watch import Reloading, read_file

MESSAGE_OVERHEAD = 1 << 20  # What a message may hold beside a document of the largest size.
TELLTALE_CHARS = 10  # A quotation may be cut short, so the start of a secret gives it away.


class Resync(Exception):
    """We may have missed something, and only a fresh snapshot can tell."""

    def __init__(self, cause: str, message: str) -> None:
        super().__init__(message)
        self.cause = cause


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


@dataclass
class Session:
    """One attempt to follow one address, with the secrets of the moment at which it began."""

    state: NodeState
    settings: Settings
    options: SourceSettings
    credentials: Credentials
    intake: Intake
    usage: Outbox
    address: Address
    link: Link

    def __post_init__(self) -> None:
        self._secrets = self.credentials.headers(self.address)

    @property
    def has_old_secrets(self) -> bool:
        return self._secrets != self.credentials.headers(self.address)

    @property
    def headers(self) -> dict[str, str]:
        selector = self.options.selector
        fits_a_header = selector and selector.isascii() and selector == selector.strip()
        return ({"flagd-selector": selector} if fits_a_header else {}) | self._secrets

    def redact(self, text: str) -> str:
        return self.credentials.redact(text, self._secrets.values())

    @property
    def tls(self) -> ssl.SSLContext | None:
        return self.credentials.tls(self.address)

    @property
    def max_message_bytes(self) -> int:
        return self.settings.max_document_bytes + MESSAGE_OVERHEAD

    def new_reader(self) -> DocumentReader:
        return DocumentReader(self.intake.source.name, self.settings.max_document_bytes)

    def heard(self) -> None:
        """The upstream has spoken, and the link holds what it said."""
        self.link.heard_at = trio.current_time()
        self.intake.review()

    def refuse_a_loop(self, path: frozenset[str]) -> None:
        if self.state.id in path:
            raise LinkError(
                "it takes its flags from this node, so this would be a loop", kind="loop"
            )

    async def keep_alive(
        self, probe: Callable[[], Awaitable[None]], received: Callable[[], int]
    ) -> NoReturn:
        """Probe the upstream at each heartbeat, and raise LinkError once it has gone silent."""
        while True:
            await trio.sleep(self.settings.heartbeat_secs)
            asked_at = trio.current_time()
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._fail_in_silence, received)
                await probe()
                nursery.cancel_scope.cancel()
            self.intake.confirm(self.link, asked_at)

    async def _fail_in_silence(self, received: Callable[[], int]) -> NoReturn:
        """While bytes keep coming, the answer may just be behind a large message."""
        while True:
            before = received()
            await trio.sleep(self.settings.answer_secs)
            if received() == before:
                self.intake.mistrust(self.link)
                raise LinkError(
                    f"no answer to a heartbeat in {self.settings.answer_secs:g} s", kind="silent"
                )
