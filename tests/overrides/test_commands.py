"""`relay override` and `relay resolve`, run as someone on call runs them."""

import json
import signal
import subprocess
from argparse import ArgumentTypeError
from datetime import timedelta
from functools import partial

import pytest
import trio

from relay.cli import Failure
from relay.cli.override.arguments import combined, duration, flag_key, value_of, when
from tests.support.flagd import Flagd, python_provider
from tests.support.forwarder import Forwarder
from tests.support.node import js_provider
from tests.support.nodes import (
    child_environment,
    eventually,
    flag,
    free_port,
    in_set,
    relay_command,
    run_relay,
    write_flags,
)
from tests.support.overrides import Operator, in_secs, until_value, value_at


async def override(node, *arguments, exit_code=0):
    done = await run_relay("override", *arguments, "--state-dir", node.state_dir)
    assert done.returncode == exit_code, done
    return done.stdout + done.stderr


async def test_with_the_origin_dead_one_command_reaches_every_kind_of_client(nodes, tmp_path):
    def release(default):
        variants = {"old": "old", "new": "new", "newest": "newest"}
        write_flags(tmp_path / "flags.json", {"checkout": flag(default, variants=variants)})

    release("new")
    origin = await nodes.spawn(tmp_path / "flags.json")
    relay = await nodes.spawn(origin, name="relay")
    edge = await nodes.spawn(relay, name="edge")
    await edge.until_ready()
    async with (
        python_provider(edge.port) as python,
        js_provider(edge.port) as javascript,
        Flagd("--uri", edge.uri) as flagd,
    ):

        async def all_give(value):
            await python.until("checkout", "", value)
            await javascript.until("checkout", "", value)
            await flagd.until("checkout", value)

        await all_give("new")
        await origin.stop()
        said = await override(relay, "set", "checkout", "old", "--wait", 20)
        assert "edge: applied" in said
        await all_give("old")

        await eventually(lambda: all(any(n.state_dir.glob("*.fgs")) for n in (relay, edge)))
        await relay.stop()
        await edge.stop()
        await edge.start()
        assert await value_at(edge) == "old"
        await relay.start()
        assert await value_at(relay) == "old"

        release("newest")
        await origin.start()
        await edge.until_health(state="live")
        assert await value_at(edge) == "old"
        await all_give("old")

        await override(relay, "clear", "checkout")
        await all_give("newest")


async def test_set_list_and_clear_say_what_they_did(nodes, flag_file):
    relay = await nodes.start(flag_file, name="relay")
    edge = await (await nodes.start(relay, name="edge")).until_ready()
    where = "--when", "k8s.zone=eu,us", "--when", "version>=8.1"
    async with python_provider(relay.port) as provider:
        said = await override(
            relay, "set", "checkout", "off", *where, "--for", "2h", "--reason", "cards\x1b[2J"
        )
        await provider.until("checkout", True, False, {"k8s": {"zone": "us"}, "version": "8.2"})
        assert await provider.value("checkout", False, {"k8s": {"zone": "us"}}) is True
    assert said.startswith("checkout is now false when k8s.zone=eu,us and version>=8.1.0, until 2")
    assert said.splitlines()[1:] == [
        "relay: applied, and sent to 1 of 1 subscriber",
        "    edge: applied (0 subscribers)",
    ]
    listed = await override(relay, "list")
    assert ("the operator store (operator" in listed, "cards [2J" in listed) == (True, True)

    await override(edge, "set", "checkout", "false")
    said = await override(edge, "clear", "checkout", "--reason", "fixed")
    assert "checkout is cleared (was: false)" in said
    assert "checkout is still overridden by a parent" in said
    assert (
        json.loads((edge.state_dir / "audit.log").read_text().splitlines()[-1])["reason"] == "fixed"
    )


async def test_on_the_nodes_host_it_needs_no_set_up(nodes, flag_file, tmp_path):
    home = {"XDG_STATE_HOME": str(tmp_path), "RELAY_SYNC_PORT": str(port := free_port())}
    relay = await nodes.start(flag_file, sync_port=port, state_dir=str(tmp_path / f"relay/{port}"))
    done = await run_relay("override", "set", "checkout", "off", environment=home)
    assert (done.returncode, await value_at(relay)) == (0, False), done


