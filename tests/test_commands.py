"""The command line, run as users run it."""

import functools
import json
import os
import re
import shlex
import signal
import subprocess
from pathlib import Path

import pytest
import trio

from relay.cli import COMMANDS
from relay.state.clients import hash_key
from tests.support.nodes import (
    PATIENCE_SECS,
    Reachable,
    child_environment,
    eventually,
    flag,
    free_port,
    in_set,
    relay_command,
    run_relay,
    write_flags,
)


class Running:
    """A command that goes on until it is stopped, with what it has printed so far."""

    def __init__(self, folder):
        self._out, self._err = folder / "out", folder / "err"

    async def start(self, nursery, *arguments):
        with self._out.open("wb") as out, self._err.open("wb") as err:
            run = functools.partial(
                trio.run_process,
                relay_command(*arguments),
                stdout=out,
                stderr=err,
                check=False,
                env=child_environment(),
            )
            self.process = await nursery.start(run)
        return self

    async def interrupt(self):
        """Press Ctrl-C, and return the exit code."""
        self.process.send_signal(signal.SIGINT)
        with trio.fail_after(PATIENCE_SECS):
            return await self.process.wait()

    out = property(lambda self: self._out.read_text())
    err = property(lambda self: self._err.read_text())


@pytest.mark.parametrize("command", COMMANDS)
async def test_each_command_has_help_with_an_example(command):
    result = await run_relay(command, "--help")
    assert result.returncode == 0
    assert re.search(rf"^ +relay {command}\b", result.stdout, re.MULTILINE)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["serve"], "there are no sources"),
        (["serve", "--uri", "absent.json"], "absent.json: cannot read it: No such file"),
        (["serve", "--uri", "broken.json"], "broken.json: flag 'a': it has no variants"),
        (["serve", "--uri", "a.json", "-g", "eighty"], "sync_port: Expected `int`"),
        (["serve", "--uri", "a.json", "-X", "region"], "KEY=VALUE"),
        (["serve", "--config", "absent.toml"], "cannot read absent.toml"),
        (["serv"], "serve"),
        (["get", "--url", "ftp://x"], "not supported"),
    ],
)
async def test_a_mistake_gets_one_clear_line(tmp_path, arguments, expected):
    write_flags(tmp_path / "broken.json", {"a": {"state": "ENABLED"}})
    environment = {"RELAY_STATE_DIR": str(tmp_path / "state"), "RELAY_SYNC_PORT": str(free_port())}
    result = await run_relay(*arguments, cwd=tmp_path, environment=environment)
    assert result.returncode == 2
    assert expected in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr


async def test_a_port_or_state_folder_in_use_is_named(nodes, flag_file, tmp_path):
    node = await nodes.start(flag_file)
    serve = functools.partial(run_relay, "serve", "--uri", flag_file)
    result = await serve("-g", node.port, "--state-dir", tmp_path / "other")
    assert (result.returncode, "Address already in use" in result.stderr) == (2, True)
    result = await serve("-g", free_port(), "--state-dir", node.state_dir)
    assert (result.returncode, "another node is using" in result.stderr) == (2, True)


async def test_serve_takes_flagd_options_and_logs_json(nursery, tmp_path, flag_file):
    node = Reachable()
    node.port = free_port()
    options = ["-f", f"file:{flag_file}", "-g", node.port, "--state-dir", tmp_path / "state"]
    options += ["-X", "region=eu", "--sync-http-enabled=false", "--log-format", "json"]
    serving = await Running(tmp_path).start(nursery, "serve", *options)
    await node.until_ready()
    assert (await node.get("/v1/flags")).status_code == 404

    write_flags(flag_file, {"bad\nkey": {}})
    await eventually(lambda: "refused" in serving.err)
    assert await serving.interrupt() == 0
    lines = [json.loads(line) for line in serving.err.splitlines()]
    assert {"info", "warning"} == {line["level"] for line in lines}


@pytest.mark.parametrize(("allow_anonymous", "status"), [(False, 401), (True, 200)])
async def test_another_address_serves_strangers_only_when_told(
    nodes, flag_file, allow_anonymous, status
):
    node = await nodes.start(flag_file, listen="0.0.0.0", allow_anonymous=allow_anonymous)
    response = await node.get("/v1/flags")
    assert response.status_code == status
    assert ("--allow-anonymous" in response.text) == (status == 401)


