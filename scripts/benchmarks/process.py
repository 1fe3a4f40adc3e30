"""A server's process: pinned to its core, measured from outside, and always stopped."""

import contextlib
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

from benchmarks import Failure

# Read before the load generator pins itself. With one core to use, the two are the same.
LOAD_CORE, SERVER_CORE = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))

PATIENCE_SECS = 240  # flagd takes tens of seconds over one large fan-out.
WAIT_SECS = 45  # For anything else that a server does.


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [sock.getsockname()[1] for sock in held]


@contextlib.contextmanager
def _on_core(core: int) -> Iterator[None]:
    """A child inherits its parent's cores, so Go and grpcio size their thread pools for one."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {core})
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


class Process:
    def __init__(
        self,
        name: str,
        command: Sequence[object],
        *,
        port: int = 0,
        env: Mapping[str, str] = {},
        core: int = SERVER_CORE,
        piped: bool = False,
    ) -> None:
        self.name = name
        self.port = port
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed on exit)
        # The caller's settings would change what is measured, or send it to a collector.
        inherited = {
            key: value
            for key, value in os.environ.items()
            if not key.startswith(("RELAY_", "FLAGD_", "OTEL_"))
        }
        with _on_core(core):
            self.started = time.perf_counter()
            self.child = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.PIPE if piped else subprocess.DEVNULL,
                stdout=subprocess.PIPE if piped else self._log,
                stderr=self._log,
                env=inherited | dict(env),
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with self.child, self._log:
            self.child.kill()
            if error is not None:
                self._log.seek(0)
                if log := self._log.read()[-1500:].decode(errors="replace").strip():
                    error.add_note(f"{self.name}'s log ends:\n{log}")

    def wait_until(
        self, condition: Callable[[], object], what: str, *, every: float = 0.01
    ) -> None:
        deadline = time.monotonic() + WAIT_SECS
        while not condition():
            if self.child.poll() is not None:
                raise Failure(f"{self.name} exited with {self.child.returncode} before {what}")
            if time.monotonic() > deadline:
                raise Failure(f"{self.name} took over {WAIT_SECS} s before {what}")
            time.sleep(every)

    def cpu(self) -> float:
        """Seconds used so far by all its threads, in user and kernel mode."""
        return time.clock_gettime(~self.child.pid << 3 | 2)  # As clock_getcpuclockid(3) makes it.

    def wait_until_idle(self) -> None:
        def idle() -> bool:
            before = self.cpu()
            time.sleep(0.1)
            return self.cpu() - before < 0.002

        self.wait_until(idle, "it fell idle")

    def memory_kb(self) -> float:
        pages = int(Path(f"/proc/{self.child.pid}/statm").read_text().split()[1])
        return pages * os.sysconf("SC_PAGE_SIZE") / 1000

    def descriptors(self) -> int:
        return len(list(Path(f"/proc/{self.child.pid}/fd").iterdir()))

    @contextlib.contextmanager
    def measured(self) -> Iterator[None]:
        """Marks the part of a row that counts, for a process that is being profiled."""
        yield

    def tell(self, data: bytes) -> None:
        assert self.child.stdin
        self.child.stdin.write(data)
        self.child.stdin.flush()

    def hear(self) -> bytes:
        assert self.child.stdout
        if not (line := self.child.stdout.readline()):
            raise Failure(f"{self.name} exited")
        return bytes(line)
