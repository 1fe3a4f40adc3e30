"""A real ZooKeeper on loopback, from Debian's package or the jar that ZOOKEEPER_JAR names."""

import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from kazoo.client import KazooClient

JAR = Path(os.environ.get("ZOOKEEPER_JAR", "/usr/share/java/zookeeper.jar"))


class ZooKeeper:
    def __init__(self, folder):
        if not (JAR.exists() and shutil.which("java")):
            pytest.skip("ZooKeeper is not installed: apt install zookeeper, or set ZOOKEEPER_JAR")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.hosts = f"127.0.0.1:{self.port}"
        self._data = folder / "data"
        self._settings = folder / "zoo.cfg"
        self._settings.write_text(
            f"dataDir={self._data}\nclientPort={self.port}\nclientPortAddress=127.0.0.1\n"
            "tickTime=500\nadmin.enableServer=false\nforceSync=no\npreAllocSize=64\n"
        )
        self._process = None

    def start(self):
        if self._process:
            return
        main = "org.apache.zookeeper.server.ZooKeeperServerMain"
        command = ["java", "-Xmx128m", "-XX:TieredStopAtLevel=1", "-cp", JAR, main, self._settings]
        self._process = subprocess.Popen(
            command, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL
        )
        deadline = time.monotonic() + 60
        while not self._is_serving():
            assert self._process.poll() is None, "ZooKeeper exited"
            assert time.monotonic() < deadline, "ZooKeeper did not start"
            time.sleep(0.05)

    def stop(self, *, lose_disk=False):
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None
        if lose_disk:
            shutil.rmtree(self._data)

    @contextmanager
    def frozen(self):
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    @contextmanager
    def client(self, **options):
        client = KazooClient(self.hosts, **options)
        client.start(timeout=60)
        try:
            yield client
        finally:
            client.stop()
            client.close()

    def _is_serving(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port), 1) as link:
            link.sendall(b"srvr")
            return b"Zookeeper version" in link.recv(4096)
        return False
