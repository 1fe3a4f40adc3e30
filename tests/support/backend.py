"""A flagd.sync.v1 server that does as a test tells it, on grpclib."""

import asyncio
import json
import socket
import time
from types import SimpleNamespace

import grpclib.server
from grpclib.const import Cardinality, Handler, Status
from grpclib.exceptions import GRPCError

from tests.support import schema
from tests.support.grpc_clients import RawCodec, as_bytes, flag_set_of
from tests.support.nodes import eventually, free_port
from tests.support.schema import pb
from tests.support.threads import on_asyncio, result_of


def snapshot(flags, *, revision=0, context=None, **more):
    """A SyncFlagsResponse. `flags` is the document's object or array, or its whole text."""
    text = flags if isinstance(flags, str) else json.dumps({"flags": flags, **more})
    return pb.SyncFlagsResponse(flag_configuration=text, revision=revision, sync_context=context)


def delta(*ops, revision=0, context=None):
    return pb.SyncFlagsResponse(
        is_delta=True, flag_ops=ops, revision=revision, sync_context=context
    )


def upsert(key, definition, flag_set=None):
    text = definition if isinstance(definition, str) else json.dumps(definition)
    return pb.FlagOp(op="OP_UPSERT", flag_key=key, flag_set_id=flag_set, flag_json=text)


def delete(key, flag_set=None):
    return pb.FlagOp(op="OP_DELETE", flag_key=key, flag_set_id=flag_set)


class FakeBackend:
    """`async with FakeBackend({"checkout": flag()}) as backend`. Set its attributes at any time."""

    def __init__(self, flags=None, *, tls=None, **more):
        self.port = free_port()
        self.uri = f"grpcs://localhost:{self.port}" if tls else f"grpc://127.0.0.1:{self.port}"
        self.opening = [] if flags is None else [snapshot(flags, **more)]
        """What each new stream is sent: messages or bytes, and a Status to end it."""
        self.headers = {}
        """Sent with every reply."""
        self.refuse = lambda call: None
        """Given a call, returns the Status to refuse it with, if any."""
        self.fetch = self._fetch_from_opening
        """Given a selector, returns FetchAllFlags's text, or a Status."""
        self.silent = False
        """While true, new calls get no answer."""
        self.calls = []
        """Every call so far, with its `method`, `request`, `metadata` and the time it came `at`."""
        self.relay_v1 = False
        """Whether to answer Subscribe in place of SyncFlags. `call.heard` has the FromChilds."""
        self._tls, self._server, self._outboxes = tls, None, set()

    async def __aenter__(self):
        return await self.start()

    async def __aexit__(self, *_):
        on_asyncio(self._stop()).result()

    @property
    def open_streams(self):
        return len(self._outboxes)

    def calls_to(self, method="SyncFlags"):
        return [call for call in self.calls if call.method == method]

    async def start(self):
        """Start it, or start it again on the same port."""
        await result_of(on_asyncio(self._start()))
        return self

    async def stop(self):
        """Its connections just close."""
        await result_of(on_asyncio(self._stop()))

    async def until_streams(self, count=1):
        """Wait until this many streams have ever been opened, and one is open."""
        method = "Subscribe" if self.relay_v1 else "SyncFlags"
        await eventually(lambda: len(self.calls_to(method)) >= count and self.open_streams)

    async def publish(self, flags, **more):
        """Send a snapshot to the open streams, and open later ones with it."""
        self.opening = [snapshot(flags, **more)]
        await self.send(*self.opening)

    async def send(self, *items):
        """Send to the open streams alone: messages or bytes, and a Status to end them."""

        async def put():
            for outbox in self._outboxes:
                for item in items:
                    outbox.put_nowait(item)

        await result_of(on_asyncio(put()))

    def __mapping__(self):
        methods = {
            schema.SYNC_FLAGS: self._sync_flags,
            schema.FETCH_ALL_FLAGS: self._fetch_all_flags,
            schema.GET_METADATA: self._get_metadata,
            schema.SUBSCRIBE: self._subscribe,
        }
        return {
            path: Handler(method, Cardinality.STREAM_STREAM, bytes, bytes)
            for path, method in methods.items()
        }

    async def _start(self):
        self._server = grpclib.server.Server([self], codec=RawCodec())
        await self._server.start(sock=socket.create_server(("127.0.0.1", self.port)), ssl=self._tls)

    async def _stop(self):
        if server := self._server:
            self._server = None
            server._server.abort_clients()  # grpclib's own close leaves connections open.
            server.close()
            await asyncio.sleep(0)

    async def _admit(self, stream, method, kind):
        request = kind.FromString(await stream.recv_message())
        call = SimpleNamespace(
            method=method, request=request, metadata=dict(stream.metadata), at=time.monotonic()
        )
        call.heard = [request]
        self.calls.append(call)
        while self.silent:
            await asyncio.sleep(0.01)
        if status := self.refuse(call):
            raise GRPCError(status, "the test said so")
        await stream.send_initial_metadata(metadata={k.lower(): v for k, v in self.headers.items()})
        return call

    async def _stream(self, stream):
        self._outboxes.add(outbox := asyncio.Queue())
        try:
            for item in self.opening:
                outbox.put_nowait(item)
            while not isinstance(item := await outbox.get(), Status):
                await stream.send_message(as_bytes(item))
            await stream.send_trailing_metadata(status=item, status_message="the test said so")
        finally:
            self._outboxes.remove(outbox)

    async def _sync_flags(self, stream):
        await self._admit(stream, "SyncFlags", pb.SyncFlagsRequest)
        await self._stream(stream)

    async def _subscribe(self, stream):
        if not self.relay_v1:
            raise GRPCError(Status.UNIMPLEMENTED)
        call = await self._admit(stream, "Subscribe", pb.FromChild)

        async def listen():
            async for data in stream:
                call.heard.append(pb.FromChild.FromString(data))

        listening = asyncio.create_task(listen())
        try:
            await self._stream(stream)
        finally:
            listening.cancel()

    async def _fetch_all_flags(self, stream):
        call = await self._admit(stream, "FetchAllFlags", pb.FetchAllFlagsRequest)
        if isinstance(answer := self.fetch(call.request.selector), Status):
            raise GRPCError(answer, "the test said so")
        await stream.send_message(as_bytes(pb.FetchAllFlagsResponse(flag_configuration=answer)))

    async def _get_metadata(self, stream):
        await self._admit(stream, "GetMetadata", pb.GetMetadataRequest)
        await stream.send_message(as_bytes(pb.GetMetadataResponse(metadata={})))

    def _fetch_from_opening(self, selector):
        try:
            document = json.loads(self.opening[0].flag_configuration)
            flags = document["flags"]
        except IndexError, KeyError, AttributeError, ValueError:
            return Status.UNIMPLEMENTED
        if selector.startswith("flagSetId=") and isinstance(flags, dict):
            inherited, wanted = flag_set_of(document), selector.removeprefix("flagSetId=")
            document["flags"] = {
                key: each
                for key, each in flags.items()
                if (flag_set_of(each) or inherited) == wanted
            }
        return json.dumps(document)
