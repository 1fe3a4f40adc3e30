"""No secret reaches any output, wherever it was given and whatever the upstream says back."""

import base64
import json

import pytest
import trio
from grpclib import GRPCError, Status

from relay.state.clients import hash_key
from relay.upstream import follow
from tests.support.backend import FakeBackend
from tests.support.grpc_clients import Ended, Grpclib
from tests.support.links import client, key_of, until_error
from tests.support.nodes import eventually, flag, free_port, run_relay
from tests.support.schema import SUBSCRIBE, pb
from tests.support.web import Site, document

MARK = "s3cret"
BASIC = base64.b64encode(f"user:{MARK}/password".encode()).decode()


async def all_that_shows(node, *paths, **options):
    paths = "/health/detail", "/metrics", "/v1/flags", "/v1/fleet", "/fleet", *paths
    answers = [await node.get(path, **options) for path in paths]
    files = [path for path in node.state_dir.rglob("*") if path.is_file()]
    stored = [f"{path.name} {path.read_bytes()}" for path in files]
    return "\n".join([node.log, *stored, *(f"{each.headers} {each.text}" for each in answers)])


def assert_clean(text):
    shown = [line for line in text.splitlines() if MARK in line or BASIC[:16] in line]
    assert not shown


@pytest.mark.parametrize("log_format", ["text", "json"])
async def test_an_upstream_that_quotes_all_it_is_sent(nodes, nursery, tmp_path, log_format):
    answer = None

    def quote(request):
        said = f"{request.target} {request.headers} {request.body} {MARK}/password"
        if "Basic" not in said:
            said = said.removesuffix(f"{MARK}/password")
        if "upgrade" in request.headers:
            return 401, {}, said.encode()
        if request.target.startswith("/token") and answer is None:
            return 200, {}, json.dumps({"access_token": f"{MARK}-token"}).encode()
        return (
            answer(said) if answer else document({"a": flag(source=f"https://u:{MARK}@h/?{MARK}")})
        )

    def refuse(call):
        if answer:
            raise GRPCError(Status.UNAUTHENTICATED, f"{call.metadata} {call.request}")

    site = await Site(quote).start(nursery)
    file = tmp_path / "key"
    file.write_text(f"{MARK}-from-a-file")
    async with FakeBackend({"b": flag()}) as backend:
        backend.refuse = refuse
        places = [
            ("{}://{}/", {}),  # The environment's secret goes to the first.
            ("{}://{}/", {"client_secret": MARK}),
            ("{}://{}/", {"client_secret_file": str(file)}),
            ("{}://{}/", {"headers": {"X-Token": f"{MARK}-header", "Cookie": f"a={MARK}-cookie"}}),
            ("{}://{}/", {"provider_id": f"relay_{MARK}-provider"}),
            (f"{{}}://user:{MARK}%2Fpassword@{{}}/", {}),
            (f"{{}}://{{}}/?sig={MARK}%20query&{MARK}-bare#{MARK}", {}),
        ]
        web, grpc = f"127.0.0.1:{site.port}", f"127.0.0.1:{backend.port}"
        sources = [
            {"uri": form.format(*first), "fallback_uris": [form.format("ws", web)], **more}
            for first in [("grpc", grpc), ("http", web)]
            for form, more in places
        ]
        oauth = {"token_url": f"{site.url}/token?{MARK}", "client_id": "me"}
        sources.append({"uri": site.url, "oauth": oauth | {"client_secret": f"{MARK}-oauth"}})
        for number, source in enumerate(sources):
            source |= {"selector": f"flagSetId={number}", "interval_secs": 0.3}
        node = await nodes.spawn(
            *sources,
            environment={"RELAY_CLIENT_SECRET": f"{MARK}-environment"},
            allow_anonymous=True,
            log_level="debug",
            log_format=log_format,
            retry={"initial_secs": 0.3, "max_secs": 0.3},
        )
        await node.until_ready()
        assert_clean(await all_that_shows(node))

        async def all_are_rejected():
            errors = [each["last_error"] or "" for each in (await node.health())["sources"]]
            assert [error.count("rejected our key") for error in errors[:-1]] == [2] * len(
                errors[1:]
            )

        answer = lambda said: (401, {"www-authenticate": "no"}, said.encode())  # noqa: E731
        await backend.send(Status.UNAVAILABLE)
        await eventually(all_are_rejected)
        text = await all_that_shows(node)
        assert "[redacted]" in text
        assert_clean(text)

        answer = lambda said: (200, {"content-type": "text/yaml"}, f"{said}: [".encode())  # noqa: E731
        await site.until_asked(4 * len(places))
        assert_clean(await all_that_shows(node))


async def test_the_traceback_of_a_fault_of_ours(nodes, monkeypatch, caplog):
    async def fail(session):
        raise KeyError(session.headers) from OSError(session.address.url)

    monkeypatch.setattr(follow, "_over_grpc", fail)
    uri = f"grpc://127.0.0.1:{free_port()}?{MARK}-query"
    node = await nodes.start({"uri": uri, "client_secret": f"{MARK}-key"}, allow_anonymous=True)
    await until_error(node, "an internal error")
    await node.stop()
    assert "in fail" in caplog.text and "KeyError" in caplog.text
    assert_clean(caplog.text)
    caplog.clear()