async def test_a_replica_that_has_not_applied_it_is_named_and_fails_the_command(nodes, flag_file):
    ports = [free_port() for _ in range(3)]
    peers = {"peers": [f"grpc://127.0.0.1:{port}" for port in ports]}
    one = await nodes.start(flag_file, name="one", sync_port=ports[0], overrides=peers)
    await nodes.start(flag_file, name="two", sync_port=ports[1], overrides=peers)
    said = await override(one, "set", "checkout", "off", exit_code=1)
    assert ("one: applied" in said, "two: applied" in said) == (True, True)
    assert f"not applied by 127.0.0.1:{ports[2]}." in said

    await nodes.start(flag_file, name="deaf", sync_port=ports[2])
    assert "not applied by deaf." in await override(
        one, "clear", "checkout", "--wait", 1, exit_code=1
    )


async def test_children_that_are_silent_or_gone_are_named(nodes, nursery, flag_file):
    relay = await nodes.start(flag_file)
    link = await Forwarder(relay.port).start(nursery)
    await (await nodes.start(link, name="silent")).until_ready()
    await (await (await nodes.start(relay, name="gone")).until_ready()).stop()
    link.freeze()
    said = await override(relay, "set", "checkout", "off", "--wait", 1)
    assert "silent: NOT CONFIRMED" in said
    assert "gone: NOT APPLIED: out of contact" in said


async def test_replicas_on_zookeeper_confirm_a_write(nodes, flag_file, zookeeper):
    store = {"zookeeper": zookeeper.hosts}
    other = await nodes.start(flag_file, name="other", overrides=store)
    one = await nodes.start(flag_file, overrides=store | {"peers": [other.uri]})
    for action, value in (["set", "checkout", "off"], False), (["clear", "checkout"], True):
        assert "other: applied" in await override(one, *action, "--wait", 20)
        assert await value_at(other) is value


async def test_refusals_name_the_option_that_helps(nodes, tmp_path):
    flags = [in_set("a", key="checkout"), in_set("b", key="checkout")]
    relay = await nodes.start(write_flags(tmp_path / "flags.json", flags))
    assert "--flag-set" in await override(relay, "set", "checkout", "off", exit_code=1)
    assert "--force" in await override(relay, "set", "chekout", "false", exit_code=1)
    await override(relay, "set", "checkout", "off", "--flag-set", "a")
    assert [await value_at(relay, selector=f"flagSetId={s}") for s in "ab"] == [False, True]
    await override(relay, "set", "..", "1", "--force")
    assert (await override(relay, "list")).count("No source has this flag") == 1
    assert "was: 1" in await override(relay, "clear", "..")


async def test_the_emergency_file_is_edited_with_or_without_a_node(nodes, flag_file):
    relay = await nodes.start(flag_file)
    await relay.stop()
    for words, exit_code, said in [
        (["chekout", "false"], 1, "did you mean 'checkout'"),
        (["checkout", "0"], 1, "takes BOOLEAN"),
        (["other", "off", "--force"], 2, "give JSON"),
        (["checkout", "off"], 0, "No node has confirmed"),
    ]:
        assert said in await override(relay, "set", *words, "--emergency", exit_code=exit_code)
    mistyped = ["--state-dir", f"{relay.state_dir}x", "--url", relay.url]
    done = await run_relay("override", "set", "checkout", "false", "--emergency", *mistyped)
    assert (done.returncode, "there is no folder" in done.stderr) == (2, True)
    await run_relay("override", "set", "checkout", "false", "--emergency", "--force", *mistyped)
    assert await trio.Path(mistyped[1], "flag.db").exists()
    assert "checkout = false" in await override(relay, "list", "--emergency")
    await relay.start()
    assert await value_at(relay) is False

    assert "(flag.db) comes first" in await override(relay, "set", "checkout", "on")
    assert "did you mean 'checkout'" in await override(relay, "clear", "checkuot", exit_code=1)
    assert "still overridden by the emergency file" in await override(relay, "clear", "checkout")
    assert "applied" in await override(relay, "clear", "checkout", "--emergency")
    assert await value_at(relay) is True
    await override(relay, "set", "checkout", "off", "--emergency")
    assert await value_at(relay) is False


@pytest.mark.parametrize(
    ("text", "variants", "value"),
    [
        ("off", {"off": False}, False),
        ("false", {"on": True}, False),
        ("5", {"a": "x"}, "5"),
        ('"a"', {"a": "x"}, "a"),
        ('{"n": 1}', None, {"n": 1}),
    ],
)
def test_a_value_is_a_variant_or_json_or_text(text, variants, value):
    assert value_of(text, variants) == value


def test_what_could_be_misread_is_refused():
    assert duration("1h30m") == timedelta(minutes=90)
    assert [c.values for c in combined([when("zone=eu"), when("zone = us")])] == [("eu", "us")]
    for read, text in [
        (duration, "2"),
        (duration, "-2h"),
        (when, "zone"),
        (when, "zone="),
        (flag_key, ""),
    ]:
        with pytest.raises(ArgumentTypeError):
            read(text)
    for text in "of", "null":
        with pytest.raises(Failure, match="one of the variants: 'off'"):
            value_of(text, {"off": False})


