"""Polling any URL that serves a flagd document: a node, flagd, a CDN."""

import gzip
import io
import random
import zlib
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import NoReturn

import httpx
import trio

from relay.flags.errors import BadDocument
from relay.net.errors import LinkError
from relay.net.headers import has_token
from relay.state.freshness import Freshness
from relay.state.source import Lineage
from relay.upstream.file import YAML_SUFFIXES, from_yaml
from relay.upstream.link import Entries, gather
from relay.upstream.oauth import Token
from relay.upstream.session import Session
from relay.upstream.web import Web, read_up_to, refusal
from relay.wire import headers

JITTER = 0.1  # So that nodes that started together do not poll together.

_CLAIMS = [name.lower() for name in (headers.SOURCE, headers.AGE, headers.LIVE)]


@dataclass
class Accepted:
    """The last good answer. It outlives a link, so that a 304 is enough to connect again."""

    etag: str | None = None
    entries: Entries = field(default_factory=dict)
    claims: dict[str, str] = field(default_factory=dict)
    """What it said of its source and age. A cache's 304 may leave that out, and it still holds."""


async def follow(accepted: Accepted, session: Session) -> NoReturn:
    session.link.polled = True
    options = session.options
    async with aclosing(Web(session)) as web:
        poller = _Poller(session, web, accepted)
        while True:
            with trio.move_on_after(options.timeout_secs) as timer:
                await poller.poll()
            if timer.cancelled_caught:
                raise LinkError(f"a poll took more than {options.timeout_secs:g} s", kind="timeout")
            await trio.sleep(jittered(options.interval_secs))


def jittered(interval_secs: float) -> float:
    return interval_secs * random.uniform(1 - JITTER, 1)


class _Poller:
    def __init__(self, session: Session, web: Web, accepted: Accepted) -> None:
        self._session, self._web, self._accepted = session, web, accepted
        self._reader = session.new_reader()
        self._token = Token(oauth, web) if (oauth := session.options.oauth) else None
        self._connection: object = None
        """The one that the last answer came on, if it was meant to stay open."""

    async def poll(self) -> None:
        session, link = self._session, self._session.link
        secret = session.headers
        if self._token:
            secret["authorization"] = await self._token.authorization()
        asked_at = trio.current_time()
        async with self._web.get(self._public_headers(), secret) as (url, response):
            path = frozenset(response.headers.get_list(headers.PATH, split_commas=True))
            session.refuse_a_loop(path)
            try:
                await self._take(url, response)
            except BadDocument as error:
                link.refuse(BadDocument(session.redact(str(error))))
            else:
                link.lineage, link.freshness = Lineage(path), self._freshness(response, asked_at)
            session.heard()

    def _public_headers(self) -> dict[str, str]:
        public = {
            "accept": "application/json, application/yaml",
            "accept-encoding": "gzip",
            headers.NODE: self._session.state.id,
            headers.SELECTOR: self._session.options.selector.strip(),
            "if-none-match": self._accepted.etag or "",
        }
        return {name: value for name, value in public.items() if value}

    async def _take(self, url: httpx.URL, response: httpx.Response) -> None:
        """Raises BadDocument, with the link and the ETag as they were."""
        link, accepted = self._session.link, self._accepted
        claims = {name: response.headers[name] for name in _CLAIMS if name in response.headers}
        restarted = self._has_lost_its_connection(url, response)
        if response.status_code == 304 and accepted.etag:
            await read_up_to(response, 0)  # A connection is kept only if it is read to the end.
            if link.whole_at is None or link.unreadable:
                link.replace(accepted.entries)
            accepted.claims = claims or accepted.claims
        elif response.status_code == 200:
            entries = await self._read(url, response)
            if restarted:
                self._session.intake.expect_a_restart(link)
            link.replace(entries)
            accepted.entries, accepted.claims = entries, claims
            accepted.etag = None if link.refused else response.headers.get("etag")
        else:
            raise await refusal(response)

    def _has_lost_its_connection(self, url: httpx.URL, response: httpx.Response) -> bool:
        """That is all that shows of a restart between two polls."""
        before, now = self._connection, response.extensions["network_stream"]
        closes = has_token(response.headers.get("connection", ""), "close")
        is_kept = self._web.is_home(url) and response.http_version == "HTTP/1.1" and not closes
        self._connection = now if is_kept else None
        return before is not None and before is not now

    async def _read(self, url: httpx.URL, response: httpx.Response) -> Entries:
        limit = self._session.settings.max_document_bytes
        self._reader.check_size(headers.read_seconds(response.headers.get("content-length", "")))
        data = await read_up_to(response, limit)
        self._reader.check_size(len(data))
        match response.headers.get("content-encoding", "identity").lower():
            case "gzip" | "x-gzip":
                data = await trio.to_thread.run_sync(_inflate, data, limit)
                self._reader.check_size(len(data))
            case other if other != "identity":
                raise BadDocument(f"it is encoded as {other[:20]!r}, and we asked for gzip")
        kind = response.headers.get("content-type", "").lower()
        # A selector in the path can end in .yaml, and what a node answers is JSON all the same.
        by_name = url.path.lower().endswith(YAML_SUFFIXES) and not data.startswith(b'{"')
        if "yaml" in kind or by_name:
            data = await from_yaml(data, limit)
        return await gather(self._reader.read(data))

    def _freshness(self, response: httpx.Response, asked_at: float) -> Freshness:
        """Between polls nothing proves the flags current, so even a live source has an age."""
        claim = headers.read_freshness(self._accepted.claims, asked_at)
        age = claim.age(asked_at) + headers.read_seconds(response.headers.get("age", ""))
        return Freshness.aged(claim.origin, age, asked_at, live=claim.live)


def _inflate(data: bytes, limit: int) -> bytes:
    """httpx would inflate with no limit."""
    try:
        return gzip.GzipFile(fileobj=io.BytesIO(data)).read(limit + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise BadDocument(f"its gzip is damaged: {error}") from None
