"""The network, with no knowledge of flags: one port for gRPC and HTTP/1.1, and clients for both.

From the bottom up: a `poller` watches the sockets; a `link` is one socket, with or without TLS;
`http2` carries gRPC messages over a link, for `grpc_server` and `grpc_client` alike; `http_server`
answers HTTP/1.1 and hands over to event streams and WebSockets; the `port` accepts and splits.

Writing never blocks. Bytes go straight to the kernel, and what it refuses waits as slices of the
caller's own buffers. So one loop can serve thousands of subscribers with no task switch and no
copy, through the `Outlet` interface.
"""
