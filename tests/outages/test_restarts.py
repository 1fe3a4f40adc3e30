"""A node that restarts in an outage comes back with its flags, its clients and their true age."""

import logging
import os
import resource
import signal
import socket
import stat
import time

import pytest
import trio

from relay.config.errors import BadSetting
from relay.state.clients import hash_key
from relay.storage import fgs
from relay.storage.fgs import FLAGS_PER_LINE
from tests.support.forwarder import Forwarder
from tests.support.nodes import defaults, eventually, flag, in_set, write_flags

EDGE_KEY, APP_KEY = "relay_edge-key", "relay_app-key"
CLIENTS = [
    {"id": "edge", "role": "edge", "key_sha256": hash_key(EDGE_KEY)},
    {"id": "app", "key_sha256": hash_key(APP_KEY)},
]


def keyed(parent, **more):
    return {"uri": parent.uri, "client_id": "edge", "client_secret": EDGE_KEY, **more}


def snapshot_of(node):
    [path] = node.state_dir.glob("local-*.fgs")
    return path


def stored(node):
    return b"".join(path.read_bytes() for path in node.state_dir.glob("local-*") if path.exists())


def errors(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.ERROR]


async def test_a_restart_serves_the_stored_flags_context_and_hashing(nodes, tmp_path):
    flags = [{"key": "a", **in_set("one", "on")}, {"key": "a", **in_set("two", "off")}]
    file = write_flags(tmp_path / "flags.json", flags)
    origin = await nodes.start(file, context={"region": "eu"}, fractional="v3")
    edge = await nodes.start(origin)
    await edge.until_ready()
    before = await edge.get("/v1/flags")

    await origin.stop()
    await edge.stop()
    await edge.start()

    after = await edge.get("/v1/flags")
    assert (after.content, after.headers["etag"]) == (before.content, before.headers["etag"])
    assert after.headers["FluxGate-Config-Source"] == "local"
    assert defaults(await edge.document("flagSetId=one")) == {"a": "on"}
    assert defaults(await edge.document(f"source={file}")) == {"a": "off"}
    assert edge.state.store.context.value == b'{"region":"eu"}'
    assert edge.state.store.lineage.value.sources_complete
    await edge.until_health(state="local", ready=True, fractional="v3")
    assert stat.S_IMODE(snapshot_of(edge).stat().st_mode) == 0o600

    child = await nodes.start(edge)
    await child.until_health(state="local", config_source="local", flags=2)
    await origin.start()
    await child.until_health(state="live", config_source="stream", config_age_secs=0)


@pytest.mark.parametrize("upstream", ["refuses", "hangs", "fails TLS"])
async def test_it_is_ready_from_disk_at_once_and_keys_work(nodes, flag_file, upstream):
    origin = await nodes.start(flag_file, clients=CLIENTS)
    edge = await nodes.start(keyed(origin))
    await edge.until_ready()
    await edge.stop()
    assert snapshot_of(edge).name == "local-edge.fgs"

    with socket.create_server(("127.0.0.1", 0)) as deaf:
        uri = {
            "refuses": origin.uri,
            "hangs": f"grpc://127.0.0.1:{deaf.getsockname()[1]}",
            "fails TLS": f"grpcs://127.0.0.1:{origin.port}",
        }[upstream]
        if upstream == "refuses":
            await origin.stop()
        await edge.start(sources=[keyed(origin, uri=uri)])
        assert edge.state.ready
        assert defaults(await edge.document(key=APP_KEY)) == {"checkout": "on"}
        assert (await edge.get("/v1/flags", key="relay_unknown")).status_code == 401


async def test_restarts_reset_neither_the_age_nor_a_clients_lapse(nodes, flag_file, monkeypatch):
    origin = await nodes.start(flag_file, clients=CLIENTS)
    edge = await nodes.start(keyed(origin), client_stale_if_error_secs=9000)
    await edge.until_ready()
    await origin.stop()
    await edge.until_health(state="stream_lost")

    real_time = time.time
    for hours, status in (1, 200), (2, 200), (3, 503):
        await edge.stop()
        monkeypatch.setattr(time, "time", lambda hours=hours: real_time() + hours * 3600)
        await edge.start()
        assert hours * 3600 <= (await edge.health())["config_age_secs"] < hours * 3600 + 60
        assert (await edge.get("/v1/flags", key=APP_KEY)).status_code == status


