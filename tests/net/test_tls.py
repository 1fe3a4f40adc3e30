import shutil
import ssl
from datetime import UTC, datetime

import grpc
import httpx
import pytest
import trio
from cryptography.hazmat.primitives import serialization

from relay.net.errors import LinkError, explain
from relay.net.grpc_client import open_channel
from relay.net.http import Response
from relay.net.tls import certificate_expiry, client_context, server_context
from tests.net.harness import BIG, GET, closed_port, exchange, in_thread, responses, serving, until
from tests.net.peers import grpcio_server

LONG_AGO = datetime(2020, 1, 2, tzinfo=UTC)


async def echoed(number, tls, **options):
    async with (
        open_channel("127.0.0.1", number, tls=tls, **options) as channel,
        channel.call("/test/Echo", [("x-key", "k")], max_message_bytes=len(BIG)) as call,
    ):
        await call.send(BIG[:500_000], end=True)
        return await call.receive() == BIG[:500_000]


async def failure(number, tls):
    with pytest.raises(LinkError) as caught:
        await echoed(number, tls)
    return caught.value.kind


def expired_server(authority):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*authority.issue("127.0.0.1", not_after=LONG_AGO))
    return lambda: context


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
async def test_curl_needs_no_options_but_the_ca(authority):
    async with serving(tls=authority.server()) as served:
        command = ["curl", "-sS", "--cacert", authority.file, "-w", " %{http_version}"]
        done = await trio.run_process([*command, f"https://{served.address}"], capture_stdout=True)
    assert done.stdout == b"hello 1.1"
    assert served.problems == []


async def test_grpcio_is_a_client_and_a_server_over_tls(authority):
    def use(address):
        credentials = grpc.ssl_channel_credentials(authority.file.read_bytes())
        with grpc.secure_channel(address, credentials) as channel:
            return channel.unary_unary("/test/Echo")(BIG[:500_000], timeout=30)

    async with serving(tls=authority.server()) as served:
        assert await in_thread(use, served.address) == BIG[:500_000]

    cert, key = authority.issue("127.0.0.1")
    pairs = [(key.read_bytes(), cert.read_bytes())]
    with grpcio_server(grpc.ssl_server_credentials(pairs, authority.file.read_bytes(), True)) as n:
        assert await echoed(n, authority.client(identity=authority.issue("edge")))
        with pytest.raises(LinkError, match="client certificate"):
            await echoed(n, authority.client())


async def test_only_a_verified_certificate_gives_names(authority, stranger):
    async def names(request):
        assert request.peer.tls
        return Response(200, body=" ".join(request.peer.certificate_names).encode())

    async def ask(*identity):
        async with httpx.AsyncClient(verify=authority.client("http/1.1", *identity)) as client:
            return (await client.get(f"https://{served.address}")).text

    async with serving(http=names, tls=authority.server()) as served:
        assert await ask() == ""
        assert await ask(authority.issue("a.test", "10.0.0.1", common_name="cn")) == "cn a.test"
        assert await failure(served.number, authority.client(identity=stranger.issue("a"))) == (
            "rejected"
        )
    (problem,) = served.problems
    assert "unknown CA" in problem


async def test_a_new_certificate_applies_to_new_connections_only(authority, stranger):
    current = authority.server()
    async with (
        serving(tls=lambda: current()) as served,
        open_channel("127.0.0.1", served.number, tls=authority.client()) as channel,
        channel.call("/test/Echo", max_message_bytes=10) as call,
    ):
        current = stranger.server()
        assert await echoed(served.number, stranger.client())
        await call.send(b"still")
        assert await call.receive() == b"still"


async def test_an_authority_is_the_name_to_verify(authority):
    async with serving(tls=authority.server("flags.test")) as served:
        assert await echoed(served.number, authority.client(), authority="flags.test:443")


