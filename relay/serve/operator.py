"""/flags/v1, the operator's API: Vespa's routes, bodies and errors, within the caller's team.

It is stricter than Vespa where a slip would make a kill miss or hit the wrong flag.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any, Self
from urllib.parse import parse_qsl, quote, unquote, urlencode

import trio
from grpclib import GRPCError, Status
from msgspec.structs import replace

from relay.flags.flag import Flag, canonical
from relay.flags.vespa import BadFlagData, FlagData, parse_flag_data, sort_key
from relay.net.errors import printable
from relay.net.http import Request, Response
from relay.serve.peers import PeerService
from relay.serve.routes import GET, JSON, NOT_CACHED, HttpRoute, Route, http_status
from relay.serve.visitor import Visitor
from relay.state.access import Need
from relay.state.clients import Grant, Scope
from relay.state.delivery import MAX_WAIT_SECS, AskReplicas, Delivery, Inquiry
from relay.state.in_force import first_misfit, in_force
from relay.state.node import NodeState
from relay.state.overrides import OperatorStore, StoreUnavailable
from relay.wire.headers import USER
from relay.wire.overrides import ROOT

MAX_DATA_BYTES = 1_000_000  # ZooKeeper drops the connection at a little more.

_PARAMETERS = "flagSetId", "force", "recursive", "reason", "wait"


@dataclass(frozen=True)
class _Asked:
    """A request, taken apart."""

    request: Request
    grant: Grant
    resource: str
    key: str | None
    query: dict[str, str]

    @classmethod
    def of(cls, request: Request, grant: Grant) -> Self:
        resource, _, key = request.path.removeprefix(ROOT).removesuffix("/")[1:].partition("/")
        if "/" in key:
            raise _nothing_there()
        try:
            query = dict(parse_qsl(request.query, keep_blank_values=True, errors="strict"))
            key = unquote(key, errors="strict")
        except UnicodeDecodeError:
            raise _bad("the path or query is not UTF-8") from None
        for name in query.keys() - _PARAMETERS:  # A misspelt flagSetId would widen a forced write.
            raise _bad(f"there is no parameter {name!r}; there are {', '.join(_PARAMETERS)}")
        return cls(request, grant, resource, key or None, query)

    @property
    def force(self) -> bool:
        return self.query.get("force") == "true"

    @property
    def flag_set(self) -> str | None:
        return self.query.get("flagSetId")

    @property
    def author(self) -> str:
        user = printable(unquote(self.request.headers.get(USER, "")), 100)
        return f"{self.grant.client_id} ({user})" if user else str(self.grant.client_id)

    def url(self, path: str) -> str:
        scheme = "https" if self.request.peer.tls else "http"
        return f"{scheme}://{self.request.headers.get('host', 'localhost')}{ROOT}/{path}"

    def scope(self, flag_set: str | None) -> Scope:
        """What the caller sees, narrowed to a set if it named one."""
        if flag_set is None:
            return self.grant.scope
        if not self.grant.scope.sees(flag_set):
            raise GRPCError(Status.PERMISSION_DENIED, f"flag set {flag_set!r} is not your team's")
        return Scope(frozenset([flag_set]))


class OperatorApi:
    def __init__(
        self,
        state: NodeState,
        store: OperatorStore,
        emergency_file: Path,
        this_replica: PeerService,
        ask_replicas: AskReplicas,
    ) -> None:
        self._state, self._store, self._emergency_file = state, store, emergency_file
        self._this_replica, self._ask_replicas = this_replica, ask_replicas
        self._overrides = state.store.overrides

    def routes(self) -> list[Route]:
        methods = *GET, "PUT", "DELETE"
        return [
            HttpRoute(
                ROOT,
                methods,
                Need.WRITE,
                self._serve,
                below=True,
                needs_flags=False,
                refuse=_refuse,
            )
        ]

    async def _serve(self, request: Request, visitor: Visitor) -> Response:
        asked = _Asked.of(request, visitor.grant)
        match request.method, asked.resource, asked.key:
            case "PUT", "data", str(key):
                await self._put(asked, key)
                return _json(200, b"")
            case "DELETE", "data", str(key):
                await self._delete(asked, key)
                return _json(200, b"")
            case "GET" | "HEAD", _, _:
                return _json(200, canonical(await self._get(asked)))
            case _, "" | "data" | "defined" | "effective" | "delivery", _:
                error = GRPCError(Status.UNIMPLEMENTED, f"this path does not take {request.method}")
                response = _refuse(request, error)
                response.headers = (*response.headers, ("Allow", ", ".join(GET)))
                return response
        raise _nothing_there()

    async def _get(self, asked: _Asked) -> object:
        scope = asked.scope(asked.flag_set)
        match asked.resource, asked.key:
            case "", None:
                return {name: {"url": asked.url(name)} for name in ("data", "defined")}
            case "data", None:
                keys = self._overrides.keys()
                found = [data for key in keys for data in self._stored(scope, key)]
                found.sort(key=lambda data: sort_key(data.override_id))
                if asked.query.get("recursive") == "true":
                    return {"flags": [_as_shown(data) for data in found]}
                return {"flags": [{"id": d.id, "url": asked.url(_path_of(d))} for d in found]}
            case "data", str(key):
                wanted = self._identify(asked, key, asked.flag_set)
                for data in self._stored(scope, key):
                    if data.flag_set_id in (None, *wanted):
                        return _as_shown(data)
                raise GRPCError(Status.NOT_FOUND, f"Flag {key!r} has no data")
            case "defined", None:
                keys = self._state.store.flags.keys_in(scope.flag_sets)
                return {key: _definition(self._defined(scope, key)[-1]) for key in keys}
            case "defined", str(key):
                self._identify(asked, key, asked.flag_set)
                if flags := self._defined(scope, key):
                    return _definition(flags[-1])
                raise GRPCError(Status.NOT_FOUND, f"Flag {key!r} is not defined")
            case "effective", key:
                keys = [key] if key else sorted(self._overrides.keys())
                layers = [e for key in keys for e in in_force(self._state.store, scope, key)]
                return {"overrides": layers, "emergencyFile": str(self._emergency_file)}
            case "delivery", str(key):
                return {"replicas": await self._delivery(asked, scope, key)}
        raise _nothing_there()

    async def _put(self, asked: _Asked, key: str) -> None:
        try:
            data = parse_flag_data(asked.request.body)
        except BadFlagData as error:
            raise _bad(f"Failed to deserialize request data: {error}") from None
        if data.id != key:
            raise _bad(f"the body's id {data.id!r} is not the path's {key!r}")
        named = {data.flag_set_id, asked.flag_set} - {None}
        if len(named) > 1:
            raise _bad("the body and the query name different flag sets")
        flag_set, *aliases = self._identify(asked, key, next(iter(named), None))
        data = replace(data, flag_set_id=flag_set, reason=data.reason or asked.query.get("reason"))
        if problem := first_misfit(self._state.store, data):
            raise _bad(problem)
        if data.expires_at and data.expires_at.timestamp() <= self._overrides.clock():
            raise _bad("expiresAt has passed, by this node's clock")
        if len(canonical(data)) > MAX_DATA_BYTES:
            raise GRPCError(Status.RESOURCE_EXHAUSTED, f"the data is over {MAX_DATA_BYTES} bytes")
        await self._write(asked, flag_set, key, data)
        for alias in aliases:
            if self._is_live(alias, key):
                await self._write(asked, alias, key, None)

    async def _delete(self, asked: _Asked, key: str) -> None:
        sets = self._identify(asked, key, asked.flag_set)
        # With no record of it, this node cannot tell in which form its children hold it.
        for flag_set in [each for each in sets if self._is_live(each, key)] or sets:
            await self._write(asked, flag_set, key, None)

    async def _write(
        self, asked: _Asked, flag_set: str | None, key: str, data: FlagData | None
    ) -> None:
        reason = data.reason if data else asked.query.get("reason")
        try:
            await self._store.write((flag_set, key), data, author=asked.author, reason=reason)
        except StoreUnavailable as error:
            raise GRPCError(
                Status.UNAVAILABLE,
                f"{error}. The emergency file, flag.db, still works: on each replica, edit "
                f"{self._emergency_file} or run the command again with --emergency",
            ) from None

    async def _delivery(self, asked: _Asked, scope: Scope, key: str) -> list[Delivery]:
        wait = asked.query.get("wait", "0")
        if not re.fullmatch(r"[0-9]+(\.[0-9]+)?", wait) or float(wait) > MAX_WAIT_SECS:
            raise _bad(f"wait is a number of seconds, up to {MAX_WAIT_SECS}")
        stamps = [
            (record.flag_set, record.stamp)
            for record in self._overrides.stored.with_key(key)
            if record.flag_set is None or scope.sees(record.flag_set)
        ]
        inquiry = Inquiry(key, stamps, scope.flag_sets, asked.grant.teams, float(wait))
        others: list[Delivery] = []

        async def ask_the_others() -> None:
            others.extend(await self._ask_replicas(inquiry))

        async with trio.open_nursery() as nursery:
            nursery.start_soon(ask_the_others)
            own = await self._this_replica.delivery(inquiry)
        whole = {canonical(entry.redacted()): entry for entry in own.in_force}
        for other in others:
            other.in_force = [whole.get(canonical(entry), entry) for entry in other.in_force]
        distinct = {other.id or other.name: other for other in others if other.id != own.id}
        return [own, *sorted(distinct.values(), key=lambda other: other.name)]

    def _identify(self, asked: _Asked, key: str, named: str | None) -> list[str | None]:
        """The set that the caller means, and any other under which the same override may lie."""
        scope = asked.scope(named)
        sets: list[str | None] = [flag.flag_set for flag in self._defined(scope, key)]
        if not sets and not asked.force:
            if not self._state.store.loaded.value:
                raise GRPCError(Status.UNAVAILABLE, "this node has no flags yet; use ?force=true")
            raise _bad(f"There is no flag {key!r}; use ?force=true to override")
        if named is not None:
            return [named]
        sets = sets or [
            d.flag_set_id for d in self._stored(scope, key) if d.flag_set_id is not None
        ]
        if scope.flag_sets is not None:
            sets = sets or [*sorted(scope.flag_sets)]
            if len(sets) == 1:
                return sets
        elif len(sets) == 1:
            return [None, ""] if sets == [""] and self._store.plain_ids else [*sets, None]
        elif asked.force:
            return [None]
        choice = ", ".join(map(repr, sets))
        raise GRPCError(Status.ABORTED, f"say which flagSetId you mean for {key!r}: {choice}")

    def _defined(self, scope: Scope, key: str) -> list[Flag]:
        by_set = self._state.store.flags.with_key(key)
        return [by_set[flag_set] for flag_set in sorted(by_set) if scope.sees(flag_set)]

    def _stored(self, scope: Scope, key: str) -> list[FlagData]:
        return [e.data for e in in_force(self._state.store, scope, key) if e.layer == "store"]

    def _is_live(self, flag_set: str | None, key: str) -> bool:
        return self._overrides.live(self._overrides.stored.get((flag_set, key))) is not None


def _definition(flag: Flag) -> dict[str, Any]:
    definition = flag.definition()
    return {
        "description": str(definition.get("metadata", {}).get("description", "")),
        "modification-effect": "Takes effect at once, in every subscriber",
        "owners": [],
        "dimensions": sorted(set(_attributes_read(definition.get("targeting")))),
        "flagSetId": flag.flag_set,
        "variants": definition["variants"],
    }


def _attributes_read(rule: Any) -> Iterator[str]:
    match rule:
        case {"var": str(name)} | {"var": [str(name), *_]} if name:
            yield name
        case dict() | list():
            for part in rule.values() if isinstance(rule, dict) else rule:
                yield from _attributes_read(part)


def _as_shown(data: FlagData) -> FlagData:
    """Where flags are in no set, the data reads back exactly as Vespa's would."""
    return replace(data, flag_set_id=data.flag_set_id or None)


def _path_of(data: FlagData) -> str:
    query = f"?{urlencode({'flagSetId': data.flag_set_id})}" if data.flag_set_id else ""
    return f"data/{quote(data.id, safe='')}{query}"


def _json(status: int, body: bytes) -> Response:
    return Response(status, (JSON, NOT_CACHED, ("X-Content-Type-Options", "nosniff")), body)


def _refuse(request: Request, error: GRPCError) -> Response:
    status = HTTPStatus(http_status(error))
    return _json(status.value, canonical({"error-code": status.name, "message": error.message}))


def _bad(message: str) -> GRPCError:
    return GRPCError(Status.INVALID_ARGUMENT, message)


def _nothing_there() -> GRPCError:
    return GRPCError(Status.NOT_FOUND, "nothing is served at this path")
