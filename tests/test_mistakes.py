"""The slips that people make at the command line: each gets one clear line, and loses nothing."""

import functools
import json
from argparse import Namespace

import pytest
import trio
import trustme

from relay.cli import main
from relay.cli.target import find_target, node_address
from relay.state.clients import hash_key
from tests.support.nodes import eventually, flag, free_port, in_set, run_relay, write_flags
from tests.support.overrides import value_at


def only_line(result, exit_code):
    [line] = result.stderr.splitlines()
    assert result.returncode == exit_code, line
    return line


@pytest.mark.parametrize(
    ("given", "host", "port"),
    [
        ("8016", "127.0.0.1", 8016),
        (":8016", "127.0.0.1", 8016),
        ("relay.eu", "relay.eu", 8015),
        ("[::1]", "::1", 8015),
        ("[::1]:8016", "::1", 8016),
        ("https://relay.eu", "relay.eu", 443),
    ],
)
def test_a_node_is_named_by_host_or_port_or_both(given, host, port):
    address = node_address(given, secure=False)
    assert (address.host, address.port) == (host, port)


def test_the_operator_key_is_for_another_host_only_if_the_command_names_its_folder(
    monkeypatch, tmp_path
):
    monkeypatch.setenv("RELAY_STATE_DIR", str(tmp_path))
    monkeypatch.setenv("RELAY_BOOTSTRAP_SOURCE", "valid only with the node's options")
    target = functools.partial(Namespace, config=None, state_dir=None, ca_file=None, cert_file=None)
    key = tmp_path / "operator.key"
    assert find_target(target(url="localhost")).operator_key_file == key
    assert find_target(target(url="relay.eu")).operator_key_file is None
    assert find_target(target(url="relay.eu", state_dir=tmp_path)).operator_key_file == key


@pytest.mark.parametrize("command", ["get", "status", "usage", "override list"])
@pytest.mark.parametrize(
    "answer",
    [
        b"404 Not Found\r\nContent-Type: text/html\r\n\r\n<html>",
        b"200 OK\r\nContent-Type: application/json\r\n\r\n[1]",
    ],
    ids=["a page", "other JSON"],
)
async def test_the_port_of_another_server(nursery, command, answer):
    async def reply(stream):
        await stream.receive_some()
        await stream.send_all(b"HTTP/1.1 " + answer)

    serve = functools.partial(trio.serve_tcp, reply, port := free_port(), host="127.0.0.1")
    await nursery.start(serve)
    line = only_line(await run_relay(*command.split(), "--url", port), 3)
    assert "a node" in line and "<html>" not in line


async def test_a_stopped_node_is_reported_once():
    assert "refused" in only_line(await run_relay("resolve", "--url", free_port()), 3)


async def test_the_settings_are_enough_to_reach_a_tls_node_on_its_host(nodes, flag_file, tmp_path):
    authority = trustme.CA().create_child_ca()
    cert, key, settings = tmp_path / "tls.crt", tmp_path / "tls.key", tmp_path / "relay.toml"

    def issue(cert, key):
        issued = authority.issue_cert("relay.eu")
        cert.write_bytes(b"".join(pem.bytes() for pem in issued.cert_chain_pems))
        issued.private_key_pem.write_to_path(key)

    issue(cert, key)
    node = await nodes.start(flag_file, tls={"cert_file": str(cert), "key_file": str(key)})
    await eventually((node.state_dir / "operator.url").exists)
    text = f'state_dir = "{node.state_dir}"\ntls = {{cert_file = "%s", key_file = "tls.key"}}'
    settings.write_text(text % "tls.crt")
    for command in ["override", "set", "checkout", "off"], ["status"]:
        result = await run_relay(*command, "--config", settings)
        assert result.returncode == 0, result.stderr
    assert "overridden (checkout)" in result.stdout

    issue(tmp_path / "sibling.crt", tmp_path / "sibling.key")
    settings.write_text(text % "sibling.crt")
    assert "certificate" in only_line(await run_relay("status", "--config", settings), 3)


async def test_a_misspelt_flag_or_set_is_named(nodes, flag_file):
    write_flags(flag_file, {"checkout": in_set("payments")})
    node = await nodes.start(flag_file)
    where = "--state-dir", node.state_dir
    for command in ["get", "chekout"], ["override", "set", "chekout", "off"]:
        assert "did you mean 'checkout'?" in only_line(await run_relay(*command, *where), 1)
    result = await run_relay("override", "set", "checkout", "off", "--flag-set", "pay", *where)
    assert "in the set 'pay'" in only_line(result, 1)
    assert (await run_relay("get", "--selector", "team=a", *where)).returncode == 2


