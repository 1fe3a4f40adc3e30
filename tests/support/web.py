"""A web server and a forward proxy on loopback, which do as a test tells them."""

import json
from contextlib import suppress
from types import SimpleNamespace
from urllib.parse import urlsplit

import h11
import trio

from tests.support.nodes import eventually, free_port


def document(flags, **headers):
    """An answer. An underscore in a header's name stands for a hyphen."""
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    return 200, named, json.dumps({"flags": flags}).encode()


class Site:
    """`answer` is (status, headers, body), None to hang, or a function of the request to those."""

    def __init__(self, answer, tls=None):
        self.answer, self.port, self._tls = answer, free_port(), tls
        self.url = f"https://localhost:{self.port}" if tls else f"http://127.0.0.1:{self.port}"
        self.requests = []
        self.connections = 0
        self._scopes = set()

    async def start(self, nursery):
        listeners = await trio.open_tcp_listeners(self.port, host="127.0.0.1")
        await nursery.start(trio.serve_listeners, self._serve, listeners)
        return self

    def hang_up(self):
        for scope in self._scopes:
            scope.cancel()

    async def until_asked(self, times=2):
        """Wait for this many more requests. The second shows that the first was dealt with."""
        goal = len(self.requests) + times
        await eventually(lambda: len(self.requests) >= goal)
        return self.requests[-1]

    async def _serve(self, stream):
        self.connections += 1
        if self._tls:
            stream = trio.SSLStream(stream, self._tls, server_side=True, https_compatible=True)
        http = h11.Connection(h11.SERVER)
        with trio.CancelScope() as scope, suppress(trio.BrokenResourceError, h11.ProtocolError):
            self._scopes.add(scope)
            while request := await self._read(http, stream):
                self.requests.append(request)
                answer = self.answer(request) if callable(self.answer) else self.answer
                if answer is None:
                    await trio.sleep_forever()
                status, headers, body = answer
                if status == 200 and request.headers.get("if-none-match", 0) == headers.get("etag"):
                    status, body = 304, b""
                request.status = status
                if "transfer-encoding" not in headers:
                    headers = {"content-length": str(len(body)), **headers}
                head = h11.Response(status_code=status, headers=list(headers.items()))
                for event in head, h11.Data(body), h11.EndOfMessage():
                    await stream.send_all(http.send(event))
                http.start_next_cycle()

    async def _read(self, http, stream):
        request = None
        while True:
            match http.next_event():
                case h11.Request(target=target, headers=headers):
                    named = {name.decode(): value.decode() for name, value in headers}
                    request = SimpleNamespace(target=target.decode(), headers=named, body=b"")
                    request.at = trio.current_time()
                    request.certificate = self._tls and stream.getpeercert()
                case h11.Data(data=data):
                    request.body += data
                case h11.EndOfMessage() | h11.ConnectionClosed():
                    return request
                case _:
                    http.receive_data(await stream.receive_some())


class Proxy:
    """Whatever host is asked for, it connects to that port on loopback."""

    def __init__(self):
        self.port = free_port()
        self.heads = []
        """The first request of each connection."""
        self.refusal = None

    async def start(self, nursery):
        listeners = await trio.open_tcp_listeners(self.port, host="127.0.0.1")
        await nursery.start(trio.serve_listeners, self._serve, listeners)
        return self

    async def _serve(self, client):
        with suppress(trio.BrokenResourceError, OSError):
            head = b""
            while b"\r\n\r\n" not in head:
                if not (data := await client.receive_some()):
                    return
                head += data
            self.heads.append(head.decode())
            if self.refusal:
                await client.send_all(b"HTTP/1.1 %d No\r\nContent-Length: 0\r\n\r\n" % self.refusal)
                return
            method, target, _ = head.decode().split(" ", 2)
            port = urlsplit(f"//{target}" if method == "CONNECT" else target).port
            server = await trio.open_tcp_stream("127.0.0.1", port)
            async with server, trio.open_nursery() as nursery:
                if method == "CONNECT":
                    await client.send_all(b"HTTP/1.1 200 Connected\r\n\r\n")
                else:
                    await server.send_all(head)
                nursery.start_soon(_copy, client, server, nursery.cancel_scope)
                nursery.start_soon(_copy, server, client, nursery.cancel_scope)


async def _copy(source, sink, connection):
    with suppress(trio.BrokenResourceError):
        async for data in source:
            await sink.send_all(data)
    connection.cancel()
