"""A TCP forwarder on loopback that fails as networks do."""

import socket
import struct
from contextlib import suppress

import trio

from tests.support.nodes import free_port


class Forwarder:
    def __init__(self, target_port):
        self.target_port = target_port
        self.port = free_port()
        self.uri = f"grpc://127.0.0.1:{self.port}"
        self.connections = 0
        """How many it has forwarded so far."""
        self.bytes_down = 0
        self._scopes = set()
        self._refusing = False
        self._flowing = trio.Event()
        self._flowing.set()

    @property
    def open_connections(self):
        return len(self._scopes)

    async def start(self, nursery):
        listeners = await trio.open_tcp_listeners(self.port, host="127.0.0.1")
        await nursery.start(trio.serve_listeners, self._forward, listeners)
        return self

    def reset(self):
        """Reset the open connections. New ones are forwarded."""
        for scope in self._scopes:
            scope.cancel()

    def cut(self):
        """Reset the open connections, and each new one."""
        self._refusing = True
        self.reset()

    def freeze(self):
        """Stop passing bytes, and keep every socket open."""
        if self._flowing.is_set():
            self._flowing = trio.Event()

    def heal(self):
        self._refusing = False
        self._flowing.set()

    async def _forward(self, client):
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        if self._refusing:
            return
        with trio.CancelScope() as scope, suppress(OSError):
            self._scopes.add(scope)
            try:
                server = await trio.open_tcp_stream("127.0.0.1", self.target_port)
                self.connections += 1
                async with server, trio.open_nursery() as nursery:
                    nursery.start_soon(self._copy, client, server, False, scope)
                    nursery.start_soon(self._copy, server, client, True, scope)
            finally:
                self._scopes.remove(scope)

    async def _copy(self, source, sink, down, connection):
        with suppress(trio.BrokenResourceError):
            async for data in source:
                await self._flowing.wait()
                self.bytes_down += len(data) * down
                await sink.send_all(data)
        await self._flowing.wait()
        connection.cancel()
