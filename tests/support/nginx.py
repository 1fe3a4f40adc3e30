"""nginx in front of a node, as a gRPC proxy on one port and a WebSocket proxy on another."""

import os
import shutil
import socket
import subprocess
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from tests.support.nodes import eventually, free_port

CONFIG = """
daemon off; master_process off; pid nginx.pid; error_log error.log info;
events {{}}
http {{
    access_log access.log;
    client_body_temp_path tmp; proxy_temp_path tmp;
    fastcgi_temp_path tmp; uwsgi_temp_path tmp; scgi_temp_path tmp;
    {certificate}
    server {{
        listen 127.0.0.1:{grpc} http2 {ssl};
        client_max_body_size 0;
        client_body_timeout {idle};
        location / {{
            grpc_pass grpc://127.0.0.1:{target};
            grpc_read_timeout {idle};
            grpc_send_timeout {idle};
        }}
    }}
    server {{
        listen 127.0.0.1:{http} {ssl};
        location / {{
            proxy_pass http://127.0.0.1:{target};
            proxy_http_version 1.1;
            proxy_set_header Host $http_host;
            proxy_set_header Upgrade $http_upgrade;
            proxy_set_header Connection $http_connection;
            proxy_read_timeout {idle};
        }}
    }}
}}
"""


@asynccontextmanager
async def nginx(folder, node, idle_secs, tls=None):
    """Yields `port(scheme)`, and `ended()`: a log line for each request that is over."""
    program = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
    if not program:
        pytest.skip("nginx is not installed")
    folder.mkdir()
    ports = {"grpc": free_port(), "http": free_port()}
    certificate = tls and "ssl_certificate {cert_file}; ssl_certificate_key {key_file};"
    config = CONFIG.format(
        **ports,
        target=node.port,
        idle=f"{idle_secs}s",
        ssl="ssl" if tls else "",
        certificate=certificate.format(**tls) if tls else "",
    )
    (folder / "nginx.conf").write_text(config)
    command = [program, "-p", folder, "-c", "nginx.conf", "-e", "error.log"]
    process = subprocess.Popen(command)  # noqa: ASYNC220

    def listening():
        assert process.poll() is None, (folder / "error.log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", ports["http"])) == 0

    try:
        await eventually(listening)
        yield SimpleNamespace(
            port=lambda scheme: ports["grpc" if scheme.startswith("grpc") else "http"],
            ended=lambda: (folder / "access.log").read_text().splitlines(),
        )
    finally:
        process.kill()
        process.wait()
