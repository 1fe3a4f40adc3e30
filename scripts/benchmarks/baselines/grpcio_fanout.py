"""`SyncFlags` on grpcio's C core, sending bytes that are already encoded. PORT [CERT KEY]"""

import asyncio
import sys
import threading
from pathlib import Path
from typing import Any

import grpc  # type: ignore[import-untyped]

from benchmarks.baselines import control
from benchmarks.wire import SYNC_FLAGS


async def main(port: str, *tls: bytes) -> None:
    loop = asyncio.get_running_loop()
    latest = control.next_message()
    changed = asyncio.Event()

    async def sync_flags(_: bytes, context: Any) -> None:
        while True:
            next_change = changed
            await context.write(latest)
            await next_change.wait()

    def publish(message: bytes) -> None:
        nonlocal latest, changed
        changed.set()
        latest, changed = message, asyncio.Event()

    def follow_orders() -> None:
        while True:
            message = control.next_message()
            control.acknowledge()
            control.wait_for_go()
            loop.call_soon_threadsafe(publish, message)

    _, service, method = SYNC_FLAGS.split("/")
    handlers = {method: grpc.unary_stream_rpc_method_handler(sync_flags)}
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler(service, handlers)],
        options=[("grpc.http2.max_ping_strikes", 0), ("grpc.server.max_pending_requests", 20_000)],
    )
    if tls:
        cert, key = tls
        server.add_secure_port(f"127.0.0.1:{port}", grpc.ssl_server_credentials([(key, cert)]))
    else:
        server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    control.acknowledge()
    threading.Thread(target=follow_orders, daemon=True).start()
    await server.wait_for_termination()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], *(Path(file).read_bytes() for file in sys.argv[2:])))
