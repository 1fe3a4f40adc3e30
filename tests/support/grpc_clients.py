"""Two gRPC clients that share no code with relay, behind one interface for trio tests."""

import asyncio
import json
import queue
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

import grpc
import grpclib.client
import trio
from google.protobuf.json_format import MessageToDict
from grpclib.const import Cardinality
from grpclib.encoding.base import CodecBase
from grpclib.exceptions import GRPCError, StreamTerminatedError

from tests.support import schema
from tests.support.nodes import PATIENCE_SECS, defaults
from tests.support.schema import pb
from tests.support.threads import on_asyncio, result_of


class Ended(Exception):
    """A call is over. `code` is its status by name, such as "UNAVAILABLE" or "OK"."""

    def __init__(self, code, details=""):
        super().__init__(f"{code}: {details}")
        self.code, self.details = code, details or ""


class RawCodec(CodecBase):
    __content_subtype__ = "proto"

    def encode(self, message, message_type):
        return message

    def decode(self, data, message_type):
        return data


def as_bytes(message):
    return message if isinstance(message, bytes) else message.SerializeToString()


class Call:
    """Bytes in both directions. It reads only when asked to, so not asking makes a slow reader."""

    _receiving = None

    async def receive(self):
        """The next message. Raises Ended. If this is cancelled, nothing is lost."""
        self._receiving = self._receiving or self._start_receiving()
        data = await result_of(self._receiving)
        self._receiving = None
        return data

    async def ended(self):
        """Read to the end, and return the Ended."""
        try:
            with trio.fail_after(PATIENCE_SECS):
                while True:
                    await self.receive()
        except Ended as ended:
            return ended


class Subscription:
    """A SyncFlags stream and the flags that it has given. It checks the delta contract."""

    def __init__(self, call, deltas):
        self.call, self.headers, self.ended = call, call.headers, call.ended
        self.raw, self.messages = [], []
        self.flags = {}
        """Definitions by (flag set, key)."""
        self.context = None
        self._deltas = deltas

    @property
    def document(self):
        assert len({key for _, key in self.flags}) == len(self.flags), "one key is in two sets"
        return {"flags": {key: definition for (_, key), definition in self.flags.items()}}

    async def next(self):
        """Read and apply one SyncFlagsResponse, and return it."""
        self.raw.append(await self.call.receive())
        message = pb.SyncFlagsResponse.FromString(self.raw[-1])
        self.messages.append(message)
        assert message.revision == (len(self.messages) if self._deltas else 0)
        if message.HasField("sync_context"):
            self.context = MessageToDict(message.sync_context)
        if not message.is_delta:
            assert not message.flag_ops
            flags = json.loads(message.flag_configuration)["flags"]
            self.flags = {(flag_set_of(each), key): each for key, each in flags.items()}
            return message
        assert self._deltas and message.revision > 1 and not message.flag_configuration
        for op in message.flag_ops:
            if op.op == pb.FlagOp.OP_UPSERT:
                self.flags[op.flag_set_id, op.flag_key] = json.loads(op.flag_json)
            else:
                del self.flags[op.flag_set_id, op.flag_key]
        return message

    async def until(self, expected):
        """Read until its flags are exactly these keys, with these default variants."""
        with trio.move_on_after(PATIENCE_SECS - 1):
            while not self.messages or defaults(self.document) != expected:
                await self.next()
        assert self.messages and defaults(self.document) == expected


def flag_set_of(definition):
    name = definition.get("metadata", {}).get("flagSetId")
    return name if isinstance(name, str) else ""


class Client:
    """One connection. `metadata` goes with every call. A `ca_file` turns TLS on."""

    def __init__(self, port, *, metadata=None, ca_file=None, cert_file=None, key_file=None):
        self.port = getattr(port, "port", port)
        self.host = "localhost" if ca_file else "127.0.0.1"
        self.metadata = metadata or {}
        self.tls = ca_file, cert_file, key_file
        self.headers = {}
        """The response headers of the last unary call."""

    @asynccontextmanager
    async def call(self, path, *messages, end=True, metadata=None, deadline_secs=None):
        """Open any method. Messages are bytes or `pb` objects. With end=False, `send` adds more."""
        pairs = [(k.lower(), v) for k, v in (self.metadata | (metadata or {})).items()]
        call = self._open(path, pairs, deadline_secs)
        try:
            for place, message in enumerate(messages, 1):
                call.send(message, end=end and place == len(messages))
            if end and not messages:
                call.end()
            yield call
        finally:
            call.cancel()

    async def unary(self, path, request=b"", **options):
        """The reply's bytes. Raises Ended for any status but OK."""
        async with self.call(path, request, **options) as call:
            reply = await call.receive()
            self.headers = await call.headers()
            if (ended := await call.ended()).code != "OK":
                raise ended
            return reply

    async def fetch(self, selector="", *, provider_id="", **options):
        """FetchAllFlags's text."""
        request = pb.FetchAllFlagsRequest(provider_id=provider_id, selector=selector)
        reply = await self.unary(schema.FETCH_ALL_FLAGS, request, **options)
        return pb.FetchAllFlagsResponse.FromString(reply).flag_configuration

    async def get_metadata(self, **options):
        reply = await self.unary(schema.GET_METADATA, **options)
        return MessageToDict(pb.GetMetadataResponse.FromString(reply).metadata)

    @asynccontextmanager
    async def sync(self, selector="", *, deltas=False, provider_id="", **options):
        request = pb.SyncFlagsRequest(
            provider_id=provider_id, selector=selector, supports_deltas=deltas
        )
        async with self.call(schema.SYNC_FLAGS, request, **options) as call:
            yield Subscription(call, deltas)


