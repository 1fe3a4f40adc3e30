"""What every kind of upstream link has to do. Each test runs over them all."""

import json

import pytest
from grpclib import Status

from tests.support.backend import FakeBackend
from tests.support.forwarder import Forwarder
from tests.support.grpc_clients import Grpclib
from tests.support.links import PLAIN, SECURE, client, key_of, source, until_error, until_well
from tests.support.nodes import eventually, flag, in_set, write_flags

NODES = [*PLAIN, *SECURE]
BACKENDS = ["flagd.sync.v1", "flagd.sync.v1 with TLS"]


class Upstream:
    """Something that wants a key, behind a wire that can fail, and a child that follows it."""

    def __init__(self, kind, nodes, nursery, authority, file):
        self.kind, self.file, self.backend = kind, file, None
        self._nodes, self._nursery, self._authority = nodes, nursery, authority

    async def start(self, flags, options=None, **settings):
        kind, authority = self.kind, self._authority
        scheme = kind if kind in NODES else "grpcs" if "TLS" in kind else "grpc"
        secure = scheme in SECURE
        if kind in NODES:
            tls = {"tls": authority.issue()} if secure else {}
            write_flags(self.file, flags)
            self.server = await self._nodes.start(
                self.file, clients=[client("edge", "edge")], **tls
            )
        else:
            self.backend = FakeBackend(flags, tls=authority.server() if secure else None)
            self._key = f"Bearer {key_of('edge')}"
            self.backend.refuse = lambda call: (
                call.metadata.get("authorization") != self._key and Status.UNAUTHENTICATED
            )
            self.server = await self.backend.start()
        self.wire = await Forwarder(self.server.port).start(self._nursery)
        options = (options or {}) | ({"ca_file": authority.file} if secure else {})
        self.child = await self._nodes.start(
            source(scheme, self.wire, "edge", **options), allow_anonymous=True, **settings
        )
        return await self.child.until_ready()

    async def publish(self, flags):
        if self.backend:
            await self.backend.publish(flags)
        else:
            write_flags(self.file, flags)

    def accept(self, name):
        if self.backend:
            self._key = f"Bearer {key_of(name)}"
            self.wire.reset()
        else:
            self.server.reconfigure(clients=[client(name, "edge")])


@pytest.fixture(params=NODES + BACKENDS)
async def upstream(request, nodes, nursery, authority, tmp_path):
    upstream = Upstream(request.param, nodes, nursery, authority, tmp_path / "flags.json")
    try:
        yield upstream
    finally:
        if upstream.backend:
            await upstream.backend.__aexit__()


async def until_aged(node, secs):
    async def aged():
        assert int((await node.get("/v1/flags")).headers["FluxGate-Config-Age"]) >= secs

    await eventually(aged)


async def test_changes_reach_the_childs_subscribers_over_one_connection(upstream):
    child = await upstream.start({"a": flag("on"), "b": flag("on")})
    async with Grpclib(child) as grpc, grpc.sync(deltas=True) as stream:
        await stream.until({"a": "on", "b": "on"})
        await upstream.publish({"a": flag("off"), "c": flag("on")})
        await stream.until({"a": "off", "c": "on"})
        await upstream.publish({})
        await stream.until({})
    assert upstream.wire.connections == 1
    await child.until_health(state="live", config_source="stream", ready=True, flags=0)


async def test_values_keep_their_kind_and_a_large_document_arrives_whole(upstream):
    variants = {"float": 1.0, "large": 2**63 + 1, "tiny": 1e-9}
    flags = {"größe ✓": flag("float", variants=variants)}
    flags |= {f"bulk-{n}": flag("a", variants={"a": f"{n}" * 20_000}) for n in range(120)}
    child = await upstream.start(flags)
    served = (await child.document())["flags"]
    assert json.dumps(served["größe ✓"]["variants"]) == json.dumps(variants)
    assert {key: each["variants"] for key, each in served.items()} == {
        key: each["variants"] for key, each in flags.items()
    }


async def test_a_cut_ages_the_flags_and_its_end_brings_what_was_missed(upstream):
    child = await upstream.start({"a": flag("on"), "b": flag("on")})
    upstream.wire.cut()
    await child.until_health(state="stream_lost", ready=True, config_source="stream")
    await upstream.publish({"a": flag("off")})
    await until_aged(child, 2)
    await child.until_serving({"a": "on", "b": "on"})
    assert (await child.health())["sources"][0]["last_error"]

    upstream.wire.heal()
    await child.until_serving({"a": "off"})
    await until_well(child)


async def test_silence_is_noticed_and_counts_from_the_last_proof_of_life(upstream):
    child = await upstream.start({"a": flag("on")}, {"timeout_secs": 1.2}, heartbeat_secs=0.6)
    upstream.wire.freeze()
    health = await child.until_health(state="stream_lost")
    assert health["config_age_secs"] >= 2  # Rounded up from the 1.2 s that it took to notice.
    upstream.wire.heal()
    await until_well(child)


async def test_a_reconnect_with_no_change_sends_subscribers_nothing(upstream):
    child = await upstream.start({"a": flag("on")})
    async with Grpclib(child) as grpc, grpc.sync() as stream:
        await stream.until({"a": "on"})
        upstream.wire.reset()
        await eventually(lambda: upstream.wire.connections == 2)
        await until_well(child)
        await upstream.publish({"a": flag("off")})
        await stream.until({"a": "off"})
        assert len(stream.messages) == 2


async def test_a_rejected_key_is_named_and_outlasted(upstream, caplog):
    child = await upstream.start({"a": flag("on")})
    upstream.accept("someone else")
    await until_error(child, "rejected our key")
    assert "rejected our key" in caplog.text
    await upstream.publish({"a": flag("off")})
    await child.until_health(state="stream_lost", ready=True)
    await child.until_serving({"a": "on"})

    upstream.accept("edge")
    await child.until_serving({"a": "off"})
    await until_well(child)


async def test_a_document_over_the_limit_never_replaces_a_good_one(upstream):
    child = await upstream.start({"a": flag("on")}, max_document_bytes=20_000)
    await upstream.publish({"a": flag("x", variants={"x": "x" * 100_000})})
    await until_error(child, "limit")
    await child.until_serving({"a": "on"})
    await upstream.publish({"a": flag("off")})
    await child.until_serving({"a": "off"})
    await until_well(child)


async def test_the_selector_goes_upstream(upstream):
    flags = {"a": in_set("one"), "b": in_set("two")}
    child = await upstream.start(flags, {"selector": "flagSetId=one"})
    if upstream.backend:
        [call] = upstream.backend.calls_to("SyncFlags")
        assert call.request.selector == call.metadata["flagd-selector"] == "flagSetId=one"
    else:
        await child.until_serving({"a": "on"})


async def test_a_restart_in_an_outage_serves_from_disk(upstream):
    child = await upstream.start({"a": flag("on")})
    await child.stop()
    upstream.wire.cut()
    await child.start()
    await child.until_health(ready=True, config_source="local")
    await child.until_serving({"a": "on"})
    upstream.wire.heal()
    await child.until_health(config_source="stream", state="live")
