"""What clusters and load balancers do to a node: swapped links, stampedes and idle connections."""

import json
import os
import re
import resource
import shutil
from pathlib import Path

import h2.connection
import h2.settings
import pytest
import trio
import trio.testing

from relay.wire import sync
from tests.support.grpc_clients import Grpclib
from tests.support.links import client, key_of, until_error, until_presenting, until_well
from tests.support.nodes import eventually, flag, write_flags
from tests.support.schema import SYNC_FLAGS
from tests.support.web import Site, document

DOCUMENT_BYTES = 2_000_000
CROWD = 1000


def mount(folder, files):
    """Update a volume as the kubelet does, with the same size and time for every version."""
    folder.mkdir(exist_ok=True)
    old = (folder / "..data").resolve()
    version = folder / f"..{os.urandom(4).hex()}"
    version.mkdir()
    for name, text in files.items():
        (version / name).write_text(text.ljust(4000, "\n"))
        os.utime(version / name, (1e9, 1e9))
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"..data/{name}")
    (folder / "..new").symlink_to(version.name)
    (folder / "..new").replace(folder / "..data")
    shutil.rmtree(old, ignore_errors=True)


async def test_each_swap_of_a_volume_is_applied(nodes, nursery, tmp_path, authority):
    volume = tmp_path / "volume"
    site = await Site(document({"polled": flag()})).start(nursery)

    def version(number):
        identity = authority.issue()
        files = {name: Path(path).read_text() for name, path in identity.items()}
        flags = {f"flag-{number}": flag()}
        files["flags.json"] = document(flags)[2].decode()
        files["flag.db"] = json.dumps(
            {"flags": [{"id": "polled", "rules": [{"value": bool(number % 2)}]}]}
        )
        mount(volume, files | {"secret": f"secret-{number}"})
        return identity

    async def until_applied(number, identity):
        async def applied():
            flags = (await node.document())["flags"]
            assert flags.keys() == {"polled", f"flag-{number}"}
            polled = flags["polled"]
            assert polled["variants"][polled["defaultVariant"]] is bool(number % 2)
            assert site.requests[-1].headers["authorization"] == f"Bearer secret-{number}"

        await eventually(applied)
        await until_presenting(node, identity)
        await until_well(node)

    identity = version(0)
    node = await authority.start_node(
        nodes.start,
        volume / "flags.json",
        {"uri": site.url, "interval_secs": 0.05, "client_secret_file": str(volume / "secret")},
        tls={name: str(volume / name) for name in identity},
        overrides={"file": str(volume / "flag.db")},
        allow_anonymous=True,
    )
    await until_applied(0, identity)
    for number in 1, 2, 3:
        await until_applied(number, version(number))

    (volume / "..data").unlink()
    for name in "secret", "cert_file":
        await until_error(node, f"cannot read {volume / name}")
    await until_applied(4, version(4))


async def test_swapped_settings_change_the_clients(nodes, flag_file, tmp_path):
    node = nodes.prepare(flag_file)
    draft, node.config = node.config, tmp_path / "volume" / "relay.toml"
    write = node.write_config

    def publish(**changes):
        place, node.config = node.config, draft
        write(**changes)
        node.config = place
        mount(place.parent, {place.name: draft.read_text()})

    node.write_config = publish
    await node.start()
    for name in "abc":
        publish(clients=[client(name)])
        await eventually(lambda name=name: only_admits(node, name))


async def only_admits(node, name):
    statuses = {each: (await node.get("/v1/flags", key=key_of(each))).status_code for each in "abc"}
    return statuses == dict.fromkeys("abc", 401) | {name: 200}


def subscription_bytes():
    http = h2.connection.H2Connection()
    http.initiate_connection()
    http.update_settings({h2.settings.SettingCodes.INITIAL_WINDOW_SIZE: 1 << 24})
    http.increment_flow_control_window(1 << 24)
    fields = {":method": "POST", ":scheme": "http", ":authority": "node", ":path": SYNC_FLAGS}
    http.send_headers(1, [*fields.items(), ("content-type", "application/grpc")])
    http.send_data(1, bytes(5), end_stream=True)
    return http.data_to_send()


def peak_bytes(node):
    status = Path(f"/proc/{node.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="it reads memory from /proc")
@pytest.mark.parametrize("secure", [False, True], ids=["plaintext", "TLS"])
async def test_a_stampede_costs_far_less_than_a_document_each(nodes, tmp_path, authority, secure):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    bulk = {f"f{n}": flag("a", variants={"a": "x" * (DOCUMENT_BYTES // 1000)}) for n in range(1000)}
    file = write_flags(tmp_path / "bulk.json", bulk)
    settings = {"stall_secs": 600}
    if secure:
        node = await authority.start_node(nodes.spawn, file, **settings)
    else:
        node = await nodes.spawn(file, **settings)
    await node.until_ready()
    before, request, everyone_is_in = peak_bytes(node), subscription_bytes(), trio.Event()

    turns = trio.Semaphore(100)  # On a busy machine, this process could not keep up with more.

    async def subscribe(reads):
        with trio.socket.socket() as sock:
            sock.setsockopt(trio.socket.SOL_SOCKET, trio.socket.SO_RCVBUF, 1 << 16)
            async with turns:
                await sock.connect(("127.0.0.1", node.port))
                stream = trio.SocketStream(sock)
                if secure:
                    stream = trio.SSLStream(stream, node.verify, server_hostname="localhost")
                await stream.send_all(request)
            await everyone_is_in.wait()
            received = 0
            while reads and received < DOCUMENT_BYTES:
                data = await stream.receive_some(1 << 17)
                assert data
                received += len(data)

    async with trio.open_nursery() as nursery:
        for number in range(CROWD):
            nursery.start_soon(subscribe, number % 20 == 0)
        await node.until_health(subscribers=CROWD, ready=True)  # Each is mid-document.
        everyone_is_in.set()
    assert peak_bytes(node) - before < CROWD * DOCUMENT_BYTES / 10


async def test_a_crowd_shares_one_encoding(nodes, flag_file, authority, monkeypatch):
    encodings, encode = [], sync.snapshot_message
    monkeypatch.setattr(sync, "snapshot_message", lambda d: encodings.append(d) or encode(d))
    clients = [client(str(number)) for number in range(20)]
    node = await authority.start_node(nodes.start, flag_file, clients=clients)
    for each in clients:
        options = {"ca_file": authority.file, "metadata": {"x-api-key": key_of(each["id"])}}
        async with Grpclib(node, **options) as grpc, grpc.sync() as stream:
            await stream.until({"checkout": "on"})
    assert len(set(map(id, encodings))) == 1


@pytest.mark.parametrize("secure", [False, True], ids=["plaintext", "TLS"])
async def test_an_idle_connection_outlasts_a_load_balancers(
    nodes, flag_file, authority, mock_clock, secure
):
    mock_clock.rate = 1
    node = await nodes.start(flag_file, **{"tls": authority.issue()} if secure else {})
    stream = await trio.open_tcp_stream("127.0.0.1", node.port)
    if secure:
        options = {"server_hostname": "localhost", "https_compatible": True}
        stream = trio.SSLStream(stream, authority.trust(), **options)
    async with stream:
        for idle_secs in 65, 600, 630:
            await stream.send_all(b"HEAD /v1/flags HTTP/1.1\r\nHost: node\r\n\r\n")
            assert (await stream.receive_some()).startswith(b"HTTP/1.1 200")
            mock_clock.jump(idle_secs)
            await trio.testing.wait_all_tasks_blocked()
        assert await stream.receive_some() == b""