async def test_an_emergency_override_is_not_written_where_no_node_looks(nodes, flag_file, tmp_path):
    clients = [{"id": "on-call", "role": "operator", "key_sha256": hash_key("lost")}]
    node = await nodes.start(flag_file, clients=clients, allow_anonymous=True)
    fire = "override", "set", "checkout", "false", "--emergency", "--url", node.url, "--state-dir"
    assert "no folder" in only_line(await run_relay(*fire, tmp_path / "misspelt"), 2)
    assert not (tmp_path / "misspelt").exists()

    async def killed():
        assert await value_at(node) is False

    assert (await run_relay(*fire, node.state_dir)).returncode == 0  # It needs no key.
    await eventually(killed)


async def test_an_export_replaces_nothing_but_an_export(nodes, flag_file, tmp_path):
    node, key, out = await nodes.start(flag_file), tmp_path / "key", tmp_path / "out"
    await run_relay("keygen", "--out", key)
    export = functools.partial(run_relay, "export", node.url, "--key", key, "--out")
    assert "no export" in only_line(await export(flag_file), 2)
    assert "checkout" in json.loads(flag_file.read_text())["flags"]
    for content in b"", b"relay export 0 cut short":
        out.write_bytes(content)
        assert (await export(out)).returncode == 0


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "is empty"),
        ("name = 'a'", "there are no sources"),
        ("sources = [{uri = 'localhost:8015'}]", "as in grpc://"),
        ("log_level = 'warn'", "choose from debug, error, info, warning"),
        ("cors_origins = ['app.example.com']\nsources = [{uri = 'grpc://a'}]", "not an origin"),
        ("overrides.peers = ['http://a']\nsources = [{uri = 'grpc://a'}]", "must be a grpc://"),
    ],
)
def test_check_refuses_settings_that_serve_would(tmp_path, capsys, text, expected):
    (tmp_path / "relay.toml").write_text(text)
    assert main(["check", "--config", str(tmp_path / "relay.toml")]) == 1
    assert expected in capsys.readouterr().err


async def test_a_settings_file_that_is_emptied_revokes_nothing(nodes, flag_file):
    clients = [{"id": name, "key_sha256": hash_key(name)} for name in ("app", "old")]
    node = await nodes.spawn(flag_file, clients=clients)
    node.config.write_text("")
    await eventually(lambda: "is empty; keeping the last good" in node.log)
    assert (await node.get("/v1/flags", key="old")).status_code == 200
    node.write_config(clients=clients[:1])
    await eventually(lambda: "no longer clients: old" in node.log)


async def test_slips_in_a_flag_file_are_named_by_check_and_by_the_node(nodes, tmp_path):
    rule = {"if": [{"var": "staff"}, "onn", {"fractional": [["on", 1], ["of", 1]]}]}
    flags = {
        "fine": flag(targeting={"if": [{"in": ["x", ["x"]]}, "on", None]}),
        "names": flag(targeting=rule),
        "operator": flag(targeting={"endswith": ["a", "a"]}),
        "types": flag(variants={"on": 10, "off": "50"}),
        "set": flag(metadata={"flagsetId": "payments"}),
    }
    file = tmp_path / "flags.json"
    file.write_text(
        json.dumps({"flags": flags, "outdented": flag(), "x-a": flag(), "all": {"a": flag()}})
    )
    said = [
        "'outdented' is not inside",
        "'onn'",
        "'of'",
        "'endswith'",
        "number, string",
        "'flagsetId'",
    ]
    checked, node = await run_relay("check", file), await nodes.spawn(file)
    await eventually(lambda: said[-1] in node.log)
    for text in checked.stderr, node.log:
        warnings = [line for line in text.splitlines() if "warning" in line.lower()]
        assert all(word in line for word, line in zip(said, warnings, strict=True))


async def test_a_snapshot_for_another_spelling_of_the_uri_is_pointed_out(nodes, flag_file, caplog):
    origin = await nodes.start(flag_file)
    edge = await (await nodes.start(origin)).until_ready()
    await origin.stop()
    await edge.stop()
    await edge.start(sources=[{"uri": f"ws://127.0.0.1:{origin.port}"}])
    assert ".fgs is not used: it is for another URI" in caplog.text


async def test_resolve_with_a_selector_that_matches_nothing_writes_nothing(nodes, flag_file):
    node, out = await nodes.start(flag_file), flag_file.with_name("values.json")
    done = await run_relay("resolve", "--url", node.url, "--selector", "flagSetId=x", "--out", out)
    assert "no flag matches" in only_line(done, 1)
    assert not out.exists()


def test_ctrl_c_while_a_command_is_loading(monkeypatch):
    def interrupted(name):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("importlib.import_module", interrupted)
        assert main(["get"]) == 130
