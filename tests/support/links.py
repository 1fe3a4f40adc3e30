"""Certificates, clients and the URIs of each kind of link."""

import datetime
import ssl
from pathlib import Path

import trio
import trustme

from relay.state.clients import hash_key
from tests.support.nodes import eventually, in_set

PLAIN = ["grpc", "ws", "http"]
SECURE = ["grpcs", "wss", "https"]
STREAMS = ["grpc", "ws"]

TEAMS = {"payments": {"flag_sets": ["payments"]}, "search": {"flag_sets": ["search"]}}
TEAM_FLAGS = {"checkout": in_set("payments"), "ranking": in_set("search", "off")}
EVERY_FLAG = {"checkout": "on", "ranking": "off"}


def key_of(name):
    return f"relay_{hash_key(name)[:32]}"


def client(name, role="sdk", team=None, keys=None):
    """A client's settings. Its key is `key_of(name)`, unless `keys` lists others."""
    keys = [key_of(name)] if keys is None else keys
    table = {"id": name, "role": role, "key_sha256": [hash_key(key) for key in keys]}
    return table | ({"team": team} if team else {})


def bearer(name):
    return {"authorization": f"Bearer {key_of(name)}"}


def uri(scheme, node, host=None):
    host = host or ("localhost" if scheme in SECURE else "127.0.0.1")
    path = "/v1/flags" if scheme.startswith("http") else ""
    return f"{scheme}://{host}:{getattr(node, 'port', node)}{path}"


def source(scheme, node, as_client=None, **more):
    """A source's settings."""
    secret = {"client_secret": key_of(as_client)} if as_client else {}
    return {"uri": uri(scheme, node), "interval_secs": 0.05, **secret, **more}


async def until_error(node, words, **options):
    """Wait until /health/detail names a cause, and return all that it says is wrong."""

    async def named():
        health = await node.health(**options)
        errors = [each["last_error"] or "" for each in health["sources"]] + health["problems"]
        text = " ".join(errors)
        assert words in text
        return text

    return await eventually(named)


async def until_well(node, **options):
    async def well():
        health = await node.health(**options)
        assert health["state"] == "live" and not health["problems"]
        assert not any(each["last_error"] for each in health["sources"])

    await eventually(well)


async def until_status(node, status, key):
    async def answers():
        assert (await node.get("/v1/flags", key=key)).status_code == status

    await eventually(answers)


async def until_presenting(node, identity):
    """Wait until a new connection is shown this certificate."""

    async def presents():
        stream = await trio.open_tcp_stream("127.0.0.1", node.port)
        options = {"server_hostname": "localhost", "https_compatible": True}
        async with trio.SSLStream(stream, node.verify, **options) as stream:
            await stream.do_handshake()
            shown = ssl.DER_cert_to_PEM_cert(stream.getpeercert(binary_form=True))
        assert shown == Path(identity["cert_file"]).read_text()

    await eventually(presents)


class Authority:
    def __init__(self, folder):
        folder.mkdir()
        self.ca, self._folder, self._issued = trustme.CA(), folder, 0
        self.file = str(folder / "ca.pem")
        self.ca.cert_pem.write_to_path(self.file)

    def issue(self, name="localhost", expired=False):
        """`cert_file` and `key_file`, as [tls] and a source take them."""
        when = {"not_after": datetime.datetime(2020, 1, 1)} if expired else {}
        leaf = self.ca.issue_cert(name, **when)
        self._issued += 1
        cert, key = (str(self._folder / f"{self._issued}.{end}") for end in ("crt", "key"))
        leaf.cert_chain_pems[0].write_to_path(cert)
        leaf.private_key_pem.write_to_path(key)
        return {"cert_file": cert, "key_file": key}

    def server(self, name="localhost", **options):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(*self.issue(name, **options).values())
        context.set_alpn_protocols(["http/1.1", "h2"])
        return context

    def trust(self, identity=None):
        context = ssl.create_default_context(cafile=self.file)
        if identity:
            context.load_cert_chain(*identity.values())
        return context

    async def start_node(self, start, *sources, tls=None, **settings):
        """`start` is `nodes.start` or `nodes.spawn`."""
        node = await start(*sources, tls=tls or self.issue(), **settings)
        node.verify = self.trust()
        return node
