"""h11 on trio, as its documentation shows it, giving every request the same reply. PORT BODY"""

import contextlib
import sys
from functools import partial

import h11
import trio


async def serve(body: bytes, stream: trio.SocketStream) -> None:
    http = h11.Connection(h11.SERVER)
    headers = [("content-type", "application/json"), ("content-length", str(len(body)))]
    with contextlib.suppress(trio.BrokenResourceError, h11.RemoteProtocolError):
        while not isinstance(event := http.next_event(), h11.ConnectionClosed):
            if event is h11.NEED_DATA:
                http.receive_data(await stream.receive_some())
            elif isinstance(event, h11.EndOfMessage):
                await stream.send_all(
                    http.send(h11.Response(status_code=200, headers=headers))
                    + http.send(h11.Data(body))
                    + http.send(h11.EndOfMessage())
                )
                if http.our_state is h11.MUST_CLOSE:
                    return
                http.start_next_cycle()


if __name__ == "__main__":
    handler = partial(serve, sys.argv[2].encode())
    trio.run(partial(trio.serve_tcp, handler, int(sys.argv[1]), host="127.0.0.1"))
