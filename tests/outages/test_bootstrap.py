"""A new node starts from a signed export, and from nothing that is forged, foreign or replayed."""

import json
import ssl
import stat
import time

import pytest
import trio
import trustme
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from relay.config.errors import BadSetting
from relay.config.load import load_settings
from relay.config.trusted_keys import entry_for
from relay.node import new_state
from relay.state.clients import hash_key
from relay.storage import bootstrap, fetch
from relay.storage.export import sign
from relay.storage.fgs import BadFile
from tests.support.forwarder import Forwarder
from tests.support.nodes import (
    defaults,
    eventually,
    flag,
    free_port,
    in_set,
    run_relay,
    write_flags,
)

KEY, OTHER_KEY = Ed25519PrivateKey.generate(), Ed25519PrivateKey.generate()
TRUSTED, OTHER = (entry_for(key.public_key().public_bytes_raw()) for key in (KEY, OTHER_KEY))
ROLES = {"pay-edge": "edge", "pay-app": "sdk", "ads-edge": "edge", "ads-app": "sdk"}
TEAMS = {
    "teams": {"pay": {"flag_sets": ["pay"]}, "ads": {"flag_sets": ["ads"]}},
    "clients": [
        {"id": name, "team": name[:3], "role": role, "key_sha256": hash_key(name)}
        for name, role in ROLES.items()
    ]
    + [{"id": "root", "role": "operator", "key_sha256": hash_key("root")}],
}


def export(default="on", *, key=KEY, team="pay", age=0, clients=("pay-edge",), leave_out=None):
    """Written as docs/formats.md says, with none of the exporter's code."""
    header = {
        "context": {},
        "clients": [
            {"id": name, "role": "edge", "key_sha256": [hash_key(name)], "team": team}
            for name in clients
        ],
        "sources": [],
        "sources_complete": False,
        "fractional": None,
        "team": team,
        "generated_at": time.time() - age,
    }
    header.pop(leave_out, None)
    flags = [["pay", "checkout", in_set("pay", default)]]
    return sign(f"{json.dumps(header)}\n{json.dumps(flags)}\n".encode(), key)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "boot.fgs"


@pytest.fixture
def start_edge(nodes, file):
    """Returns once its first attempt is over. By default nothing listens upstream."""

    async def start(uri=None, *, secret="pay-edge", selector="", more=(), **settings):
        source = {"uri": uri or f"grpc://127.0.0.1:{free_port()}", "selector": selector}
        edge = await nodes.start(
            source | ({"client_secret": secret} if secret else {}),
            bootstrap={"source": str(file), "trusted_keys": [OTHER, TRUSTED], **dict(more)},
            **{"startup_wait_secs": 0, **settings},
        )
        edge.key = secret
        await eventually(lambda: edge.state.settled)
        return edge

    return start


async def restart(edge, *, without_snapshot=False):
    await edge.stop()
    for path in edge.state_dir.glob("local-*") if without_snapshot else ():
        path.unlink()
    await edge.start()
    await eventually(lambda: edge.state.settled)


def refusals(caplog):
    return [line for line in caplog.messages if line.startswith("Ignoring bootstrap snapshot")]


