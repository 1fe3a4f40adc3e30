"""flag.db: every way of changing it is noticed, and no broken edit lifts a kill."""

import json
import os
from contextlib import asynccontextmanager
from functools import partial
from types import SimpleNamespace

import pytest
import trio

from relay.flags.overriding import misfit
from relay.flags.vespa import BadFlagData, encode_flag_list
from relay.state.overrides import Overrides
from relay.state.problems import Problems
from relay.storage.audit import AuditLog
from relay.storage.disk import write_atomically
from relay.storage.emergency import EmergencyFile, editing_emergency_file, read_emergency_file
from tests.support.overrides import data, front_value, until

KILL = encode_flag_list([data()])


@asynccontextmanager
async def watching(folder):
    overrides = Overrides(lambda keys: None)
    booleans_only = partial(misfit, variants={"on": True})
    audit = AuditLog(folder / "audit.log")
    problems = Problems()
    file = EmergencyFile(folder / "flag.db", folder, overrides, audit, problems, booleans_only)
    async with trio.open_nursery() as nursery:
        await nursery.start(file.run)
        yield SimpleNamespace(
            problems=problems.by_subject, overrides=overrides, value=partial(front_value, overrides)
        )
        nursery.cancel_scope.cancel()


@pytest.mark.parametrize(
    "broken",
    [b"", b"null", KILL[:20], KILL.replace(b"rules", b"ruels"), KILL.replace(b"false", b'"no"')],
)
async def test_a_broken_edit_leaves_the_kill_in_force_across_a_restart(tmp_path, broken):
    (tmp_path / "flag.db").write_bytes(KILL)
    async with watching(tmp_path) as node:
        published = node.overrides.published("checkout")
        write_atomically(tmp_path / "flag.db", broken)
        await until(lambda: node.problems)
        assert node.value() is False
    async with watching(tmp_path) as node:
        assert "flag.db" in node.problems["emergency file"].message
        assert node.overrides.published("checkout") == published
        write_atomically(tmp_path / "flag.db", b'{"flags": []}')
        await until(lambda: node.value() is None)
        assert not node.problems


async def test_removing_it_clears_and_restoring_it_kills_again(tmp_path):
    (tmp_path / "flag.db").write_bytes(KILL)
    async with watching(tmp_path) as node:
        (tmp_path / "flag.db").unlink()
        await until(lambda: node.value() is None)
        (tmp_path / "flag.db").write_bytes(KILL)
        await until(lambda: node.value() is False)
        [kill] = node.overrides.published("checkout")
    (tmp_path / "flag.db").unlink()
    async with watching(tmp_path) as node:
        assert node.value() is None
        assert node.overrides.published("checkout")[0].stamps > kill.stamps
    audit = map(json.loads, (tmp_path / "audit.log").read_text().splitlines())
    assert [entry["action"] for entry in audit] == ["set", "clear", "set", "clear"]


async def test_neither_a_restart_nor_another_keys_edit_counts_as_a_write(tmp_path):
    (tmp_path / "flag.db").write_bytes(KILL)
    async with watching(tmp_path) as node:
        published = node.overrides.published("checkout")
    (tmp_path / "flag.db").write_bytes(encode_flag_list([data(), data("other")]))
    async with watching(tmp_path) as node:
        assert (node.overrides.published("checkout"), node.value("other")) == (published, False)


async def test_each_swap_of_a_config_map_is_applied(tmp_path):
    (tmp_path / "flag.db").symlink_to("..data/flag.db")
    async with watching(tmp_path) as node:
        for number in range(3):
            (version := tmp_path / f"..{number}").mkdir()
            (version / "flag.db").write_bytes(encode_flag_list([data(f"key-{number}")]))
            os.utime(version / "flag.db", (0, 0))
            (tmp_path / "..next").symlink_to(version.name)
            (tmp_path / "..next").replace(tmp_path / "..data")
            await until(lambda number=number: node.value(f"key-{number}") is False)
            assert node.overrides.in_force == 1


async def test_editors_at_once_lose_nothing(tmp_path):
    def add(key):
        with editing_emergency_file(tmp_path / "flag.db") as flags:
            flags[None, key] = data(key)

    async with trio.open_nursery() as nursery:
        for number in range(12):
            nursery.start_soon(trio.to_thread.run_sync, add, f"key-{number}")
    assert len(read_emergency_file(tmp_path / "flag.db")) == 12


def test_a_broken_file_is_not_overwritten_by_an_edit(tmp_path):
    (tmp_path / "flag.db").write_bytes(KILL[:20])
    with pytest.raises(BadFlagData), editing_emergency_file(tmp_path / "flag.db"):
        pass
    assert (tmp_path / "flag.db").read_bytes() == KILL[:20]
