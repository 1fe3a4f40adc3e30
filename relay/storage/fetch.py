"""Getting a bootstrap file's bytes, within fixed limits, from a place that is not trusted."""

from pathlib import Path

import trio

from relay.net.errors import explain
from relay.net.proxy import is_exempt
from relay.net.tls import client_context
from relay.storage.export import MAX_BYTES
from relay.storage.fgs import BadFile
from relay.watch import read_file

TIMEOUT_SECS = 10


async def fetch(place: str, ca_file: Path | None) -> bytes:
    """`place` is a path or an https:// URL. Raises BadFile."""
    with trio.move_on_after(TIMEOUT_SECS):
        data = await (_download(place, ca_file) if "://" in place else _read(Path(place)))
        if data[:100].lstrip().startswith(b"<"):
            raise BadFile("it is an HTML page")
        return data
    raise BadFile(f"it did not arrive in {TIMEOUT_SECS} s")


async def _read(path: Path) -> bytes:
    data = await trio.to_thread.run_sync(read_file, path, MAX_BYTES, abandon_on_cancel=True)
    if isinstance(data, OSError):
        raise BadFile(f"cannot read it: {data.strerror}")
    return data


async def _download(url: str, ca_file: Path | None) -> bytes:
    import httpx

    too_large = BadFile(f"it is larger than the limit of {MAX_BYTES} bytes")
    try:
        tls = client_context(ca_file=ca_file, alpn="http/1.1")
    except ValueError as error:
        raise BadFile(str(error)) from None
    try:
        target = httpx.URL(url)
        direct = is_exempt(target.host, target.port or 443)
        async with (
            httpx.AsyncClient(verify=tls, timeout=None, trust_env=not direct) as client,
            client.stream("GET", target, headers={"accept-encoding": "identity"}) as response,
        ):
            if response.is_redirect:
                raise BadFile(f"it redirects (HTTP {response.status_code}), which is not followed")
            if response.status_code != 200:
                raise BadFile(f"the server answered HTTP {response.status_code}")
            if "html" in response.headers.get("content-type", "").lower():
                raise BadFile("it is an HTML page")
            if int(response.headers.get("content-length", 0)) > MAX_BYTES:
                raise too_large
            body = bytearray()
            async for chunk in response.aiter_raw():
                body += chunk
                if len(body) > MAX_BYTES:
                    raise too_large
            return bytes(body)
    except BadFile:
        raise
    except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError) as error:
        raise BadFile(f"cannot fetch it: {explain(error)}") from None
