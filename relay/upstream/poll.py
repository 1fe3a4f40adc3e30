"""Polling any URL that serves a flagd document: a node, flagd, a CDN."""

import random
import zlib
from typing import NoReturn

import httpx
import trio
from grpclib import GRPCError, Status

from relay import __version__
from relay.flags.errors import BadDocument
from relay.net.errors import LinkError, explain
from relay.net.proxy import is_exempt
from relay.state.freshness import Freshness
from relay.state.source import Lineage
from relay.upstream.file import YAML_SUFFIXES, from_yaml
from relay.upstream.link import Entries, gather
from relay.upstream.session import Session
from relay.wire import headers

MAX_REDIRECTS = 5
JITTER = 0.1  # So that nodes that started together do not poll together.


class Poller:
    """It outlives its links, so that a 304 is enough to connect again."""

    def __init__(self) -> None:
        self._etag: str | None = None
        self._accepted: Entries = {}
        """The body that the ETag stands for."""

    async def follow(self, session: Session) -> NoReturn:
        session.link.polled = True
        self._session, self._reader = session, session.new_reader()
        self._connection: object = None
        while True:
            tls = session.tls
            limits = httpx.Limits(keepalive_expiry=None)
            direct = is_exempt(session.address.host, session.address.port)
            async with httpx.AsyncClient(
                verify=tls or True, timeout=None, limits=limits, trust_env=not direct
            ) as client:
                while session.tls is tls:
                    await self._poll_in_time(client)
                    await trio.sleep(session.options.interval_secs * random.uniform(1 - JITTER, 1))

    async def _poll_in_time(self, client: httpx.AsyncClient) -> None:
        timeout = self._session.options.timeout_secs
        try:
            with trio.fail_after(timeout):
                await self._poll(client)
        except trio.TooSlowError:
            raise LinkError(f"a poll took more than {timeout:g} s", kind="timeout") from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise explain(error) from None

    async def _poll(self, client: httpx.AsyncClient) -> None:
        session, link = self._session, self._session.link
        asked_at = trio.current_time()
        response = await self._get(client)
        try:
            path = frozenset(response.headers.get_list(headers.PATH, split_commas=True))
            session.refuse_a_loop(path)
            if response.status_code == 304 and self._etag:
                entries = self._accepted if link.whole_at is None or link.unreadable else None
            elif response.status_code == 200:
                entries = await self._read(response)
            else:
                raise _refusal(response)
            if entries is not None:
                connection = response.extensions.get("network_stream")
                if connection is not self._connection:
                    session.intake.expect_a_restart(link)
                link.replace(entries)
            if response.status_code == 200 and entries is not None:
                self._accepted = entries
                self._etag = None if link.refused else response.headers.get("etag")
            link.lineage, link.freshness = Lineage(path), _freshness(response, asked_at)
        except BadDocument as error:
            link.refuse(error)
        finally:
            self._connection = response.extensions.get("network_stream")
            await response.aclose()
        session.heard()

    async def _get(self, client: httpx.AsyncClient) -> httpx.Response:
        """httpx would keep all but Authorization across a redirect, and any header may be a key."""
        session = self._session
        url = first = httpx.URL(session.address.url)
        plain = {
            "accept": "application/json, application/yaml",
            "accept-encoding": "gzip",
            "user-agent": f"relay/{__version__}",
            headers.NODE: session.state.id,
        }
        if selector := session.options.selector:
            plain["flagd-selector"] = selector
        if self._etag:
            plain["if-none-match"] = self._etag
        for _ in range(MAX_REDIRECTS + 1):
            at_home = (url.scheme, url.netloc) == (first.scheme, first.netloc)
            sent = plain | session.headers if at_home else plain
            request = client.build_request(
                "GET", url, headers={k.encode(): v.encode() for k, v in sent.items()}
            )
            response = await client.send(request, stream=True)
            if response.next_request is None:
                return response
            await response.aclose()
            url = response.next_request.url
            if first.scheme == "https" and url.scheme != "https":
                raise LinkError("it redirects from https to plain http", kind="redirect")
        raise LinkError(f"it redirects more than {MAX_REDIRECTS} times", kind="redirect")

    async def _read(self, response: httpx.Response) -> Entries:
        limit = self._session.settings.max_document_bytes
        body = bytearray()
        self._reader.check_size(headers.read_seconds(response.headers.get("content-length", "")))
        async for chunk in response.aiter_raw():  # Raw, since httpx would inflate with no limit.
            body += chunk
            self._reader.check_size(len(body))
        data = bytes(body)
        if response.headers.get("content-encoding", "").lower() == "gzip":
            try:
                data = zlib.decompressobj(wbits=31).decompress(data, limit + 1)
            except zlib.error as error:
                raise BadDocument(f"its gzip is damaged: {error}") from None
            self._reader.check_size(len(data))
        kind = response.headers.get("content-type", "").lower()
        # A selector in the path can end in .yaml, and what a node answers is JSON all the same.
        by_name = response.url.path.lower().endswith(YAML_SUFFIXES) and not data.startswith(b'{"')
        if "yaml" in kind or by_name:
            data = await from_yaml(data, limit)
        return await gather(self._reader.read(data))


def _freshness(response: httpx.Response, asked_at: float) -> Freshness:
    """Between polls nothing proves the flags current, so even a live source has an age."""
    claim = headers.read_freshness(response.headers, asked_at)
    age = claim.age(asked_at) + headers.read_seconds(response.headers.get("age", ""))
    return Freshness.aged(claim.origin, age, asked_at, live=claim.live)


def _refusal(response: httpx.Response) -> Exception:
    """The body is left out: an error page may quote the request, credentials and all."""
    said = f"HTTP {response.status_code} {httpx.codes.get_reason_phrase(response.status_code)}"
    match response.status_code:
        case 401:
            return GRPCError(Status.UNAUTHENTICATED, said)
        case 403:
            return GRPCError(Status.PERMISSION_DENIED, said)
        case 400 if response.url.scheme == "http":
            said += " (is the selector well-formed, and does the port expect https?)"
    return LinkError(f"it answered {said}", kind="status")
