"""What a node needs from the process that it runs in: a clock, signals, and a word with systemd."""

import gc
import logging
import os
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import trio

from relay.config.settings import Settings
from relay.node import Node, open_node
from relay.storage.moment import uptime
from relay.watch import Reloading

log = logging.getLogger(__name__)


class BootClock(trio.abc.Clock):
    """trio's own clock stops while the machine is suspended, and flags go on ageing."""

    def start_clock(self) -> None:
        pass

    def current_time(self) -> float:
        return uptime()

    def deadline_to_sleep_time(self, deadline: float) -> float:
        return deadline - self.current_time()


async def run_until_signalled(file: Path | None, load: Callable[[], Settings]) -> None:
    """SIGHUP reloads the clients, SIGTERM drains, and Ctrl-C leaves with no wait."""
    settings = Reloading("settings", [file], load)
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
        async with open_node(settings.value) as node, trio.open_nursery() as nursery:
            problems = node.state.problems
            nursery.start_soon(settings.run, problems, node.reconfigure)
            nursery.start_soon(_tell_systemd_when_ready, node)
            gc.freeze()  # What is here now stays for good, so no collection need walk it.
            while (number := await anext(signals)) == signal.SIGHUP:
                if settings.reload(problems, node.reconfigure):
                    log.info("settings reloaded")

            _exit_at_a_second_signal()
            _tell_systemd("STOPPING=1")
            await node.drain(node.settings.drain_secs if number == signal.SIGTERM else 0)
            nursery.cancel_scope.cancel()


def _exit_at_a_second_signal() -> None:
    """It works whatever the node is waiting for, and is safe since every write is atomic."""
    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, lambda number, _: os._exit(128 + number))


async def _tell_systemd_when_ready(node: Node) -> None:
    await node.state.store.changed.until(lambda: node.state.ready)
    _tell_systemd("READY=1")


def _tell_systemd(message: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
            sock.setblocking(False)
            sock.sendto(message.encode(), f"\0{address[1:]}" if address[0] == "@" else address)
