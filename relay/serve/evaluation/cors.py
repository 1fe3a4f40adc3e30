"""Which other origins' pages may read evaluations. By default, none."""

import re
from collections.abc import Sequence

from grpclib import GRPCError, Status

from relay.config.errors import BadSetting
from relay.net.http import Request, Response
from relay.serve.routes import OpenHttpRoute
from relay.wire.headers import AGE, SOURCE

type Fields = tuple[tuple[str, str], ...]

PREFLIGHT_SECS = 7200  # The longest that Chromium remembers one.

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/\s*?#@]+")
_DEFAULT_PORT = re.compile(r"^(http://.*):80$|^(https://.*):443$")
_VARY = ("Vary", "Origin")
_EXPOSED = ("Access-Control-Expose-Headers", f"ETag, {SOURCE}, {AGE}")


class Cors:
    def __init__(self, origins: Sequence[str]) -> None:
        self._origins = frozenset(map(_as_browsers_send, origins))

    def headers(self, request: Request) -> Fields:
        if not self._origins:
            return ()
        if not self._allows(origin := request.headers.get("origin", "")):
            return (_VARY,)
        return _VARY, ("Access-Control-Allow-Origin", origin), _EXPOSED

    def preflight_route(self, path: str, *, below: bool = False) -> OpenHttpRoute:
        return OpenHttpRoute(path, ["OPTIONS"], self._preflight, below=below)

    async def _preflight(self, request: Request) -> Response:
        if not self._allows(request.headers.get("origin", "")):
            raise GRPCError(Status.PERMISSION_DENIED, "this origin is not in cors_origins")
        wanted = request.headers.get("access-control-request-headers", "")
        return Response(
            204,
            (
                *self.headers(request),
                ("Access-Control-Allow-Methods", "GET, POST"),
                ("Access-Control-Allow-Headers", wanted),
                ("Access-Control-Max-Age", str(PREFLIGHT_SECS)),
            ),
        )

    def _allows(self, origin: str) -> bool:
        return bool(origin) and (origin in self._origins or "*" in self._origins)


def _as_browsers_send(given: str) -> str:
    origin = given.lower().removesuffix("/")
    if not _ORIGIN.fullmatch(origin):
        raise BadSetting(f"cors_origins: {given!r} is not an origin like https://app.example.com")
    return _DEFAULT_PORT.sub(r"\1\2", origin)