async def test_an_export_holds_no_override(nodes, flag_file, tmp_path):
    relay, signing_key, export = await nodes.start(flag_file), tmp_path / "key", tmp_path / "a.fgs"
    await Operator(relay).set(False)
    await Operator(relay).set(1, "made-up", force="true")
    trusted = (await run_relay("keygen", "--out", signing_key)).stdout.strip()
    await run_relay("export", relay.url, "--key", signing_key, "--out", export)
    await relay.stop()
    edge = await nodes.start(relay, bootstrap={"source": str(export), "trusted_keys": [trusted]})
    await edge.until_serving({"checkout": "on"})


async def test_resolve_prints_the_values_for_some_dimensions(nodes, tmp_path):
    by_zone = {"if": [{"==": [{"var": "k8s.zone"}, "eu"]}, "off", None]}
    flags = {
        "checkout": flag(),
        "search": flag(targeting=by_zone),
        "disabled": flag(state="DISABLED"),
        "broken": flag(targeting={"nonsense": []}),
    }
    relay = await nodes.start(write_flags(tmp_path / "flags.json", flags))
    await override(relay, "set", "checkout", "off", "--when", "hostname=web-1")
    for dimension, values in [("hostname=web-1", (False, True)), ("k8s.zone=eu", (True, False))]:
        done = await run_relay("resolve", dimension, "--url", relay.url)
        assert json.loads(done.stdout)["values"] == dict(zip(flags, values, strict=False))
        assert "'broken' is left out" in done.stderr

    done = await run_relay("resolve", "--url", relay.url, "--out", tmp_path / "flags.json")
    assert (done.returncode, "is left as it is" in done.stderr) == (1, True)


async def test_resolve_rewrites_its_file_only_when_a_value_changes(nodes, nursery, flag_file):
    relay, out = await nodes.start(flag_file), flag_file.with_name("out.json")
    arguments = "resolve", "--url", relay.url, "--out", out
    run = partial(trio.run_process, env=child_environment(), check=False, stderr=subprocess.DEVNULL)
    watcher = await nursery.start(run, relay_command(*arguments, "--watch"))

    async def until_written(generation, value):
        due = {"format": 1, "generation": generation, "values": {"checkout": value}}
        await eventually(lambda: out.exists() and json.loads(out.read_text()) == due)

    await until_written(1, True)
    write_flags(flag_file, {"checkout": flag(metadata={"only": "metadata"})})
    await eventually(lambda: b"only" in relay.state.store.flags["", "checkout"].json)
    await Operator(relay).set(False, members={"expiresAt": in_secs(2)})
    await until_written(2, False)
    await relay.stop()
    await until_written(3, True)
    watcher.send_signal(signal.SIGTERM)
    assert await watcher.wait() == 0

    await relay.start()
    await until_value(relay, True)
    written = out.stat().st_mtime_ns
    assert (await run_relay(*arguments)).returncode == 0
    assert out.stat().st_mtime_ns == written


def test_what_is_nearly_a_variant_or_is_two_conditions_is_refused():
    variants = {"plain": "Welcome", "staff": "Hello"}
    with pytest.raises(Failure, match="did you mean 'staff'"):
        value_of("staf", variants)
    assert [value_of(text, variants) for text in ('"staf"', "Closed")] == ["staf", "Closed"]
    assert value_of("use_adyen", {"useAdyen": "use_adyen"}) == "use_adyen"
    with pytest.raises(ArgumentTypeError, match="its own --when"):
        when("zone=eu,tier=gold")
    assert when("token=YQ==,Yg==").values == ("YQ==", "Yg==")


async def test_snapshots_that_disagree_give_no_variants(nodes, flag_file, tmp_path):
    losing = write_flags(tmp_path / "a.json", {"checkout": flag(variants={"on": "y", "off": "n"})})
    relay = await nodes.start(losing, flag_file)
    await relay.stop()
    assert "give JSON" in await override(
        relay, "set", "checkout", "off", "--emergency", exit_code=2
    )
    await override(relay, "set", "checkout", "false", "--emergency")
    await relay.start()
    assert await value_at(relay) is False


async def test_a_kill_can_be_written_before_a_nodes_first_start(nodes, flag_file):
    relay = nodes.prepare(flag_file)
    relay.write_config()
    await run_relay("override", "set", "checkout", "false", "--emergency", "--config", relay.config)
    await relay.start()
    assert await value_at(relay) is False