async def test_an_accepted_file_is_served_with_its_age_and_kept(nodes, start_edge, file):
    file.write_bytes(export(age=604800))
    edge = await start_edge(client_stale_if_error_secs=100)

    response = await edge.get("/v1/flags")
    assert defaults(response.json()) == {"checkout": "on"}
    assert response.headers["FluxGate-Config-Source"] == "bootstrap"
    assert 604800 <= int(response.headers["FluxGate-Config-Age"]) < 604860
    child = await nodes.start({"uri": edge.uri, "client_secret": "pay-edge"})
    assert (await child.until_health(state="bootstrap"))["config_age_secs"] >= 604800

    file.unlink()
    await restart(edge)
    assert (await edge.until_health(state="local", flags=1))["config_age_secs"] >= 604800


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: export(key=Ed25519PrivateKey.generate()), "not in trusted_keys"),
        (lambda: export().replace(b'"on"', b'"no"'), "signature does not match"),
        (lambda: export()[:-20], "signature does not match"),
        (lambda: export().replace(b"{", b"{{{"), "signature does not match"),
        (lambda: export().replace(b"export 1", b"export 2"), "version 2"),
        (lambda: export().replace(b"export 1", b"local 1"), "a local snapshot, not"),
        (lambda: b"\n<!doctype html>", "HTML"),
        (lambda: export(leave_out="team"), "does not name a team"),
        (lambda: export(leave_out="generated_at"), "does not name a team and a generation time"),
        (lambda: export(age=4000), "max_age_secs is 3600"),
        (lambda: export(age=-4000), "from the future"),
        (lambda: export(clients=["pay-app"]), "does not list this node's own client"),
    ],
)
async def test_each_check_fails_alone(start_edge, file, caplog, make, reason):
    file.write_bytes(make())
    edge = await start_edge(more={"max_age_secs": 3600})

    [line] = refusals(caplog)
    assert line.startswith(f"Ignoring bootstrap snapshot {file}: ") and reason in line
    assert (await edge.get("/v1/flags")).status_code == 503
    assert (await edge.health())["problems"] == ["bootstrap"]


@pytest.mark.parametrize("without_snapshot", [False, True])
@pytest.mark.parametrize(
    ("second", "reason"),
    [({"age": 200}, "rollback floor"), ({"team": "ads"}, "this node serves team 'pay'")],
)
async def test_an_older_or_foreign_export_is_refused_after_a_restart(
    start_edge, file, caplog, without_snapshot, second, reason
):
    file.write_bytes(export("on", age=100))
    edge = await start_edge()
    file.write_bytes(export("off", **second))
    await restart(edge, without_snapshot=without_snapshot)

    [line] = refusals(caplog)
    assert reason in line
    assert edge.state.phase == ("starting" if without_snapshot else "local")


async def test_the_same_export_serves_again_only_where_there_is_nothing(start_edge, file):
    file.write_bytes(export(age=100))
    edge = await start_edge()
    await restart(edge)
    assert edge.state.phase == "local"
    await restart(edge, without_snapshot=True)
    assert edge.state.phase == "bootstrap"


async def test_a_newer_export_replaces_the_snapshot_even_with_our_key_rotated(start_edge, file):
    file.write_bytes(export("on", age=100))
    edge = await start_edge()
    file.write_bytes(export("off", clients=["pay-new"]))
    await restart(edge)
    assert edge.state.phase == "bootstrap"
    await restart(edge)
    assert defaults(await edge.document(key="pay-new")) == {"checkout": "off"}


async def test_the_stream_raises_the_floor(nodes, start_edge, file, flag_file, caplog):
    file.write_bytes(export("off", team=None, clients=()))
    origin = await nodes.start(flag_file)
    edge = await start_edge(origin.uri, secret=None, startup_wait_secs=1)
    await edge.until_serving({"checkout": "on"})
    await origin.stop()
    await restart(edge, without_snapshot=True)

    assert "rollback floor" in refusals(caplog)[0]
    assert not edge.state.ready


async def test_the_file_is_not_read_while_the_stream_delivers_nor_later(
    nodes, start_edge, flag_file, caplog
):
    origin = await nodes.start(flag_file)
    edge = await start_edge(origin.uri, secret=None, startup_wait_secs=1)
    await origin.stop()
    await edge.until_health(state="stream_lost", problems=[])
    assert not refusals(caplog)  # There is no file, so any attempt would have been logged.