async def test_check_says_which_files_a_node_would_refuse(tmp_path):
    write_flags(tmp_path / "good.json", {"a": flag(), "odd": flag(targeting={"nonesuch": [1]})})
    write_flags(tmp_path / "bad.json", {"a": flag("onn")})
    (tmp_path / "relay.toml").write_text('sources = [{uri = "bad.json"}]')

    result = await run_relay("check", "good.json", cwd=tmp_path)
    assert result.returncode == 0
    assert result.stdout.startswith("good.json: ok, 2 flags")
    assert "flag 'odd' will not evaluate" in result.stderr
    for arguments in ["good.json", "bad.json"], ["--config", "relay.toml"]:
        result = await run_relay("check", *arguments, cwd=tmp_path)
        assert result.returncode == 1
        assert "bad.json: flag 'a': its defaultVariant 'onn' is not among" in result.stderr


async def test_get_shows_flags_as_text_or_json(nodes, flag_file):
    write_flags(flag_file, {"pay": in_set("payments", "off"), "odd\x1b[2J": flag()})
    node = await nodes.start(flag_file)
    get = functools.partial(run_relay, "get", "--url", node.url)

    result = await get()
    assert result.stdout.splitlines()[2].split() == [
        "pay",
        "payments",
        "ENABLED",
        "off",
        "=",
        "false",
        "-",
    ]
    assert "\x1b" not in result.stdout
    assert result.stderr == "2 flags, source stream, 0 s old\n"
    result = await get("--json", "--selector", "flagSetId=payments")
    assert json.loads(result.stdout) == await node.document("flagSetId=payments")
    assert '"defaultVariant": "off"' in (await get("pay")).stdout
    assert (await get("absent")).returncode == 1


@pytest.mark.parametrize("command", ["get", "watch"])
async def test_exit_codes_tell_an_absent_node_from_a_refused_key(nodes, flag_file, command):
    clients = [{"id": "app", "key_sha256": hash_key("right")}]
    node = await nodes.start(flag_file, clients=clients)
    result = await run_relay(command, "--url", node.url, environment={"RELAY_API_KEY": "wrong"})
    assert (result.returncode, "unknown or revoked" in result.stderr) == (4, True)
    result = await run_relay(command, "--url", f"127.0.0.1:{free_port()}")
    assert (result.returncode, "connection refused" in result.stderr) == (3, True)


async def test_watch_shows_each_change_and_outlasts_a_restart(nodes, nursery, tmp_path, flag_file):
    node = await nodes.start(flag_file)
    watching = await Running(tmp_path).start(nursery, "watch", "--url", node.url)
    await eventually(lambda: "watching 1 flags" in watching.err)

    write_flags(flag_file, {"checkout": flag("off")})
    await eventually(
        lambda: 'checkout changed\n    defaultVariant: "on" -> "off"\n' in watching.out
    )
    await node.stop()
    write_flags(flag_file, {"search": flag()})
    await node.start()
    await eventually(lambda: "search added" in watching.out)
    assert "checkout removed" in watching.out
    assert await watching.interrupt() == 130
    assert "Traceback" not in watching.err


async def test_the_demo_does_what_it_says(nursery, tmp_path):
    demo = await Running(tmp_path).start(nursery, "demo", "--port", free_port(), "--outage-secs", 2)
    await eventually(lambda: "Ctrl-C ends the demo" in demo.out)
    edge = Reachable()
    edge.port = int(re.search(r"edge :(\d+)", demo.out)[1])
    await edge.until_serving({"banner": "plain", "new-checkout": "on"})

    flags = Path(shlex.split(re.search(r"Edit (.*) and read", demo.out)[1])[0])
    flags.write_text(flags.read_text().replace("defaultVariant: on", "defaultVariant: off"))
    await edge.until_serving({"banner": "plain", "new-checkout": "off"})

    os.kill(int(re.search(r"kill -9 (\d+)", demo.out)[1]), signal.SIGKILL)
    await edge.until_health(state="stream_lost", ready=True)
    for command in re.findall(r"^ +(\S+ .*(?:override set|get --url).*)", demo.out, re.MULTILINE):
        done = await trio.run_process(
            shlex.split(command), capture_stdout=True, env=child_environment()
        )
    assert b"Back soon" in done.stdout
    await edge.until_health(state="live")

    assert await demo.interrupt() == 0
    assert not flags.parent.exists()
    result = await run_relay("get", "--url", edge.url, stdin=subprocess.DEVNULL)
    assert result.returncode == 3
