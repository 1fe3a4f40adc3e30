"""A node's process and a link to it, with the ways in which each can fail."""

import os
import resource
import signal
import subprocess
import sys
import threading
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import trio

from drills import Violation
from tests.support.forwarder import Forwarder
from tests.support.nodes import NodeProcess, child_environment, free_port

SLOW_BYTES, SLOW_SECS = 256, 0.1  # Less than the edits need, so a backlog builds.


class Node(NodeProcess):
    def __init__(self, folder: Path, name: str, plant: str | None, **settings: Any) -> None:
        own = {"name": name, "sync_port": free_port(), "state_dir": str(folder / name)}
        super().__init__(folder, own | settings)
        self.name = name
        self.life = 0
        """Goes up with each kill."""
        self.frozen = False
        self.woke_at = 0.0
        self._module = ["drills.planted", plant] if plant else ["relay"]
        self._killed = False
        self._room = resource.RLIM_INFINITY

    def launch(self, *_: object, **__: object) -> None:
        """Its log goes through a pipe, so that a full disk does not silence it."""
        self.write_config()
        self.process = subprocess.Popen(
            [sys.executable, "-m", *self._module, "serve", "--config", self.config],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=child_environment({"PYTHONPATH": os.environ["PYTHONPATH"]}),
        )
        self._killed = False
        self.limit_disk(self._room)
        self._log.touch()
        threading.Thread(target=self._copy_log, args=[self.process.stdout], daemon=True).start()

    async def restart(self) -> None:
        try:
            await self.start()
        except RuntimeError:
            raise Violation(f"{self.name} would not start: {self.log[-1000:]}") from None

    def kill(self) -> None:
        self._killed = True
        self.life += 1
        if self.process:
            self.process.kill()
            self.process.wait()

    def freeze(self) -> None:
        self.frozen = True
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self.process.send_signal(signal.SIGCONT)
        self.frozen, self.woke_at = False, trio.current_time()

    def limit_disk(self, room: int = resource.RLIM_INFINITY) -> None:
        """Make each write fail at that many bytes into its file, as on a full disk."""
        self._room = room
        if self.process.poll() is None:
            with suppress(ProcessLookupError):
                resource.prlimit(
                    self.process.pid, resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY)
                )

    def check_health(self) -> None:
        if not self._killed and self.process.poll() is not None:
            raise Violation(f"{self.name} exited with {self.process.returncode}")
        for sign in "Traceback", "ignoring":
            if sign in (log := self.log):
                raise Violation(f"{self.name} logged: {log[log.index(sign) :]:.2000}")

    def _copy_log(self, pipe: Any) -> None:
        with pipe, self._log.open("ab", buffering=0) as log:
            for line in pipe:
                log.write(b"%.2f %b" % (time.monotonic(), line))


class Link(Forwarder):
    def __init__(self, name: str, parent: Node) -> None:
        super().__init__(parent.port)
        self.name = name
        self.slow = False

    async def _copy(self, source: Any, *rest: Any) -> None:
        await super()._copy(self._paced(source), *rest)

    async def _paced(self, source: trio.SocketStream) -> AsyncIterator[bytes]:
        while data := await source.receive_some(SLOW_BYTES if self.slow else None):
            if self.slow:
                await trio.sleep(SLOW_SECS)
            yield data