async def test_a_snapshot_on_its_way_is_never_overwritten(nodes, nursery, start_edge, file):
    file.write_bytes(export(team=None, clients=()))
    big = {f"flag-{n}": flag(metadata={"pad": "x" * 100_000}) for n in range(100)}
    origin = await nodes.start(write_flags(file.with_name("big.json"), big))
    link = await Forwarder(origin.port).start(nursery)

    async def freeze_halfway():
        while link.bytes_down < 1_000_000:
            await trio.lowlevel.checkpoint()
        link.freeze()

    nursery.start_soon(freeze_halfway)
    edge = await start_edge(link.uri, secret=None, startup_wait_secs=2)
    health = await edge.health()
    assert health["state"] == "starting" and health["sources"][0]["connected_to"]

    link.cut()
    await edge.until_health(state="bootstrap")


async def test_a_request_waits_for_the_first_attempt(nodes, file):
    file.write_bytes(export(team=None, clients=()))
    edge = await nodes.start(
        f"grpc://127.0.0.1:{free_port()}",
        bootstrap={"source": str(file), "trusted_keys": [TRUSTED]},
        startup_wait_secs=0.3,
    )
    assert not edge.state.ready
    assert defaults(await edge.document()) == {"checkout": "on"}


async def test_a_selector_that_leaves_nothing_is_no_start(start_edge, file, caplog):
    file.write_bytes(export())
    edge = await start_edge(selector="flagSetId=ads")
    assert "no flags" in refusals(caplog)[0] and not edge.state.ready


async def test_retries_come_after_5_10_20_40_and_60_seconds(autojump_clock, tmp_path, monkeypatch):

    attempts = []

    async def fail(place, ca_file):
        attempts.append(trio.current_time())
        raise BadFile("not yet")

    monkeypatch.setattr(bootstrap, "fetch", fail)
    table = {"source": "boot.fgs", "trusted_keys": [TRUSTED]}
    settings = load_settings(command_line={"sources": [{"uri": "grpc://a"}], "bootstrap": table})
    state = new_state(settings, "id")
    filler = bootstrap.Bootstrap(
        state,
        state.store.sources[0],
        settings.bootstrap,
        settings.sources[0],
        tmp_path,
        secret=lambda: None,
        delivered=lambda: False,
        on_changes=print,
    )
    with trio.move_on_after(200):
        await filler.fill(state.settle)
    assert attempts == [0, 5, 15, 35, 75, 135, 195]


@pytest.mark.parametrize(
    ("table", "reason"),
    [
        ({"trusted_keys": []}, "needs trusted_keys"),
        ({"trusted_keys": [TRUSTED[:-2]]}, "entry 1 of trusted_keys is malformed"),
        ({"trusted_keys": [OTHER[:17] + TRUSTED[17:]]}, "id does not match"),
        ({"trusted_keys": [TRUSTED, OTHER, TRUSTED]}, "entry 3 of trusted_keys is a duplicate"),
        ({"trusted_keys": [TRUSTED], "source": "http://cdn/a.fgs"}, "https://"),
    ],
)
def test_bad_trust_stops_the_node(table, reason):
    settings = {"sources": [{"uri": "grpc://a"}], "bootstrap": {"source": "a.fgs", **table}}
    with pytest.raises(BadSetting, match=reason):
        load_settings(command_line=settings)