async def test_keys_that_callers_present(nodes, flag_file):
    key = f"relay_{MARK}"
    clients = [client("edge", "edge", keys=[key]), client("root", "operator")]
    node = await nodes.spawn(flag_file, clients=clients, log_level="debug")
    child = await nodes.spawn({"uri": node.uri, "client_secret": key}, log_level="debug")
    await child.until_ready()
    said = []
    for given in key, f"{key}-wrong":
        answers = [
            await node.get("/v1/flags", key=given),
            await node.get("/flags/v1/data", headers={"x-api-key": given}),
            await node.request("POST", "/evaluate", json={"flagKey": "x", "client_secret": given}),
            await node.request("POST", "/evaluate", json={"flagKey": 1, "client_secret": given}),
            await node.request("POST", "/ofrep/v1/evaluate/flags", key=given, json={}),
        ]
        said += [f"{each.headers} {each.text}" for each in answers]
        async with await trio.open_tcp_stream("127.0.0.1", node.port) as stream:
            await stream.send_all(f"GET / HTTP/1.1\r\nAuthorization : {given}\r\n\r\n".encode())
            said.append(str(await stream.receive_some()))
        async with Grpclib(node) as grpc:
            try:
                async with grpc.sync(provider_id=given) as stream:
                    said += [
                        str(await stream.next()),
                        await all_that_shows(node, key=key_of("root")),
                    ]
                hello = pb.FromChild(hello={})
                async with grpc.call(SUBSCRIBE, hello, metadata={"x-api-key": given}) as call:
                    said.append(str(await call.receive()))
            except Ended as ended:
                said.append(ended.details)
    said += [await all_that_shows(each, key=key) for each in (node, child)]
    assert_clean("\n".join(said))
    assert hash_key(key) not in node.log + child.log


BAD_SETTINGS = [
    f'[[sources]]\nuri = "https://user:{MARK}@h:port/"',
    f'[[sources]]\nuri = "https://user:/{MARK}@h/"',
    f'[[sources]]\nuri = "user:{MARK}@h:8015"',
    f'[[sources]]\nuri = "ftp://user:{MARK}@h"',
    f'[[sources]]\nuri = "grpc://h"\nfallback_uris = ["grpc:/user:{MARK}@h"]',
    f'[[sources]]\nuri = "grpc://h"\nclient_secret = "{MARK} with a space"',
    f'[[sources]]\nuri = "grpc://h"\nclient_secret = {MARK}',
    f'[[sources]]\nuri = "grpc://h"\nclient_secret = ["{MARK}"]',
    f'[[sources]]\nuri = "grpc://h"\nheaders = {{a = "{MARK}\\n"}}',
    f'[[sources]]\nuri = "grpc://h"\nheaders = {{"Authorization: {MARK}" = ""}}',
    f'[[sources]]\nuri = "http://u:{MARK}@h?{MARK}"\n' * 2,
    f'[[sources]]\nuri = "http://h"\noauth = {{token_url = "grpc://u:{MARK}@h"}}',
    f'[[clients]]\nid = "a"\nkey_sha256 = "relay_{MARK}"',
    f'[[clients]]\nid = "a"\nkey = "relay_{MARK}"',
    '[[sources]]\nuri = "grpc://h"\nclient_secret_file = "spaced"',
    '[tls]\ncert_file = "spaced"\nkey_file = "spaced"',
]


async def test_mistakes_in_the_settings(tmp_path):
    (tmp_path / "spaced").write_text(f"{MARK} {MARK}")
    files = [tmp_path / f"{number}.toml" for number in range(len(BAD_SETTINGS))]
    for file, text in zip(files, BAD_SETTINGS, strict=True):
        file.write_text(text)
    done = await run_relay("check", *files)
    assert len(done.stderr.splitlines()) == len(files), done.stdout
    assert_clean(done.stdout + done.stderr)


@pytest.mark.parametrize(
    "arguments",
    [
        ["serve", "--sources", f'[{{"uri": "h", "provider": "http", "authHeader": "{MARK}"'],
        ["serve", "--sources", f'[{{"uri": "h", "provider": "grpc", "headers": "{MARK}"}}]'],
        ["serve", "--uri", f"s3://key:{MARK}@bucket/flags.json"],
        ["get", f"http://user:{MARK}@127.0.0.1:{{}}/?{MARK}"],
        ["serve", f"https://user:{MARK}@h/?{MARK}"],
        ["serve", "--client-secret", MARK],
        ["status", "--url", f"http://user:{MARK}@127.0.0.1:{{}}/?{MARK}"],
    ],
    ids=lambda arguments: arguments[0],
)
async def test_commands_that_fail(arguments):
    arguments = [each.replace("{}", str(free_port())) for each in arguments]
    done = await run_relay(*arguments, environment={"RELAY_API_KEY": MARK})
    assert done.returncode and done.stderr
    assert_clean(done.stdout + done.stderr)
