"""Each real client behind one interface: `async with driver(...) as look_up`.

`await look_up(key)` gives a string flag's value, or NONE if the client has no such flag.
"""

import json
import os
import shutil
import subprocess
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
import trio

from tests.support.built import built
from tests.support.flagd import Flagd, python_provider
from tests.support.node import js_provider
from tests.support.nodes import PATIENCE_SECS, ROOT

HERE = Path(__file__).parent
NONE = "-"


def _program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


@asynccontextmanager
async def python(port, resolver, selector, ca_file):
    options = {"tls": True, "cert_path": str(ca_file), "host": "localhost"} if ca_file else {}
    async with python_provider(port, resolver, selector=selector, **options) as provider:
        yield lambda key: provider.value(key, NONE)


@asynccontextmanager
async def javascript(port, resolver, selector, ca_file):
    options = {"tls": True, "certPath": ca_file, "host": "localhost"} if ca_file else {}
    async with js_provider(port, resolver, selector=selector, **options) as provider:
        yield lambda key: provider.value(key, NONE)


def go(*how):
    return _by_lines([built("go-provider")], *how)


def java(*how):
    class_path = built("java-class-path").read_text()
    return _by_lines([_program("java"), "-cp", class_path, HERE / "java/Provider.java"], *how)


@asynccontextmanager
async def _by_lines(command, port, resolver, selector, ca_file):
    settings = {
        "HOST": "localhost" if ca_file else "127.0.0.1",
        "PORT": port,
        "RESOLVER": resolver,
        "SOURCE_SELECTOR": selector,
        "TLS": ca_file and "true",
        "SERVER_CERT_PATH": ca_file,
        "DEADLINE_MS": PATIENCE_SECS * 1000,
        "RETRY_BACKOFF_MS": 100,
        "RETRY_BACKOFF_MAX_MS": 1000,
    }
    environment = {f"FLAGD_{name}": str(value) for name, value in settings.items() if value}
    process = await trio.lowlevel.open_process(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | environment
    )

    async def look_up(key):
        await process.stdin.send_all(f"{key}\n".encode())
        line = b""
        with trio.fail_after(2 * PATIENCE_SECS):
            while not line.endswith(b"\n"):
                line += await process.stdout.receive_some() or pytest.fail("the provider exited")
        return line.decode().strip()

    try:
        yield look_up
    finally:
        process.kill()
        with trio.CancelScope(shield=True):
            await process.wait()
            await process.stdio.aclose()


@asynccontextmanager
async def flagd(port, resolver, selector, ca_file):
    source = {"uri": f"localhost:{port}", "provider": "grpc", "selector": selector}
    tls = {"tls": True, "certPath": str(ca_file)} if ca_file else {}
    async with Flagd(sources=[source | tls]) as running:

        async def look_up(key):
            return (await running.evaluate(key)).get("value", NONE)

        yield look_up


@asynccontextmanager
async def grpcurl(port, resolver, selector, ca_file):
    """One call for each look-up. With no evaluator, it can only read a flag's default."""
    proto, method = {
        "in-process": ("flagd/sync/v1/sync.proto", "flagd.sync.v1.FlagSyncService/FetchAllFlags"),
        "rpc": ("flagd/evaluation/v1/evaluation.proto", "flagd.evaluation.v1.Service/ResolveAll"),
    }[resolver]
    command = [
        shutil.which("grpcurl") or built("grpcurl"),
        *(["-cacert", ca_file] if ca_file else ["-plaintext"]),
    ]
    command += [
        "-import-path",
        ROOT / "schema",
        "-proto",
        proto,
        "-H",
        f"Flagd-Selector: {selector}",
    ]

    async def look_up(key):
        done = await trio.run_process([*command, f"localhost:{port}", method], capture_stdout=True)
        reply = json.loads(done.stdout)
        if resolver == "rpc":
            return reply["flags"].get(key, {}).get("stringValue", NONE)
        flag = json.loads(reply["flagConfiguration"])["flags"].get(key)
        return flag["variants"][flag["defaultVariant"]] if flag else NONE

    yield look_up