@pytest.fixture
async def cdn(nursery, tmp_path):
    """An https server that gives `cdn.answer` to any request, and then says no more."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)

    class Cdn:
        answer, ca_file, port = b"", tmp_path / "ca.pem", free_port()
        url = f"https://127.0.0.1:{port}/boot.fgs?token=hush"

    async def answer(stream):
        try:
            await stream.receive_some()
            await stream.send_all(Cdn.answer)
            await stream.receive_some()
        except trio.BrokenResourceError:
            pass

    authority.cert_pem.write_to_path(Cdn.ca_file)
    listeners = await trio.open_ssl_over_tcp_listeners(
        Cdn.port, context, host="127.0.0.1", https_compatible=True
    )
    await nursery.start(trio.serve_listeners, answer, listeners)
    return Cdn


async def test_it_comes_over_verified_https(start_edge, cdn, caplog):
    body = export()
    cdn.answer = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
    assert not (await start_edge(more={"source": cdn.url})).state.ready
    assert "unknown CA" in refusals(caplog)[0]
    assert (await start_edge(more={"source": cdn.url, "ca_file": str(cdn.ca_file)})).state.ready
    assert "hush" not in caplog.text


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (b"302 Found\r\nLocation: /elsewhere\r\n\r\n", "redirects"),
        (b"404 Not Found\r\n\r\n", "HTTP 404"),
        (b"200 OK\r\nContent-Type: text/html\r\n\r\n", "HTML"),
        (b"200 OK\r\nContent-Length: 1001\r\n\r\n", "larger than"),
        (b"200 OK\r\n\r\n" + b"x" * 1001, "larger than"),
        (b"200 OK\r\n\r\nrelay export", "did not arrive"),
    ],
)
async def test_a_download_keeps_its_limits(cdn, monkeypatch, answer, reason):
    monkeypatch.setattr(fetch, "MAX_BYTES", 1000)
    monkeypatch.setattr(fetch, "TIMEOUT_SECS", 0.3 if reason == "did not arrive" else 30)
    cdn.answer = b"HTTP/1.1 " + answer
    with pytest.raises(BadFile, match=reason):
        await fetch.fetch(cdn.url, cdn.ca_file)


@pytest.mark.parametrize("reader", ["pay-edge", "root"])
async def test_keygen_export_and_verify(nodes, start_edge, file, tmp_path, reader):
    flags = {"checkout": in_set("pay"), "banner": in_set("ads")}
    origin = await nodes.start(write_flags(tmp_path / "flags.json", flags), **TEAMS)
    key = tmp_path / "signing.key"
    [entry] = (await run_relay("keygen", "--out", key)).stdout.splitlines()
    assert stat.S_IMODE(key.stat().st_mode) == 0o600
    assert "never overwritten" in (await run_relay("keygen", "--out", key)).stderr

    arguments = "export", origin.url, "--key", key, "--out", file
    result = await run_relay(*arguments, environment={"RELAY_API_KEY": reader})
    assert result.returncode == 0, result.stderr
    assert (b'"ads' in file.read_bytes()) == (reader == "root")
    verified = await run_relay("verify", file, "--trusted-key", entry)
    assert ("for every team" if reader == "root" else "for team 'pay'") in verified.stdout
    assert (await run_relay("verify", file, "--trusted-key", TRUSTED)).returncode == 1

    edge = await start_edge(more={"trusted_keys": [entry]})
    assert defaults(await edge.document(key="pay-app")) == {"checkout": "on"}
    assert (await edge.get("/v1/flags", key="ads-app")).status_code == 401
    assert len(edge.state.store.flags) == 1

    stranger = nodes.prepare(
        {"uri": origin.uri, "client_secret": "wrong"},
        bootstrap={"source": file.name, "trusted_keys": [entry]},
    )
    stranger.write_config()
    assert "own client" in (await run_relay("verify", "--config", stranger.config)).stderr


async def test_an_export_has_its_nodes_age_and_never_zero_flags(nodes, start_edge, file, tmp_path):
    key, again = tmp_path / "signing.key", tmp_path / "again.fgs"
    await run_relay("keygen", "--out", key)
    file.write_bytes(export(age=5000, team=None, clients=()))
    edge = await start_edge(secret=None)
    await run_relay("export", edge.url, "--key", key, "--out", again)
    written = again.read_bytes()
    assert 5000 <= time.time() - json.loads(written.splitlines()[1])["generated_at"] < 5060

    empty = await nodes.start(write_flags(tmp_path / "none.json", {}))
    result = await run_relay("export", empty.url, "--key", key, "--out", again)
    assert (result.returncode, again.read_bytes()) == (1, written)
    assert "no flags" in result.stderr
