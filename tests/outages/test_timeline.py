"""Whole outages, with real processes."""

import shutil

import pytest

from relay.state.clients import hash_key
from tests.support.backend import FakeBackend
from tests.support.flagd import Flagd
from tests.support.grpc_clients import Grpclib
from tests.support.nodes import defaults, eventually, flag, run_relay, write_flags


async def age_of(node):
    return int((await node.get("/v1/flags")).headers["FluxGate-Config-Age"])


async def until_older_than(node, secs):
    async def older():
        return await age_of(node) > secs

    await eventually(older)


async def export_from(node, folder):
    """Returns the [bootstrap] table for it."""
    key, file = folder / "signing.key", folder / "boot.fgs"
    entry = (await run_relay("keygen", "--out", key)).stdout.strip()
    environment = {"RELAY_API_KEY": node.key or ""}
    done = await run_relay("export", node.url, "--key", key, "--out", file, environment=environment)
    assert done.returncode == 0, done.stderr
    return {"source": str(file), "trusted_keys": [entry]}


async def test_an_outage_three_deep(nodes, flag_file, tmp_path):
    def below(parent):
        return {"uri": parent.uri, "client_id": "eu", "client_secret": "relay_eu"}

    write_flags(flag_file, before := {"checkout": flag(), "doomed": flag()})
    clients = [{"id": "eu", "role": "edge", "key_sha256": hash_key("relay_eu")}]
    origin = await nodes.spawn(flag_file, clients=clients)
    relay = await nodes.spawn(below(origin))
    edge = await nodes.spawn(below(relay))
    origin.key = relay.key = edge.key = "relay_eu"
    await edge.until_health(state="live", config_age_secs=0)
    bootstrap = await export_from(relay, tmp_path)

    await origin.stop()
    await edge.until_health(state="stream_lost", config_source="stream", ready=True)
    await until_older_than(edge, 1)
    assert await age_of(relay) <= (age := await age_of(edge))

    for node in relay, edge:
        await node.stop()
    await edge.start()
    await edge.until_health(state="local", config_source="local", ready=True)
    assert await age_of(edge) >= age

    new = await nodes.spawn(below(relay), bootstrap=bootstrap, startup_wait_secs=0.2)
    new.key = "relay_eu"
    await new.until_health(state="bootstrap", config_source="bootstrap", ready=True)
    assert await age_of(new) >= age
    assert defaults(await new.document()) == defaults({"flags": before})

    await relay.start()
    await relay.until_health(state="local", subscribers=2)
    write_flags(flag_file, {"checkout": flag("off")})
    await origin.start()
    for node in relay, edge, new:
        await node.until_health(state="live", config_source="stream", config_age_secs=0)
        assert defaults(await node.document()) == {"checkout": "off"}


async def test_an_outage_of_a_plain_flagd(nodes, flag_file, tmp_path):
    async with Flagd("--uri", f"file:{flag_file}") as flagd:
        relay = await nodes.start(flagd.uri)
        await relay.until_ready()
        bootstrap = await export_from(relay, tmp_path)
        flagd.stop()
        new = await nodes.start(flagd.uri, bootstrap=bootstrap, startup_wait_secs=0)
        await new.until_health(state="bootstrap", digest=(await relay.health())["digest"])

        write_flags(flag_file, {"search": flag()})
        await flagd.start()
        await new.until_serving({"search": "on"})


async def test_every_interface_serves_restored_flags(nodes, flag_file):
    flags = {"a": flag(metadata={"flagSetId": "one"}), "b": flag("off")}
    async with FakeBackend(flags) as backend:
        edge = await nodes.start(backend)
        await edge.until_ready()
    await edge.stop()
    await edge.start()

    async with Grpclib(edge) as client:
        for selector, expected in ("", {"a": "on", "b": "off"}), ("flagSetId=one", {"a": "on"}):
            assert defaults(await edge.document(selector)) == expected
            assert ('"b"' in await client.fetch(selector)) == ("b" in expected)
            for deltas in False, True:
                async with client.sync(selector, deltas=deltas) as stream:
                    await stream.until(expected)
            for scheme in "grpc", "ws":
                uri = f"{scheme}://127.0.0.1:{edge.port}"
                child = await nodes.start({"uri": uri, "selector": selector})
                await child.until_serving(expected)
            headers = {"Flagd-Selector": selector}
            bulk = await edge.request("POST", "/ofrep/v1/evaluate/flags", json={}, headers=headers)
            assert {each["key"]: each["variant"] for each in bulk.json()["flags"]} == expected


async def test_a_restarted_backend_with_nothing_loaded_wipes_no_snapshot(nodes):
    async with FakeBackend({"checkout": flag()}) as backend:
        edge = await nodes.start(backend)
        await edge.until_ready()
        await backend.stop()
        await backend.publish({})
        await backend.start()
        await eventually(lambda: "empty_grace_secs" in str(edge.state.problems.by_subject))
    await edge.stop()
    await edge.start()
    assert defaults(await edge.document()) == {"checkout": "on"}


@pytest.mark.parametrize("link", ["grpc://{}", "ws://{}", "http://{}/v1/flags"])
async def test_a_parent_back_from_an_old_disk_rolls_no_child_back(nodes, flag_file, tmp_path, link):
    origin = await nodes.start(flag_file)
    relay = await nodes.start(origin)
    edge = await nodes.start({"uri": link.format(f"127.0.0.1:{relay.port}"), "interval_secs": 0.05})
    await edge.until_ready()
    await relay.stop()
    shutil.copytree(relay.state_dir, tmp_path / "old-disk")
    await until_older_than(edge, 3)

    write_flags(flag_file, {"checkout": flag("off")})
    await relay.start()
    await edge.until_serving({"checkout": "off"})
    await origin.stop()
    await relay.stop()
    await relay.start(state_dir=str(tmp_path / "old-disk"))

    await eventually(lambda: "older than ours" in str(edge.state.problems.by_subject))
    assert defaults(await relay.document()) == {"checkout": "on"}
    assert defaults(await edge.document()) == {"checkout": "off"}
    await edge.until_health(config_source="stream")

    write_flags(flag_file, {"search": flag()})
    await origin.start()
    await edge.until_serving({"search": "on"})