class Grpcio(Client):
    """`async with Grpcio(node) as client`. `options` are channel arguments."""

    def __init__(self, port, *, options=(), **more):
        super().__init__(port, **more)
        self._options = [
            ("grpc.enable_http_proxy", 0),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.max_receive_message_length", -1),
            *options,
        ]

    async def __aenter__(self):
        target = f"{self.host}:{self.port}"
        ca, cert, key = (Path(path).read_bytes() if path else None for path in self.tls)
        if ca:
            credentials = grpc.ssl_channel_credentials(ca, key, cert)
            self._channel = grpc.secure_channel(target, credentials, self._options)
        else:
            self._channel = grpc.insecure_channel(target, self._options)
        return self

    async def __aexit__(self, *_):
        self._channel.close()

    def _open(self, path, metadata, deadline_secs):
        return _GrpcioCall(self._channel.stream_stream(path), metadata, deadline_secs)


class _GrpcioCall(Call):
    def __init__(self, method, metadata, deadline_secs):
        self._outbox, self._pool = queue.SimpleQueue(), ThreadPoolExecutor(2)
        self._call = method(iter(self._outbox.get, None), deadline_secs, metadata)

    def send(self, message, end=False):
        self._outbox.put(as_bytes(message))
        if end:
            self.end()

    def end(self):
        self._outbox.put(None)

    def cancel(self):
        self._call.cancel()
        self.end()
        self._pool.shutdown(wait=False)

    async def headers(self):
        return dict(await result_of(self._pool.submit(self._call.initial_metadata)))

    def _start_receiving(self):
        def receive():
            with suppress(StopIteration, grpc.RpcError):
                return next(self._call)
            raise Ended(self._call.code().name, self._call.details())

        return self._pool.submit(receive)


class Grpclib(Client):
    """`async with Grpclib(node) as client`."""

    async def __aenter__(self):
        ca, cert, key = self.tls
        context = ssl.create_default_context(cafile=ca) if ca else None
        if context:
            context.set_alpn_protocols(["h2"])
            if cert:
                context.load_cert_chain(cert, key)

        async def connect():
            return grpclib.client.Channel(self.host, self.port, codec=RawCodec(), ssl=context)

        self._channel = await result_of(on_asyncio(connect()))
        return self

    async def __aexit__(self, *_):
        async def close():
            self._channel.close()

        on_asyncio(close()).result()

    def _open(self, path, metadata, deadline_secs):
        options = {"metadata": metadata, "timeout": deadline_secs}
        return _GrpclibCall(
            lambda: self._channel.request(path, Cardinality.STREAM_STREAM, bytes, bytes, **options)
        )


class _GrpclibCall(Call):
    def __init__(self, request):
        self._outbox, self._inbox = asyncio.Queue(), asyncio.Queue(1)
        self._headers, self._answered, self._ended = {}, asyncio.Event(), None
        self._running = on_asyncio(self._run(request))

    def send(self, message, end=False):
        """Use `end` where you can: grpclib loses a reply that is over before its request."""
        on_asyncio(self._outbox.put((as_bytes(message), end)))

    def end(self):
        on_asyncio(self._outbox.put(None))

    def cancel(self):
        self._running.cancel()

    async def headers(self):
        await result_of(on_asyncio(self._answered.wait()))
        return self._headers

    def _start_receiving(self):
        async def receive():
            try:
                return await self._inbox.get()
            except asyncio.QueueShutDown:
                raise self._ended from None

        return on_asyncio(receive())

    async def _run(self, request):
        self._ended = Ended("OK")
        try:
            async with request() as stream:
                await stream.send_request()
                sending = asyncio.create_task(self._send_all(stream))
                try:
                    await stream.recv_initial_metadata()
                    self._headers = dict(stream.initial_metadata)
                    self._answered.set()
                    while (data := await stream.recv_message()) is not None:
                        await self._inbox.put(data)
                finally:
                    sending.cancel()
                stream._end_done = True  # grpclib would not read a status before our own end.
        except GRPCError as error:
            self._ended = Ended(error.status.name, error.message)
        except TimeoutError:
            self._ended = Ended("DEADLINE_EXCEEDED")
        except (StreamTerminatedError, OSError) as error:
            self._ended = Ended("UNAVAILABLE", str(error))
        finally:
            self._answered.set()
            self._inbox.shutdown()

    async def _send_all(self, stream):
        with suppress(Exception):  # The reading side reports what went wrong.
            while (item := await self._outbox.get()) is not None:
                await stream.send_message(item[0], end=item[1])
            await stream.end()


@contextmanager
def refused(code, naming=""):
    """`with refused("NOT_FOUND", "part of the details"): await client.fetch(...)`"""
    try:
        yield
    except Ended as ended:
        assert ended.code == code and naming in ended.details, ended
    else:
        raise AssertionError(f"the call was not refused with {code}")
