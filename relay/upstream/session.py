"""What every network transport works with: the way in, and the way to tell that a link is dead."""

import ssl
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NoReturn

import trio

from relay.config.address import Address
from relay.config.settings import Settings, SourceSettings
from relay.flags.document import DocumentReader
from relay.net.errors import LinkError
from relay.state.node import NodeState
from relay.state.usage import Outbox
from relay.upstream.credentials import Credentials
from relay.upstream.intake import Intake
from relay.upstream.link import Link
from relay.wire.headers import selecting

MESSAGE_OVERHEAD = 1 << 20  # What a message may hold beside a document of the largest size.
ALIGN_FROM_SECS = 10  # A shorter interval is kept to exactly.


def until_the_next_beat(interval: float, now: float) -> float:
    """Up to a second early, on the wall clock's second.

    Waking up costs a parent ten times what an answer does, so its children speak together.
    """
    return interval if interval < ALIGN_FROM_SECS else interval - (now + interval) % 1


class Resync(Exception):
    """We may have missed something, and only a fresh snapshot can tell."""

    def __init__(self, cause: str, message: str) -> None:
        super().__init__(message)
        self.cause = cause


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
        return selecting(self.options.selector) | self._secrets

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
            await trio.sleep(until_the_next_beat(self.settings.heartbeat_secs, time.time()))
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
