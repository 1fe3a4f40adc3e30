"""One suite for both operator stores, then what is particular to each."""

import json
import shutil
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import trio

from relay.flags.flag import canonical
from relay.state.overrides import Overrides, StoreUnavailable
from relay.state.problems import Problems
from relay.storage import journal
from relay.storage.audit import AuditLog
from relay.storage.disk_store import DiskStore
from relay.storage.journal import DamagedJournal
from relay.storage.zookeeper import ZooKeeperStore
from tests.support.overrides import data, front_value, until

SAMPLES = Path(__file__).parent / "samples"


@asynccontextmanager
async def open_replica(folder, zookeeper=None):
    folder.mkdir(exist_ok=True)
    overrides, audit = Overrides(lambda keys: None), AuditLog(folder / "audit.log")
    problems = Problems()
    if zookeeper:
        store = ZooKeeperStore(zookeeper.hosts, folder, overrides, audit, problems)
    else:
        store = DiskStore(folder, overrides, audit, problems)

    async def write(value, key="checkout", flag_set=None, reason=None):
        new = None if value is None else data(key, value, flagSetId=flag_set)
        await store.write((flag_set, key), new, author="ana", reason=reason)

    def value(key="checkout", flag_set=None):
        return front_value(overrides, key, flag_set)

    def problem():
        return "; ".join(f"{s}: {p.message}" for s, p in problems.by_subject.items()) or None

    async with trio.open_nursery() as nursery:
        await nursery.start(store.run)
        yield SimpleNamespace(
            store=store, overrides=overrides, write=write, value=value, problem=problem
        )
        nursery.cancel_scope.cancel()


@pytest.fixture(params=["disk", "zookeeper"])
def backend(request):
    return request.getfixturevalue("zookeeper") if request.param == "zookeeper" else None


async def test_each_write_is_in_force_on_return_and_newer_than_the_last(tmp_path, backend):
    async with open_replica(tmp_path, backend) as replica:
        stamps = []
        for value in [1, 2, None, 2, 1, None] * 3:
            await replica.write(value)
            assert replica.value() == value
            stamps.append(replica.overrides.stored.get((None, "checkout")).stamp)
        assert stamps == sorted(set(stamps))
        assert replica.problem() is None


async def test_any_key_in_any_set_survives_a_crash_just_after_its_write(tmp_path, backend):
    keys = ["plain", "a/b", "a@b", "a%40b", ".", "..", "é \n"]
    written = [(key, flag_set) for key in keys for flag_set in ("", "b", "x/@")]
    async with open_replica(tmp_path / "a", backend) as replica:
        for number, (key, flag_set) in enumerate(written):
            await replica.write(number, key, flag_set)
        shutil.copytree(tmp_path / "a", tmp_path / "crashed")
    async with open_replica(tmp_path / "crashed", backend) as replica:
        assert [replica.value(*where) for where in written] == list(range(len(written)))


async def test_a_clear_of_nothing_is_a_write_and_is_kept(tmp_path, backend):
    async with open_replica(tmp_path, backend) as replica:
        await replica.write(None)
        [cleared] = replica.overrides.published("checkout")
    async with open_replica(tmp_path, backend) as replica:
        assert replica.overrides.published("checkout") == (cleared,)


async def test_writes_at_once_all_land(tmp_path, backend):
    async with open_replica(tmp_path, backend) as replica, trio.open_nursery() as writers:
        for number in range(20):
            writers.start_soon(replica.write, number, f"key-{number}")
    async with open_replica(tmp_path, backend) as replica:
        assert [replica.value(f"key-{number}") for number in range(20)] == list(range(20))


async def test_the_audit_log_says_who_what_before_and_why(tmp_path, backend):
    async with open_replica(tmp_path, backend) as replica:
        await replica.write(False, reason="outage\nforged")
        await replica.write(None, reason="fixed")
    lines = map(json.loads, (tmp_path / "audit.log").read_text().splitlines())
    killed = {"id": "checkout", "rules": [{"value": False}]}
    assert [(e["who"], e["action"], e["before"], e["after"], e["reason"]) for e in lines] == [
        ("ana", "set", None, killed, "outage\nforged"),
        ("ana", "clear", killed, None, "fixed"),
    ]


async def test_the_first_format_on_disk_is_still_read(tmp_path):
    shutil.copy(SAMPLES / "overrides-1.log", tmp_path / "overrides.log")
    async with open_replica(tmp_path) as replica:
        assert (replica.value(flag_set="shop"), replica.value("banner")) == (False, None)


async def test_a_write_torn_by_a_crash_is_dropped_and_the_next_is_kept(tmp_path):
    (tmp_path / "overrides.log").write_bytes((SAMPLES / "overrides-1.log").read_bytes() + b"12ab")
    async with open_replica(tmp_path) as replica:
        await replica.write(1, "next")
    async with open_replica(tmp_path) as replica:
        assert (replica.value(flag_set="shop"), replica.value("next")) == (False, 1)


