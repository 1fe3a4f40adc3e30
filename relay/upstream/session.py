"""What every network transport works with: the way in, and the way to tell that a link is dead."""

import functools
import ssl
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NoReturn
from urllib.parse import parse_qsl, urlsplit

import trio

from relay.config.address import Address
from relay.config.errors import BadSetting
from relay.config.settings import Settings, SourceSettings, read_secret
from relay.flags.document import DocumentReader
from relay.net.errors import LinkError
from relay.net.tls import client_context
from relay.state.node import NodeState
from relay.state.problems import Problems
from relay.state.usage import Outbox
from relay.upstream.intake import Intake
from relay.upstream.link import Link
from relay.watch import Reloading

SHORTEST_SECRET = 7  # Shorter words, such as "Bearer", would only garble messages.
MESSAGE_OVERHEAD = 1 << 20  # What a message may hold beside a document of the largest size.


class Resync(Exception):
    """We may have missed something, and only a fresh snapshot can tell."""

    def __init__(self, cause: str, message: str) -> None:
        super().__init__(message)
        self.cause = cause


class Credentials:
    """A source's secret and certificates, kept current as their files change."""

    def __init__(self, options: SourceSettings) -> None:
        """Raises BadSetting if they cannot be read."""
        self._options = options
        name, file = options.source_name, options.client_secret_file
        self.secret = Reloading(
            f"secret for {name}",
            [file],
            lambda: read_secret(file) if file else options.client_secret,
        )
        files = [options.ca_file, options.cert_file, options.key_file]
        self._contexts = Reloading(f"certificates for {name}", files, self._load_contexts)

    async def run(self, problems: Problems) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.secret.run, problems)
            nursery.start_soon(self._contexts.run, problems)

    def tls(self, address: Address) -> ssl.SSLContext | None:
        return self._contexts.value[_protocol(address)] if address.secure else None

    def headers(self, address: Address) -> dict[str, str]:
        headers = {}
        if secret := self.secret.value:
            headers["authorization"] = f"Bearer {secret}"
        elif address.authorization:
            headers["authorization"] = address.authorization
        return headers | {name.lower(): value for name, value in self._options.headers.items()}

    def redact(self, message: str) -> str:
        """An upstream's error may quote what we sent it."""
        sent = [self.secret.value or "", self._options.provider_id or ""]
        for address in self._options.network_addresses:
            sent += [address.authorization or "", *self.headers(address).values()]
            sent += [value for _, value in parse_qsl(urlsplit(address.url).query)]
        for word in (word for text in sent for word in text.split()):
            if len(word) >= SHORTEST_SECRET:
                message = message.replace(word, "[redacted]")
        return message[:1000]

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


@dataclass
class Session:
    """One attempt to follow one address."""

    state: NodeState
    settings: Settings
    options: SourceSettings
    credentials: Credentials
    intake: Intake
    usage: Outbox
    address: Address
    link: Link

    @property
    def headers(self) -> dict[str, str]:
        headers = self.credentials.headers(self.address)
        if (selector := self.options.selector) and selector.isascii():
            headers.setdefault("flagd-selector", selector)
        return headers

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
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._fail_in_silence, received)
                await probe()
                nursery.cancel_scope.cancel()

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
