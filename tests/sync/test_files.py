"""Flags from files: every way of changing one is seen, and a bad one changes nothing."""

import json
import os

import pytest
import trio
import trio.testing

from relay import watch
from relay.config.errors import BadSetting
from relay.config.load import load_settings
from relay.node import open_node
from relay.watch import read_file, watch_file
from tests.support.nodes import PATIENCE_SECS, eventually, flag, write_flags


async def test_an_edit_in_place_a_rename_and_a_return_are_each_seen_once(tmp_path):
    path, draft = tmp_path / "file", tmp_path / "draft"
    changes = watch_file(path)
    with trio.fail_after(PATIENCE_SECS):
        assert isinstance(await anext(changes), FileNotFoundError)
        for content in (b"1", b"2", b"3"):
            path.write_bytes(content)
            os.utime(path, (1, 1))
            assert await anext(changes) == content
        draft.write_bytes(b"4")
        draft.replace(path)
        assert await anext(changes) == b"4"
        path.rename(draft)
        assert isinstance(await anext(changes), FileNotFoundError)
        draft.rename(path)
        assert await anext(changes) == b"4"
    path.touch()
    with trio.move_on_after(5 * watch.POLL_SECS):
        pytest.fail(f"a touch gave {await anext(changes)}")


async def test_a_file_that_is_being_written_is_read_only_when_it_is_whole(
    tmp_path, nursery, mock_clock
):
    path = tmp_path / "flags.yaml"
    path.write_text("old")
    changes, seen = watch_file(path), []
    await anext(changes)

    async def look():
        seen.append(await anext(changes))

    nursery.start_soon(look)
    with path.open("wb", buffering=0) as file:
        for _ in range(10):
            file.write(b"line\n")
            mock_clock.jump(watch.STILL_SECS * 1.01)
            await trio.testing.wait_all_tasks_blocked(0.01)
    mock_clock.rate = 1
    await eventually(lambda: seen)
    assert seen == [b"line\n" * 10]


def test_a_file_is_limited_in_size(tmp_path):
    (path := tmp_path / "file").write_bytes(b"x" * 10)
    assert read_file(path, 10) == b"x" * 10
    assert read_file(path, 9).strerror == "larger than the limit of 9 bytes"


async def test_a_pipe_with_no_writer_does_not_hold_the_watcher(tmp_path):
    os.mkfifo(path := tmp_path / "file")
    changes = watch_file(path)
    with trio.fail_after(PATIENCE_SECS):
        assert await anext(changes) == b""
        write_flags(path, {})
        assert await anext(changes) == b'{"flags": {}}'


async def test_a_config_map_is_followed_through_swaps_of_its_link(nodes, tmp_path):
    def publish(key):
        (folder := tmp_path / f"..{key}").mkdir()
        os.utime(write_flags(folder / "flags.json", {key: flag()}), (1, 1))
        (tmp_path / "..data_tmp").symlink_to(folder.name)
        (tmp_path / "..data_tmp").replace(tmp_path / "..data")

    publish("a")
    (tmp_path / "flags.json").symlink_to("..data/flags.json")
    node = await nodes.start(tmp_path / "flags.json")
    for key in "bcd":  # Each has the size and the modification time of the last.
        publish(key)
        await node.until_serving({key: "on"})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot read it"),
        ("", "it is empty"),
        ("null", "not a flagd document"),
        ('{"flags": {"checkout": {"sta', "truncated"),
        (json.dumps({"flags": {"new": flag(), "typo": flag("onn")}}), "flag 'typo'"),
    ],
)
async def test_a_bad_or_missing_file_keeps_its_flags_and_ages_them(
    nodes, flag_file, content, cause
):
    node, good = await nodes.start(flag_file), flag_file.read_text()
    flag_file.unlink() if content is None else flag_file.write_text(content)
    health = await node.until_health(state="stream_lost", ready=True, config_source="stream")
    [source] = health["sources"]
    assert cause in source["last_error"] and source["name"] == str(flag_file)
    assert health["config_age_secs"] > 0
    await node.until_serving({"checkout": "on"})

    flag_file.write_text(good)
    health = await node.until_health(state="live", config_age_secs=0)
    assert health["sources"][0]["last_error"] is None


async def test_a_bad_file_at_start_up_stops_the_node(tmp_path):
    path = write_flags(tmp_path / "flags.json", {"typo": flag("onn")})
    table = {"sources": [{"uri": str(path)}], "state_dir": str(tmp_path / "state"), "sync_port": 0}
    with pytest.raises(BadSetting, match=r"flags\.json: flag 'typo': its defaultVariant 'onn'"):
        async with open_node(load_settings(command_line=table)):
            pass


async def test_yaml_keeps_on_off_numeric_keys_and_dates_as_text(nodes, tmp_path):
    (path := tmp_path / "FLAGS.YML").write_text(
        "flags:\n  404:\n    state: ENABLED\n    variants: {on: true, off: false}\n"
        "    defaultVariant: off\n    metadata: {since: 2027-01-05}\n"
    )
    expected = flag("off", metadata={"since": "2027-01-05"}, source=str(path))
    assert await (await nodes.start(path)).document() == {"flags": {"404": expected}}


async def test_files_merge_in_order(nodes, flag_file, tmp_path):
    later = write_flags(tmp_path / "later.json", {"checkout": flag("off"), "search": flag()})
    edge = await nodes.start(await nodes.start(flag_file, later))
    await edge.until_serving({"checkout": "off", "search": "on"})
    await edge.until_serving({}, f"source={flag_file}")
    write_flags(later, {})
    await edge.until_serving({"checkout": "on"})
    await edge.until_serving({"checkout": "on"}, f"source={flag_file}")
