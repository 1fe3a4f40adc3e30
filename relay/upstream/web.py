"""HTTP requests for one source. Its credentials go to its own host, and to no other.

This uses httpx's transports and not its client, which would log each URL, keep cookies, and send
every header but Authorization after a redirect.
"""

import functools
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, aclosing, asynccontextmanager

import httpx

from relay import __version__
from relay.net.errors import WANTS_TLS, LinkError, explain
from relay.net.peer import join_address
from relay.net.proxy import Proxy, proxy_for
from relay.net.tls import client_context
from relay.upstream.session import Session

MAX_REDIRECTS = 5
REFUSAL_BYTES = 1024  # Of an error page: enough to tell that it came from a TLS port.

_ALWAYS = {"user-agent": f"relay/{__version__}", "accept-encoding": "identity"}
_PLAINTEXT = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Unused, but httpx would load CAs for it.


class Web:
    """It keeps one connection to the source's host. Errors are raised as LinkError."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._home = httpx.URL(session.address.url)
        self._kept: httpx.AsyncHTTPTransport | None = None
        self._kept_tls: ssl.SSLContext | None = None

    async def aclose(self) -> None:
        if self._kept:
            await self._kept.aclose()

    @asynccontextmanager
    async def get(
        self, public: Mapping[str, str], secret: Mapping[str, str]
    ) -> AsyncIterator[tuple[httpx.URL, httpx.Response]]:
        """The source's URL, or where it redirects to, and the answer with its body unread."""
        url = self._home
        for _ in range(MAX_REDIRECTS + 1):
            headers = {**public, **secret} if self._may_trust(url) else public
            async with self.request("GET", url, headers) as response:
                if not response.has_redirect_location:
                    yield url, response
                    return
                await read_up_to(response, REFUSAL_BYTES)  # So that the connection can be kept.
            url = _redirected(url, response.headers["location"])
        raise LinkError(f"it redirects more than {MAX_REDIRECTS} times", kind="redirect")

    @asynccontextmanager
    async def request(
        self,
        method: str,
        url: httpx.URL,
        headers: Mapping[str, str],
        form: Mapping[str, str] | None = None,
    ) -> AsyncIterator[httpx.Response]:
        fields = {name.encode(): value.encode() for name, value in {**_ALWAYS, **headers}.items()}
        proxy = proxy_for(url.host, url.port or (443 if url.scheme == "https" else 80))
        try:
            async with AsyncExitStack() as stack:
                if self.is_home(url):
                    transport = await self._to_home(proxy)
                else:
                    transport = await stack.enter_async_context(_transport(self._for_others, proxy))
                request = httpx.Request(method, url, headers=fields, data=form)
                response = await transport.handle_async_request(request)
                yield await stack.enter_async_context(aclosing(response))
        except httpx.ProxyError as error:
            status = str(error)[:3]
            raise LinkError(
                f"the HTTPS_PROXY refused to connect (HTTP {status})", "proxy"
            ) from None
        except httpx.RemoteProtocolError:
            hint = "; it may expect TLS" * (url.scheme == "http")
            raise LinkError(f"the peer's answer is cut short or not HTTP{hint}", "closed") from None
        except (httpx.HTTPError, ssl.SSLError) as error:
            cause = explain(error)
            if proxy and cause.kind in ("refused", "dns", "unreachable"):
                raise LinkError(f"cannot use HTTPS_PROXY: {cause}", "proxy") from None
            raise cause from None

    def is_home(self, url: httpx.URL) -> bool:
        return (url.scheme, url.netloc) == (self._home.scheme, self._home.netloc)

    def _may_trust(self, url: httpx.URL) -> bool:
        """The source's own host, which may send us from http to https."""
        return url.netloc == self._home.netloc and url.scheme in (self._home.scheme, "https")

    async def _to_home(self, proxy: Proxy | None) -> httpx.AsyncHTTPTransport:
        tls = self._session.tls
        if self._kept is None or tls is not self._kept_tls:
            await self.aclose()
            self._kept, self._kept_tls = _transport(tls or _PLAINTEXT, proxy), tls
        return self._kept

    @functools.cached_property
    def _for_others(self) -> ssl.SSLContext:
        """With no client certificate, which is a credential too."""
        try:
            return client_context(ca_file=self._session.options.ca_file, alpn="http/1.1")
        except ValueError as error:
            raise LinkError(str(error), kind="certificate") from None


async def read_up_to(response: httpx.Response, limit: int) -> bytes:
    """The body as it was sent, or a start of it that is longer than `limit`."""
    body = bytearray()
    async with aclosing(response.aiter_raw()) as chunks:  # type: ignore[type-var]  # A generator.
        async for chunk in chunks:
            body += chunk
            if len(body) > limit:
                break
    return bytes(body)


async def refusal(response: httpx.Response, who: str = "it") -> LinkError:
    """The body is left out: an error page may quote the request, credentials and all."""
    status = response.status_code
    said = f"HTTP {status} {httpx.codes.get_reason_phrase(status)}".strip()
    if status in (401, 403):
        return LinkError(f"{who} rejected our key ({said})", kind="rejected")
    if status == 407:
        return LinkError("the HTTPS_PROXY wants other credentials (HTTP 407)", kind="proxy")
    if status == 400 and b" HTTPS " in await read_up_to(response, REFUSAL_BYTES):
        return LinkError(WANTS_TLS, kind="tls_required")  # nginx, Go and we all use the word.
    return LinkError(f"{who} answered {said}", kind="status")


def _redirected(url: httpx.URL, location: str) -> httpx.URL:
    try:
        onward = url.join(location)
        if not onward.host or not 0 <= (onward.port or 0) < 65536:
            raise ValueError
    except httpx.InvalidURL, ValueError:
        raise LinkError("it redirects to something that is not a URL", kind="redirect") from None
    if onward.scheme not in (url.scheme, "https"):
        raise LinkError("it redirects to a URL that is not https", kind="redirect")
    return onward


def _transport(tls: ssl.SSLContext, proxy: Proxy | None) -> httpx.AsyncHTTPTransport:
    through = None
    if proxy:
        headers = {b"proxy-authorization": proxy.authorization} if proxy.authorization else {}
        through = httpx.Proxy(f"http://{join_address(proxy.host, proxy.port)}", headers=headers)
    limits = httpx.Limits(keepalive_expiry=None)
    return httpx.AsyncHTTPTransport(verify=tls, proxy=through, limits=limits, trust_env=False)
