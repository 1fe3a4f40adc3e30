"""A parent that has restarted does not claim that a change has reached the children it had."""

import shutil
from pathlib import Path

import pytest
import trio

from relay.config.settings import RetrySettings
from relay.state.fleet import REMEMBER_SECS, Fleet
from relay.storage.children import KnownChildren
from relay.storage.moment import Moment
from tests.monitoring.support import until_conditions
from tests.support.forwarder import Forwarder
from tests.support.nodes import eventually, run_relay

SAMPLE = Path(__file__).with_name("samples") / "children-1.json"


async def test_after_a_crash_its_children_are_lost_until_they_return(nodes, flag_file, nursery):
    origin = await nodes.spawn(flag_file, name="origin")
    link = await Forwarder(origin.port).start(nursery)
    await nodes.start(f"grpc://127.0.0.1:{link.port}", name="edge")
    await eventually((origin.state_dir / "children.json").exists)
    await origin.stop()
    link.cut()
    await origin.start()

    waited = await run_relay("status", "--wait-synced", "--timeout", "1", "--url", origin.url)
    assert (waited.returncode, "edge is lost" in waited.stderr) == (1, True)
    kill = await run_relay("override", "set", "checkout", "off", "--state-dir", origin.state_dir)
    assert "edge: NOT APPLIED" in kill.stdout

    link.heal()
    await until_conditions(origin, {"origin": ["overridden"], "edge": ["overridden"]})


async def test_version_1_is_read_and_a_child_that_stays_away_is_forgotten(
    tmp_path, autojump_clock, monkeypatch
):
    shutil.copy(SAMPLE, tmp_path / "children.json")
    monkeypatch.setattr(Moment, "since", lambda now, written: 10_000)
    known = KnownChildren(fleet := Fleet(), RetrySettings(), tmp_path)
    await trio.sleep(44)
    [child] = fleet
    report = child.as_of(trio.current_time())
    assert (report.name, report.teams, report.subscribers) == ("edge-1", ("payments",), 40)
    assert report.silent_secs == 10_046.5

    await trio.sleep(2)
    await known.save()
    KnownChildren(later := Fleet(), RetrySettings(), tmp_path)
    assert list(fleet) == list(later) == []


async def test_after_a_quick_restart_a_lost_child_is_listed_as_long_as_ever(
    tmp_path, autojump_clock, monkeypatch
):
    shutil.copy(SAMPLE, tmp_path / "children.json")
    monkeypatch.setattr(Moment, "since", lambda now, written: 5)
    KnownChildren(fleet := Fleet(), RetrySettings(), tmp_path)
    await trio.sleep(REMEMBER_SECS - 8)
    assert len(list(fleet)) == 1
    await trio.sleep(1)
    assert not list(fleet)


@pytest.mark.parametrize(
    "spoil", [lambda text: text[:-20], lambda text: text.replace(":1,", ":2,")]
)
async def test_a_damaged_or_later_file_is_ignored_with_one_line(tmp_path, caplog, spoil):
    (tmp_path / "children.json").write_text(spoil(SAMPLE.read_text()))
    KnownChildren(fleet := Fleet(), RetrySettings(), tmp_path)
    [line] = caplog.messages
    assert (list(fleet), line.startswith("ignoring")) == ([], True)
