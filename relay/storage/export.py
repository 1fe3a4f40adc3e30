"""Signed exports: a node's flags and clients, for a node with an empty disk to start from."""

import base64
import time
from typing import Annotated, NamedTuple

import msgspec
import trio
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from relay.config.trusted_keys import TrustedKeys, key_id
from relay.flags.flag import Flag
from relay.flags.selector import Selector
from relay.net.errors import printable
from relay.state.clients import Client
from relay.state.source import Source
from relay.storage import fgs
from relay.storage.fgs import BadFile, Contents

MAX_BYTES = 64 << 20


class _Header(fgs.Header, kw_only=True):
    team: str | None
    generated_at: Annotated[float, msgspec.Meta(gt=0, lt=1e11)]


class Export(NamedTuple):
    signed_by: str
    team: str | None
    """None for every team."""
    generated_at: float
    """When its flags were last known current, as Unix time."""
    header: fgs.Header
    flags: list[Flag]
    clients: tuple[Client, ...]

    def narrowed(self, reader: Client | None, selector: Selector) -> Export:
        """What a stream would have given that client."""
        export = self
        if reader and reader.team is not None and self.team is None:
            export = self._replace(
                team=reader.team,
                flags=[flag for flag in self.flags if flag.flag_set in (reader.flag_sets or ())],
                clients=tuple(client for client in self.clients if client.team == reader.team),
            )
        flags = [
            flag
            for flag in export.flags
            if selector.flag_set in (None, flag.flag_set) and selector.source in (None, flag.source)
        ]
        return export._replace(flags=flags)

    def contents(self) -> Contents:
        """Its clients count as out of reach from now on."""
        now = trio.current_time()
        clients = (msgspec.structs.replace(each, unreachable_since=now) for each in self.clients)
        return Contents(self.header, {flag.id: flag for flag in self.flags}, tuple(clients))


async def write_export(source: Source, key: Ed25519PrivateKey) -> bytes:
    """Raises BadFile for one that no node would take."""
    if source.freshness is None or not source.flags:
        raise BadFile("it has no flags")
    generated_at = time.time() - source.freshness.age(trio.current_time())
    header = _Header.of(source, team=_team_of(source), generated_at=generated_at)
    flags = sorted((flag.id, flag) for flag in source.flags.flags())
    data = sign(b"".join(await fgs.encode(header, flags)), key)
    if len(data) > MAX_BYTES:
        raise BadFile(f"it comes to {len(data)} bytes, and the limit is {MAX_BYTES}")
    return data


def sign(payload: bytes, key: Ed25519PrivateKey) -> bytes:
    signature = base64.b64encode(key.sign(fgs.label("export") + payload)).decode()
    seal = f"{key_id(key.public_key().public_bytes_raw())}:{signature}"
    return fgs.first_line("export", seal) + payload


async def read_export(data: bytes, trusted: TrustedKeys) -> Export:
    """Raises BadFile. Nothing below the first line is parsed until the signature has held."""
    signed_by, payload = await trio.to_thread.run_sync(_verify, data, trusted)
    try:
        header = fgs.decode_header(payload, _Header)
    except BadFile as error:
        raise BadFile(f"it does not name a team and a generation time, or {error}") from None
    flags = [flag for flag in (await fgs.decode_flags(payload)).values() if flag]
    clients = header.read_clients(trio.current_time())
    return Export(signed_by, header.team, header.generated_at, header, flags, clients)


def _verify(data: bytes, trusted: TrustedKeys) -> tuple[str, bytes]:
    seal, payload = fgs.split("export", data)
    signed_by, _, signature = seal.partition(":")
    if signed_by not in trusted:
        raise BadFile(f"it is signed by {printable(signed_by, 16)}, which is not in trusted_keys")
    try:
        Ed25519PublicKey.from_public_bytes(trusted[signed_by]).verify(
            base64.b64decode(signature, validate=True), fgs.label("export") + payload
        )
    except InvalidSignature, ValueError:
        raise BadFile("its signature does not match: it is damaged or altered") from None
    return signed_by, payload


def _team_of(source: Source) -> str | None:
    """A reader in a team is sent that team's clients and flags, and no others."""
    match list({(client.team, client.flag_sets) for client in source.clients}):
        case [(str(team), frozenset(sets))] if all(name in sets for name, _ in source.flags):
            return team
    return None