async def test_damage_anywhere_stops_the_start(tmp_path):
    good = (SAMPLES / "overrides-1.log").read_bytes()
    flipped = (good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in range(len(good)))
    for damaged in [*flipped, *(good[:length] for length in range(len(good)))]:
        (tmp_path / "overrides.log").write_bytes(damaged)
        with pytest.raises(DamagedJournal, match=r"overrides\.log is damaged"):
            DiskStore(tmp_path, Overrides(lambda keys: None), None, Problems())


async def test_the_file_does_not_grow_with_rewrites(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "_SPARE_LINES", 5)
    async with open_replica(tmp_path) as replica:
        for number in range(30):
            await replica.write(number)
            assert (tmp_path / "overrides.log").read_text().count("\n") < 10


async def test_a_write_that_the_disk_refuses_is_not_in_force_and_the_next_works(tmp_path):
    async with open_replica(tmp_path / "state") as replica:
        await replica.write(1)
        shutil.rmtree(tmp_path / "state")
        with pytest.raises(StoreUnavailable, match="cannot write"):
            await replica.write(2, "other")
        assert replica.value("other") is None
        (tmp_path / "state").mkdir()
        await replica.write(3, "third")
    async with open_replica(tmp_path / "state") as replica:
        assert [replica.value(key) for key in ("checkout", "other", "third")] == [1, None, 3]


async def test_zookeeper_is_laid_out_as_vespa_does_it(tmp_path, zookeeper):
    async with open_replica(tmp_path, zookeeper) as replica:
        with zookeeper.client() as vespa:
            await replica.write(False)
            assert vespa.get("/flags/v1/checkout")[0] == canonical(data())
            vespa.create("/flags/v1/theirs", canonical(data("theirs", 1)))
            await until(lambda: replica.value("theirs", "any set") == 1)
            for broken in b"{", canonical(data("theirs", 2, flagSetId="shop")):
                before = replica.problem()
                vespa.set("/flags/v1/theirs", broken)
                await until(lambda before=before: replica.problem() != before)
                assert replica.value("theirs") == 1
            vespa.delete("/flags/v1/theirs")
            await until(lambda: replica.value("theirs") is None)
            assert replica.problem() is None
            await replica.write(None)
            assert vespa.get_children("/flags/v1") == []


async def test_replicas_on_zookeeper_agree_and_a_new_one_learns_of_old_clears(tmp_path, zookeeper):
    async with (
        open_replica(tmp_path / "a", zookeeper) as one,
        open_replica(tmp_path / "b", zookeeper) as other,
    ):
        await one.write(False)
        await until(lambda: other.value() is False)
        [kill] = one.overrides.published("checkout")
        await trio.sleep(0.002)  # ZooKeeper's clock counts milliseconds.
        await other.write(None)
        await until(lambda: one.value() is None)
    async with open_replica(tmp_path / "new", zookeeper) as new:
        await until(lambda: new.overrides.published("checkout"))
        assert new.overrides.published("checkout")[0].stamps > kill.stamps


async def test_a_lost_session_is_replaced_and_its_watches_too(tmp_path, zookeeper):
    async with open_replica(tmp_path, zookeeper) as replica:
        await replica.write(1)
        client = replica.store._client
        session = client.client_id
        while client.client_id in (session, None):
            with zookeeper.client(client_id=session):  # Closing it ends the session.
                pass
            await trio.sleep(0.2)
        with zookeeper.client() as vespa:
            for value in 2, 3:
                vespa.set("/flags/v1/checkout", canonical(data(value=value)))
                await until(lambda value=value: replica.value() == value)
        await replica.write(4)


async def test_overrides_outlast_zookeeper_and_writes_resume_with_it(tmp_path, zookeeper):
    async with open_replica(tmp_path, zookeeper) as replica:
        await replica.write(1)
        zookeeper.stop()
        await until(lambda: replica.problem() == "ZooKeeper: it is unreachable")
        with pytest.raises(StoreUnavailable, match="ZooKeeper is unreachable"):
            await replica.write(2)
    async with open_replica(tmp_path, zookeeper) as replica:
        assert (replica.value(), replica.problem()) == (1, "ZooKeeper: it is unreachable")
        await trio.to_thread.run_sync(zookeeper.start)
        await until(lambda: replica.problem() is None)
        assert replica.value() == 1
        await replica.write(3)
        assert replica.value() == 3


async def test_a_zookeeper_that_lost_its_disk_lifts_no_kill(tmp_path, zookeeper):
    async with open_replica(tmp_path, zookeeper) as replica:
        await replica.write(False)
        zookeeper.stop(lose_disk=True)
        await until(lambda: replica.problem())
        await trio.to_thread.run_sync(zookeeper.start)
        await until(lambda: replica.problem() is None)
        assert replica.value() is False
        await replica.write(None)
        assert replica.value() is None


async def test_a_frozen_zookeeper_gets_a_refusal_and_not_a_hang(tmp_path, zookeeper):
    async with open_replica(tmp_path, zookeeper) as replica:
        await replica.write(1)
        with zookeeper.frozen(), pytest.raises(StoreUnavailable, match="ZooKeeper"):
            await replica.write(2)
        assert replica.value() == 1