@pytest.mark.parametrize(
    "kind", ["certificate_expired", "name_mismatch", "unknown_ca", "plaintext_peer"]
)
async def test_both_sides_name_a_failed_handshake_once(kind, authority, stranger):
    tls, problem = {
        "certificate_expired": (expired_server(authority), "our certificate has expired"),
        "name_mismatch": (authority.server("other.test"), "rejected our certificate"),
        "unknown_ca": (stranger.server(), "does not trust the CA"),
        "plaintext_peer": (None, "sent TLS, but this port is plaintext"),
    }[kind]
    async with serving(tls=tls) as served:
        assert await failure(served.number, authority.client()) == kind
        await until(lambda: served.problems)
        async with httpx.AsyncClient(verify=authority.client("http/1.1")) as client:
            with pytest.raises(httpx.TransportError) as caught:
                await client.get(f"https://{served.address}")
        assert explain(caught.value).kind == kind
        assert await failure(served.number, authority.client()) == kind
        await until(lambda: not served.port.connections)
    assert sum(problem in reported for reported in served.problems) == 1


async def test_plaintext_on_a_tls_port_is_named_to_everyone(authority):
    async with serving(tls=authority.server()) as served:
        assert await exchange(served, b"") == b""  # A load balancer's check is no problem.
        assert served.problems == []
        ((status, _, body),) = responses(await exchange(served, GET))
        assert status == 400
        assert b"expects TLS" in body
        assert await failure(served.number, None) == "tls_required"
    (problem,) = served.problems
    assert problem.endswith("sent plaintext, but this port expects TLS")


async def test_a_server_that_requires_a_client_certificate_is_named(authority):
    tls = authority.server()
    tls().verify_mode = ssl.CERT_REQUIRED
    async with serving(tls=tls) as served:
        assert await failure(served.number, authority.client()) == "client_certificate"


async def test_errors_of_httpx_are_explained_without_their_text():
    with closed_port() as sock, pytest.raises(httpx.ConnectError) as caught:
        async with httpx.AsyncClient() as client:
            await client.get(f"http://127.0.0.1:{sock.getsockname()[1]}")
    assert explain(caught.value).kind == "refused"
    assert "secret" not in str(explain(httpx.LocalProtocolError("Illegal header value secret")))


def test_files_that_cannot_work_are_named(authority, tmp_path):
    cert, key = authority.issue("a.test")
    _, other_key = authority.issue("a.test")
    empty, locked, missing = tmp_path / "empty", tmp_path / "locked", tmp_path / "missing"
    empty.touch()
    locked.write_bytes(
        serialization.load_pem_private_key(key.read_bytes(), None).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.BestAvailableEncryption(b"passphrase"),
        )
    )
    for files, message in [
        ((missing, key), f"cannot read {missing}: No such file"),
        ((cert, missing), f"cannot read {missing}: No such file"),
        ((key, key), f"{key} holds no PEM certificate"),
        ((cert, cert), f"{cert} holds no PEM private key"),
        ((cert, other_key), f"{other_key} does not match the certificate in {cert}"),
        ((cert, locked), f"{locked} is encrypted"),
        ((cert, key, empty), f"{empty} holds no PEM certificate"),
        (authority.issue("a.test", not_after=LONG_AGO), "expired at 2020-01-02"),
    ]:
        with pytest.raises(ValueError) as caught:
            server_context(*files)
        assert message in str(caught.value)
    with pytest.raises(ValueError, match="without its certificate"):
        client_context(key_file=key, alpn="h2")


async def test_files_saved_on_windows_work(authority):
    files = (*authority.issue("127.0.0.1"), authority.file)
    for file in files:
        file.write_text(file.read_text(), "utf-8-sig", newline="\r\n")
    context = server_context(*files)
    async with serving(tls=lambda: context) as served:
        assert await echoed(served.number, authority.client())


def test_the_expiry_is_unix_time(authority):
    cert, _ = authority.issue("a.test", not_after=LONG_AGO)
    assert certificate_expiry(cert) == LONG_AGO.timestamp()
