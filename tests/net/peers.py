"""gRPC servers that share no code with ours. Each echoes, or fails when it is sent b"fail"."""

import asyncio
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import grpclib.server
from grpclib.const import Cardinality, Handler, Status
from grpclib.exceptions import GRPCError

from tests.support.grpc_clients import RawCodec


@contextmanager
def grpcio_server(credentials=None, **options):
    def echo(messages, context):
        context.send_initial_metadata([("x-seen", dict(context.invocation_metadata())["x-key"])])
        for message in messages:
            if message == b"fail":
                context.abort(grpc.StatusCode.NOT_FOUND, "100% naïve")
            yield message

    methods = {"Echo": grpc.stream_stream_rpc_method_handler(echo)}
    with ThreadPoolExecutor(20) as pool:
        server = grpc.server(
            pool, [grpc.method_handlers_generic_handler("test", methods)], **options
        )
        if credentials:
            number = server.add_secure_port("127.0.0.1:0", credentials)
        else:
            number = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield number
        finally:
            server.stop(0).wait()


class _Echo:
    def __mapping__(self):
        return {"/test/Echo": Handler(self.echo, Cardinality.STREAM_STREAM, bytes, bytes)}

    async def echo(self, stream):
        await stream.send_initial_metadata(metadata={"x-seen": stream.metadata["x-key"]})
        while (message := await stream.recv_message()) is not None:
            if message == b"fail":
                raise GRPCError(Status.NOT_FOUND, "100% naïve")
            await stream.send_message(message)


@contextmanager
def grpclib_server():
    done = threading.Event()

    async def serve():
        server = grpclib.server.Server([_Echo()], codec=RawCodec())
        await server.start(sock=listener)
        await asyncio.to_thread(done.wait)
        server.close()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=lambda: asyncio.run(serve()))
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            done.set()
            thread.join()