async def test_a_clock_set_back_does_not_make_the_flags_younger(nodes, flag_file, monkeypatch):
    origin = await nodes.start(flag_file)
    edge = await nodes.start(origin)
    await edge.until_ready()
    await origin.stop()
    await edge.stop()
    stopped_at = trio.current_time()

    real_time = time.time
    monkeypatch.setattr(time, "time", lambda: real_time() - 3600)
    await edge.start()
    assert edge.state.store.freshness.stale_since <= stopped_at


async def test_a_quiet_stream_keeps_the_time_right_without_rewriting_the_flags(nodes, flag_file):
    origin = await nodes.start(flag_file)
    edge = await nodes.spawn(origin, heartbeat_secs=0.5)
    await eventually(lambda: stored(edge))
    base, seen = snapshot_of(edge).stat(), set()
    await eventually(lambda: seen.add(stored(edge)) or len(seen) > 4)
    quiet_until = time.time()
    await eventually(lambda: seen.add(stored(edge)) or len(seen) > 9)
    await edge.stop()
    await origin.stop()
    assert snapshot_of(edge).stat().st_mtime_ns == base.st_mtime_ns

    await edge.start()
    age = (await edge.health())["config_age_secs"]
    assert 0 < age <= time.time() - quiet_until + 1


async def test_the_age_includes_a_parents(nodes, flag_file, monkeypatch):
    origin = await nodes.start(flag_file)
    relay = await nodes.start(origin)
    await relay.until_ready()
    await origin.stop()
    await relay.stop()
    real_time = time.time
    monkeypatch.setattr(time, "time", lambda: real_time() + 5000)
    await relay.start()

    edge = await nodes.start(relay)
    await edge.until_ready()
    await relay.stop()
    await edge.stop()
    await edge.start()
    assert 5000 <= (await edge.health())["config_age_secs"] < 5060


async def test_one_edit_among_many_flags_leaves_the_base_alone(nodes, tmp_path):
    flags = {f"flag-{number}": flag() for number in range(2 * FLAGS_PER_LINE + 1)}
    file = write_flags(tmp_path / "flags.json", flags)
    origin = await nodes.start(file)
    edge = await nodes.start(origin)
    await eventually(lambda: stored(edge))
    base = snapshot_of(edge).read_bytes()

    for key in "flag-1", "flag-2":  # The second round adds to changes that were restored.
        del flags[key]
        flags[f"new-{key}"] = flag("off")
        write_flags(file, flags)
        await edge.until_serving(defaults({"flags": flags}))
        await origin.stop()
        await edge.stop()
        await edge.start()
        assert defaults(await edge.document()) == defaults({"flags": flags})
        assert snapshot_of(edge).read_bytes() == base
        await origin.start()

    write_flags(file, dict.fromkeys(flags, flag("off")))
    await eventually(lambda: snapshot_of(edge).read_bytes() != base)


async def test_a_flag_deleted_while_cut_off_goes_from_the_snapshot(nodes, nursery, flag_file):
    write_flags(flag_file, {"checkout": flag(), "doomed": flag()})
    origin = await nodes.start(flag_file)
    link = await Forwarder(origin.port).start(nursery)
    edge = await nodes.start(link)
    child = await nodes.start(edge)
    await eventually(lambda: b"doomed" in stored(edge))

    link.cut()
    write_flags(flag_file, {"checkout": flag()})
    await origin.until_serving({"checkout": "on"})
    link.heal()

    await child.until_health(digest=(await origin.health())["digest"], flags=1)
    await eventually(lambda: b"doomed" not in stored(edge))


@pytest.mark.parametrize("content", [None, "", "null", '{"flags": {"checkout": {"sta'])
async def test_a_snapshot_covers_a_missing_or_broken_file(nodes, flag_file, content):
    origin = await nodes.start(flag_file)
    flag_file.unlink() if content is None else flag_file.write_text(content)
    await origin.until_health(state="stream_lost", flags=1)
    await origin.stop()

    await origin.start()
    assert defaults(await origin.document()) == {"checkout": "on"}
    health = await origin.until_health(state="local")
    assert health["sources"][0]["last_error"]

    write_flags(flag_file, {"search": flag()})
    await origin.until_serving({"search": "on"})
    await origin.until_health(state="live")


async def test_with_snapshots_off_nothing_is_stored(nodes, flag_file):
    origin = await nodes.start(flag_file, local_snapshots=False)
    await origin.stop()
    assert not stored(origin)
    flag_file.unlink()
    with pytest.raises(BadSetting, match="cannot read it"):
        await origin.start(local_snapshots=True)


