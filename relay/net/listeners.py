"""Listening sockets, and the descriptors that their connections need."""

import os
import resource
import socket
from contextlib import suppress

import trio

from relay.net.peer import join_address

# Kept back from clients, so that a flood cannot stop upstream links, DNS or snapshot writes.
RESERVED_FILES = 128
# Asked for in turn where the hard limit is infinite, which the kernel does not really allow.
_USUAL_CEILINGS = (1024 * 1024, 10_240)


async def open_listeners(host: str, port: int) -> list[trio.SocketListener]:
    """Listen on all of a host's addresses, on one port. Port 0 picks a free one."""
    name = None if host in {"", "::"} else host  # None is every address, IPv4 and IPv6.
    try:
        listeners = await trio.open_tcp_listeners(port, host=name)  # With the largest backlog.
        if port == 0 and len(listeners) > 1:  # Each address has picked a port of its own.
            picked = listeners[0].socket.getsockname()[1]
            for listener in listeners:
                listener.socket.close()
            listeners = await trio.open_tcp_listeners(picked, host=name)
    except OSError as error:
        unknown = isinstance(error, socket.gaierror) or error.errno is None
        cause = error.strerror if unknown else os.strerror(error.errno or 0)
        failure = OSError(f"cannot listen on {join_address(host, port)}: {cause}")
        failure.errno = error.errno
        raise failure from error
    return listeners


def connection_capacity() -> int:
    """Raise the open-file limit as far as it goes, and return how many connections fit in it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in _USUAL_CEILINGS if hard == resource.RLIM_INFINITY else (hard,):
        with suppress(OSError, ValueError):
            if wanted > soft:
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                soft = wanted
    return max(soft - RESERVED_FILES, soft // 2)
