"""The JavaScript peers in tests/node. A test that uses one skips when they are not installed."""

import json
import shutil
import subprocess
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
import trio

SCRIPTS = Path(__file__).parent.parent / "node"
PATIENCE_SECS = 60  # Node.js starts slowly on a loaded machine.


def node_command(*arguments):
    node = shutil.which("node")
    if node is None:
        pytest.skip("Node.js is not installed")
    if not (SCRIPTS / "node_modules").is_dir():
        pytest.skip("the JavaScript peers are not installed: run `npm install` in tests/node")
    return [node, *arguments]


async def run_script(script, given=None):
    """Run a script in tests/node with JSON on its stdin, and return the JSON on its stdout."""
    with trio.fail_after(PATIENCE_SECS):
        done = await trio.run_process(
            node_command(script), cwd=SCRIPTS, stdin=json.dumps(given).encode(), capture_stdout=True
        )
    return json.loads(done.stdout)


class JsProvider:
    """The JavaScript flagd provider, in a process of its own. See `js_provider`."""

    def __init__(self, process):
        self._process = process
        self._unread = b""
        self.start_error = None
        """Why the provider did not become ready, if it did not."""

    async def details(self, key, default, context=None):
        """The SDK's answer: value, variant, reason, flagMetadata, and errorCode if it failed."""
        return await self._ask(action="details", key=key, fallback=default, context=context or {})

    async def value(self, key, default, context=None):
        return (await self.details(key, default, context))["value"]

    async def until(self, key, default, expected, context=None):
        """Evaluate until the flag has the expected value."""
        with trio.move_on_after(PATIENCE_SECS):
            while (last := await self.details(key, default, context))["value"] != expected:
                await trio.sleep(0.02)
            return last
        raise AssertionError(f"{key} never became {expected!r}; the last answer was {last}")

    async def events(self):
        """Every provider event so far, such as {"type": "PROVIDER_READY"}."""
        return await self._ask(action="events")

    async def status(self):
        """READY, STALE, ERROR and so on."""
        return await self._ask(action="status")

    async def _ask(self, **request):
        await self._process.stdin.send_all(json.dumps(request).encode() + b"\n")
        return await self._answer()

    async def _answer(self):
        with trio.fail_after(PATIENCE_SECS):
            while b"\n" not in self._unread:
                data = await self._process.stdout.receive_some()
                assert data, "the JavaScript provider exited"
                self._unread += data
        line, _, self._unread = self._unread.partition(b"\n")
        return json.loads(line)


@asynccontextmanager
async def js_provider(port, resolver="in-process", *, must_start=True, **options):
    """Start the provider on a loopback port. `resolver` is "in-process" or "rpc".

    `options` are the provider's own, such as `selector`, `tls` and `certPath`.
    """
    options = {
        "host": "127.0.0.1",
        "port": port,
        "resolverType": resolver,
        "deadlineMs": 10_000,
        "retryBackoffMs": 50,
        "retryBackoffMaxMs": 200,
    } | options
    command = node_command("flagd-provider.js", json.dumps(options, default=str))
    process = await trio.lowlevel.open_process(
        command, cwd=SCRIPTS, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    try:
        provider = JsProvider(process)
        provider.start_error = await provider._answer()
        assert not (must_start and provider.start_error), provider.start_error
        yield provider
    finally:
        process.kill()
        with trio.CancelScope(shield=True):
            await process.wait()
            await process.stdio.aclose()