DAMAGE = {
    "truncated": (lambda data: data[: len(data) // 2], "damaged"),
    "altered": (lambda data: data.replace(b'"on"', b'"no"'), "damaged"),
    "future": (lambda data: data.replace(b"local 1", b"local 2"), "version 2"),
    "empty": (lambda data: b"", "empty"),
    "other": (lambda data: b'{"flags": {}}\n', "not a local snapshot"),
}


@pytest.mark.parametrize("damage", [*DAMAGE, "secret", "selector"])
async def test_a_bad_file_is_ignored_with_one_line(nodes, flag_file, caplog, damage):
    origin = await nodes.start(flag_file, clients=CLIENTS)
    edge = await nodes.start(keyed(origin))
    await edge.until_ready()
    await edge.stop()
    await origin.stop()

    spoil, reason = DAMAGE.get(damage, (bytes, "another source, selector or secret"))
    snapshot_of(edge).write_bytes(spoil(snapshot_of(edge).read_bytes()))
    other = {"secret": {"client_secret": "relay_other"}, "selector": {"selector": "flagSetId=a"}}
    await edge.start(sources=[keyed(origin, **other.get(damage, {}))])

    assert (await edge.health())["state"] == "starting"
    [line] = errors(caplog)
    assert reason in line and str(snapshot_of(edge)) in line


async def test_a_damaged_recent_file_leaves_the_base(nodes, flag_file, caplog):
    origin = await nodes.start(flag_file)
    await eventually(lambda: stored(origin))
    await origin.stop()
    flag_file.unlink()
    recent = snapshot_of(origin).with_suffix(".recent")
    recent.write_bytes(recent.read_bytes()[:-9])

    await origin.start()
    assert defaults(await origin.document()) == {"checkout": "on"}
    assert len(errors(caplog)) == 1


async def test_a_new_secret_seals_the_snapshot_again(nodes, flag_file, tmp_path):
    secret = tmp_path / "secret"
    secret.write_text(EDGE_KEY)
    origin = await nodes.start(flag_file, clients=CLIENTS)
    edge = await nodes.spawn({"uri": origin.uri, "client_secret_file": str(secret)})
    await eventually(lambda: stored(edge))
    await origin.stop()
    before = snapshot_of(edge).read_bytes()

    secret.write_text("relay_rotated")
    await eventually(lambda: snapshot_of(edge).read_bytes() != before)
    await edge.stop()
    await edge.start()
    assert (await edge.health())["state"] == "local"
    assert b"relay_rotated" not in stored(edge)


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux's prlimit")
async def test_a_full_disk_is_reported_and_survived(nodes, flag_file):
    origin = await nodes.start(flag_file)
    edge = await nodes.spawn(origin, heartbeat_secs=1)
    await eventually(lambda: stored(edge))
    before, pid = snapshot_of(edge).read_bytes(), edge.process.pid
    limits = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (20_000, limits[1]))

    flags = {f"flag-{number}": flag() for number in range(500)}
    write_flags(flag_file, flags)
    await edge.until_health(flags=500, state="live")
    await eventually(lambda: "cannot write" in edge.log)
    assert "cannot write" in str((await edge.health())["problems"])
    assert snapshot_of(edge).read_bytes() == before

    resource.prlimit(pid, resource.RLIMIT_FSIZE, limits)
    await edge.until_health(problems=[])
    assert b"flag-499" in stored(edge)
    assert edge.log.count("cannot write") == 1


async def test_running_out_of_memory_for_a_snapshot_is_survived(nodes, flag_file, monkeypatch):
    async def run_out(*arguments):
        raise MemoryError

    async def is_reported():
        return "not enough memory" in str((await node.health())["problems"])

    with monkeypatch.context() as patch:
        patch.setattr(fgs, "encode", run_out)
        node = await nodes.start(flag_file, heartbeat_secs=0.2)
        await eventually(is_reported)
    await node.until_health(problems=[], ready=True)
    assert b"checkout" in stored(node)


async def test_a_state_folder_that_cannot_be_made_is_survived(nodes, flag_file):
    node = await nodes.spawn(flag_file, state_dir=str(flag_file / "state"))
    await eventually(lambda: "cannot write" in node.log)
    await node.until_serving({"checkout": "on"})
    assert await node.stop(signal.SIGTERM) == os.EX_OK
