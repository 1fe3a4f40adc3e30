"""The stored formats: files of version 1 stay readable, and bad bytes are only ever ignored."""

import shutil
from pathlib import Path

import pytest
import trio
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from hypothesis import given, settings
from hypothesis import strategies as st

from relay.config.load import load_settings
from relay.config.trusted_keys import entry_for, read_trusted_keys
from relay.node import new_state
from relay.storage import snapshot
from relay.storage.export import read_export, sign
from relay.storage.fgs import BadFile
from relay.storage.floor import Floor
from tests.support.nodes import defaults, free_port

SAMPLES = Path(__file__).with_name("samples")
EXPORT, BASE, RECENT, FLOOR = (
    (SAMPLES / name).read_bytes()
    for name in ("export.fgs", "local-edge.fgs", "local-edge.recent", "floor-edge.json")
)
SOURCE = {"uri": "grpc://127.0.0.1:1", "client_id": "edge", "client_secret": "sample-edge"}
SIGNER = Ed25519PrivateKey.from_private_bytes(bytes(range(32)))
ENTRY = entry_for(SIGNER.public_key().public_bytes_raw())
TRUSTED = read_trusted_keys([ENTRY])


async def test_the_sample_snapshot(nodes, tmp_path):
    folder = shutil.copytree(SAMPLES, tmp_path / "samples")
    edge = await nodes.start(
        SOURCE | {"uri": f"grpc://127.0.0.1:{free_port()}"},
        state_dir=str(folder),
        client_stale_if_error_secs=1e9,
    )
    assert defaults(await edge.document(key="sample-app")) == {"checkout": "off", "new": "on"}
    await edge.until_health(state="local", fractional="v3")


async def test_the_sample_export():
    export = await read_export(EXPORT, TRUSTED)
    assert (export.team, export.header.context) == ("pay", {"region": "eu"})
    assert [each.id for each in export.flags] == [("pay", "checkout"), ("pay", "doomed")]
    assert [client.id for client in export.clients] == ["edge", "app"]


def test_the_sample_floor(tmp_path, caplog):
    assert Floor.read(SAMPLES / "floor-edge.json") == Floor(current_at=1798761600.5, team="pay")
    (future := tmp_path / "floor.json").write_bytes(FLOOR.replace(b'"version":1', b'"version":2'))
    assert Floor.read(future) == Floor(current_at=0)
    assert len(caplog.records) == 1


JUNK = [b"null", b"-1", b"1e999", b"1e308", b'"\\ud800"', b"\xff", b"\n", b"[" * 100_000, b"{}"]


@st.composite
def mangled(draw, data):
    """Cuts at any byte, and at the edges of JSON's values, where a change may still parse."""
    edges = [
        place + step for place, byte in enumerate(data) if byte in b":,[]{}" for step in (0, 1)
    ]
    if draw(st.booleans()):
        first = draw(st.integers(0, len(edges) - 1))
        start, end = edges[first], edges[min(first + draw(st.integers(0, 6)), len(edges) - 1)]
    else:
        start = draw(st.integers(0, len(data)))
        end = draw(st.sampled_from([start, start + 1, len(data)]))
    return data[:start] + draw(st.sampled_from(JUNK) | st.binary(max_size=3)) + data[end:]


def payload_of(data):
    return data.partition(b"\n")[2]


def restored(folder, base, recent, *, seal=False):
    """The flags that a node gets from these files. With `seal`, they are payloads."""

    async def restore():
        node = load_settings(command_line={"sources": [SOURCE]})
        state, [options] = new_state(node, "id"), node.sources
        [source] = state.store.sources
        stored = snapshot.LocalSnapshot(state, source, node, options, folder, lambda: "sample-edge")
        for name, data in ("local-edge.fgs", base), ("local-edge.recent", recent):
            if seal:
                snapshot._write(folder / name, stored._key(), [data])
            else:
                (folder / name).write_bytes(data)
        await stored.restore()
        assert source.freshness is None or source.freshness.whole_age(trio.current_time()) >= 0
        return source.freshness and {key for _, key in source.flags}

    return trio.run(restore)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzzed")


@settings(max_examples=50)
@given(mangled(BASE), mangled(RECENT))
def test_any_change_to_a_snapshot_is_noticed(folder, base, recent):
    assert base == BASE or restored(folder, base, RECENT) is None
    assert recent == RECENT or restored(folder, BASE, recent) == {"checkout", "doomed"}


@settings(max_examples=50)
@given(mangled(payload_of(BASE)), mangled(payload_of(RECENT)))
def test_a_well_sealed_snapshot_of_nonsense_stops_no_node(folder, base, recent):
    restored(folder, base, payload_of(RECENT), seal=True)
    restored(folder, payload_of(BASE), recent, seal=True)


@settings(max_examples=150)
@given(mangled(EXPORT).filter(lambda data: data != EXPORT))
def test_any_change_to_an_export_is_refused(data):
    with pytest.raises(BadFile):
        trio.run(read_export, data, TRUSTED)


@settings(max_examples=150)
@given(mangled(payload_of(EXPORT)))
def test_a_well_signed_export_of_nonsense_is_read_or_refused_in_one_line(payload):
    try:
        assert trio.run(read_export, sign(payload, SIGNER), TRUSTED).generated_at > 0
    except BadFile as error:
        assert "\n" not in str(error)


@given(mangled(FLOOR))
def test_any_floor_file_gives_a_floor(folder, data):
    (folder / "floor.json").write_bytes(data)
    assert Floor.read(folder / "floor.json").current_at >= 0
