"""Starts each server that is measured, on loopback, and hands it over once it is ready."""

import contextlib
import itertools
import json
import os
import shutil
import ssl
import sys
import tempfile
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import trustme

from benchmarks import Missing
from benchmarks.backend import Backend
from benchmarks.baselines import control
from benchmarks.load.http import READY, Request, answers
from benchmarks.process import Process, free_ports
from benchmarks.profiling import Profiled

_NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{}}
http {{
    access_log off; sendfile on; tcp_nopush on; open_file_cache max=10;
    keepalive_requests 1000000000; default_type application/json;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .;
    uwsgi_temp_path .; scgi_temp_path .;
    server {{ listen 127.0.0.1:{port}; root .; }}
}}
"""


class Certificates:
    def __init__(self, folder: Path) -> None:
        authority = trustme.CA()
        leaf = authority.issue_cert("127.0.0.1")
        self.cert, self.key = folder / "tls.crt", folder / "tls.key"
        leaf.cert_chain_pems[0].write_to_path(self.cert)
        leaf.private_key_pem.write_to_path(self.key)
        self.for_http, self.for_grpc = (ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) for _ in range(2))
        authority.configure_trust(self.for_http)
        authority.configure_trust(self.for_grpc)
        self.for_grpc.set_alpn_protocols(["h2"])


class Flagd(Process):
    """`port` is its sync port."""

    rpc_port: int
    ofrep_port: int


class Servers:
    def __init__(self, scratch: Path, profiles: Path | None) -> None:
        self._scratch = scratch
        self._profiles = profiles
        self._profile_numbers = itertools.count(1)

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._scratch))

    @cached_property
    def certificates(self) -> Certificates:
        return Certificates(self.folder())

    def launch_relay(
        self, settings: Mapping[str, Any], folder: Path, env: Mapping[str, str] = {}
    ) -> Process:
        """Start a relay on its defaults and `settings`, without waiting for it."""
        (port,) = free_ports(1)
        settings = {"sync_port": port, "state_dir": str(folder / "state"), **settings}
        file = folder / "relay.toml"
        file.write_text("".join(f"{key} = {_toml(value)}\n" for key, value in settings.items()))
        arguments = ["serve", "--config", file]
        if self._profiles:
            profile = self._profiles / f"relay-{next(self._profile_numbers)}.prof"
            return Profiled(profile, arguments, port=port, env=env)
        return Process("relay", [sys.executable, "-m", "relay", *arguments], port=port, env=env)

    @contextlib.contextmanager
    def relay(
        self,
        backend: Backend,
        *,
        tls: bool = False,
        folder: Path | None = None,
        env: Mapping[str, str] = {},
        **settings: Any,
    ) -> Iterator[Process]:
        source: dict[str, object] = {"uri": f"grpc://{backend.address}"}
        if backend.style == "sets":
            source["incremental_updates"] = True
        settings.setdefault("sources", [source])
        if tls:
            files = self.certificates
            settings["tls"] = {"cert_file": str(files.cert), "key_file": str(files.key)}
        context = self.certificates.for_http if tls else None
        with self.launch_relay(settings, folder or self.folder(), env) as relay:
            relay.wait_until(lambda: answers(relay.port, READY, context), "it was ready")
            relay.wait_until_idle()
            yield relay

    @contextlib.contextmanager
    def flagd(self, backend: Backend, *, tls: bool = False) -> Iterator[Flagd]:
        if not (program := os.environ.get("FLAGD_BIN")):
            raise Missing("flagd was not run: set FLAGD_BIN to its path")
        sync, rpc, ofrep, management = free_ports(4)
        source = {
            "uri": backend.address,
            "provider": "grpc",
            "maxMsgSize": 64 << 20,
            "incrementalUpdates": backend.style == "sets",
        }
        command = [program, "start", "--sources", json.dumps([source])]
        command += map(str, ["-g", sync, "-p", rpc, "-r", ofrep, "-m", management])
        if tls:
            command += ["-c", str(self.certificates.cert), "-k", str(self.certificates.key)]
        # By default it traces every call, and exports to a collector.
        with Flagd("flagd", command, port=sync, env={"OTEL_TRACES_EXPORTER": "none"}) as flagd:
            flagd.rpc_port, flagd.ofrep_port = rpc, ofrep
            # It reports ready before it has its flags.
            known = Request(f"/ofrep/v1/evaluate/flags/{backend.flags.keys[0]}", "POST", body="{}")
            flagd.wait_until(lambda: answers(ofrep, known), "it had its flags")
            yield flagd

    @contextlib.contextmanager
    def fanout_baseline(self, module: str, first: bytes, *, tls: bool = False) -> Iterator[Process]:
        """One of `baselines`, which greets each subscriber with the message `first`."""
        (port,) = free_ports(1)
        files = [self.certificates.cert, self.certificates.key] if tls else []
        command = [sys.executable, "-m", f"benchmarks.baselines.{module}", port, *files]
        with Process(module, command, port=port, piped=True) as baseline:
            control.hand_over(baseline, first)
            yield baseline

    @contextlib.contextmanager
    def h11_constant(self, body: bytes) -> Iterator[Process]:
        (port,) = free_ports(1)
        command = [sys.executable, "-m", "benchmarks.baselines.h11_constant", port, body.decode()]
        with Process("h11", command, port=port) as server:
            server.wait_until(lambda: answers(port, Request("/")), "it was ready")
            yield server

    @contextlib.contextmanager
    def nginx(self, path: str, body: bytes) -> Iterator[Process]:
        if not (program := shutil.which("nginx") or shutil.which("/usr/sbin/nginx")):
            raise Missing("nginx is not installed")
        (port,) = free_ports(1)
        folder = self.folder()
        file = folder / path.lstrip("/")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(body)
        (folder / "nginx.conf").write_text(_NGINX.format(port=port))
        command = [program, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
        with Process("nginx", command, port=port) as nginx:
            nginx.wait_until(lambda: answers(port, Request(path)), "it was ready")
            yield nginx


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value)
