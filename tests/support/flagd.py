"""The real flagd as a process, and its real Python provider."""

import json
import os
import socket
import subprocess
import tempfile
import uuid
from contextlib import asynccontextmanager

import httpx
import pytest
import trio
from openfeature import api
from openfeature.contrib.provider.flagd import FlagdProvider
from openfeature.contrib.provider.flagd.config import ResolverType
from openfeature.evaluation_context import EvaluationContext

from tests.support.nodes import PATIENCE_SECS, eventually, free_port


class Flagd:
    """`async with Flagd("--uri", f"file:{path}") as flagd`, or `Flagd(sources=[{...}])`.

    `port` and `uri` are those of its sync service.
    """

    def __init__(self, *arguments, sources=None):
        if not (program := os.environ.get("FLAGD_BIN")):
            pytest.skip("FLAGD_BIN does not name a flagd program")
        self.rpc_port, self.management_port, self.port, self.ofrep_port = (
            free_port() for _ in range(4)
        )
        self.uri = f"grpc://127.0.0.1:{self.port}"
        ports = ["-p", self.rpc_port, "-m", self.management_port, "-g", self.port]
        more = ["--sources", json.dumps(sources)] if sources else []
        self._command = [program, "start", *ports, "-r", self.ofrep_port, *more, *arguments]
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (closed on exit)
        self.process = None

    async def __aenter__(self):
        try:
            return await self.start()
        except BaseException:
            await self.__aexit__()
            raise

    async def __aexit__(self, *_):
        self.stop()
        print(f"--- flagd ---\n{self.log}")  # pytest shows it on a failure.
        self._output.close()

    @property
    def log(self):
        return os.pread(self._output.fileno(), 1 << 20, 0).decode(errors="replace")

    async def start(self):
        """Start it, or start it again on the same ports, and wait until they answer."""
        self.process = subprocess.Popen(  # noqa: ASYNC220
            list(map(str, self._command)),
            stdout=self._output,
            stderr=self._output,
            # It exports traces unless told not to, and looks for settings in its home.
            env={"OTEL_TRACES_EXPORTER": "none", "HOME": os.devnull},
        )

        async def ready():
            if self.process.poll() is not None:
                raise RuntimeError(f"flagd exited with {self.process.returncode}:\n{self.log}")
            assert (await self._request("GET", self.management_port, "/readyz")).is_success
            for port in (self.port, self.ofrep_port, self.rpc_port):
                with socket.socket() as probe:
                    assert probe.connect_ex(("127.0.0.1", port)) == 0

        await eventually(ready)
        return self

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    async def evaluate(self, key, context=None, headers=None):
        """Its OFREP answer."""
        path, body = f"/ofrep/v1/evaluate/flags/{key}", {"context": context or {}}
        reply = await self._request("POST", self.ofrep_port, path, json=body, headers=headers)
        return reply.json()

    async def until(self, key, value, context=None):
        async def gives():
            assert (await self.evaluate(key, context)).get("value") == value

        await eventually(gives)

    async def metrics(self):
        return (await self._request("GET", self.management_port, "/metrics")).text

    async def _request(self, method, port, path, **options):
        async with httpx.AsyncClient(verify=False, trust_env=False) as client:
            return await client.request(method, f"http://127.0.0.1:{port}{path}", **options)


class Provider:
    """An OpenFeature client. The type of `default` chooses the kind of look-up."""

    def __init__(self, client):
        self.client = client

    async def details(self, key, default=False, context=None):
        attributes = dict(context or {})
        context = EvaluationContext(attributes.pop("targetingKey", None), attributes)
        kinds = {bool: "boolean", str: "string", int: "integer", float: "float", dict: "object"}
        look_up = getattr(self.client, f"get_{kinds[type(default)]}_details")
        return await trio.to_thread.run_sync(look_up, key, default, context)

    async def value(self, key, default=False, context=None):
        return (await self.details(key, default, context)).value

    async def until(self, key, default, value, context=None):
        async def gives():
            details = await self.details(key, default, context)
            assert (details.value, details.error_code) == (value, None)

        await eventually(gives)


@asynccontextmanager
async def python_provider(port, resolver="in-process", **options):
    """The flagd provider, once it is ready. `options` are FlagdProvider's."""
    options = {
        "host": "127.0.0.1",
        "port": getattr(port, "port", port),
        "resolver_type": ResolverType(resolver),
        "deadline_ms": PATIENCE_SECS * 1000,
        "retry_backoff_ms": 100,
        "retry_backoff_max_ms": 200,
        **options,
    }
    provider, domain = FlagdProvider(**options), uuid.uuid4().hex
    try:
        await trio.to_thread.run_sync(api.set_provider_and_wait, provider, domain)
        yield Provider(api.get_client(domain))
    finally:
        provider.shutdown()
        # After a lost connection it leaves a timer, which would keep the tests from exiting.
        if timer := getattr(getattr(provider.resolver, "connector", provider.resolver), "timer", 0):
            timer.cancel()
