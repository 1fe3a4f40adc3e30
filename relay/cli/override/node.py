"""The node that a command is for: where it is, and its operator API."""

import getpass
import os
import time
from argparse import Namespace
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import quote

import httpx
import msgspec

from relay.cli import Failure
from relay.cli.remote import Remote, complaint
from relay.flags.flag import canonical
from relay.flags.vespa import FlagData
from relay.state.delivery import Delivery, InForce
from relay.wire.headers import USER
from relay.wire.overrides import ROOT

_LEAST_SKEW_SECS = 2  # A Date header counts whole seconds.


class Effective(msgspec.Struct, rename="camel"):
    overrides: list[InForce]
    emergency_file: str


class _Deliveries(msgspec.Struct):
    replicas: list[Delivery]


class _Definition(msgspec.Struct):
    variants: dict[str, Any]


class Node:
    def __init__(self, arguments: Namespace) -> None:
        self._remote = Remote(arguments, operator=True)
        self.emergency_file = self._remote.target.emergency_file
        self.state_dir = self._remote.target.state_dir
        self.flag_set: str | None = arguments.flag_set
        self._skew = 0.0

    def now(self) -> float:
        """By the node's clock, once it has answered anything."""
        return time.time() + (self._skew if abs(self._skew) > _LEAST_SKEW_SECS else 0)

    def variants(self, key: str, *, force: bool) -> dict[str, Any] | None:
        response = self._request("GET", "defined", key, force=force)
        # Vespa's API has two ways to say so, with `force` and without.
        if response.status_code == 404 or complaint(response).startswith("There is no flag"):
            return None
        return self._read(response, _Definition).variants

    def keys(self) -> list[str]:
        return list(self._read(self._request("GET", "defined", ""), dict[str, _Definition]))

    def effective(self, key: str = "") -> Effective:
        return self._read(self._request("GET", "effective", key), Effective)

    def put(self, data: FlagData, *, force: bool) -> None:
        _check(self._request("PUT", "data", data.id, canonical(data), force=force))

    def delete(self, key: str, *, force: bool, reason: str | None) -> None:
        _check(self._request("DELETE", "data", key, force=force, reason=reason))

    def delivery(self, key: str, wait_secs: float) -> list[Delivery]:
        """This replica's answer, then the others'."""
        response = self._request("GET", "delivery", key, wait=f"{wait_secs:f}")
        return self._read(response, _Deliveries).replicas

    def _read[T](self, response: httpx.Response, shape: type[T]) -> T:
        _check(response)
        self._remote.json_of(response, shape)
        return msgspec.json.decode(response.content, type=shape)

    def _request(
        self, method: str, resource: str, key: str, body: bytes | None = None, **query: Any
    ) -> httpx.Response:
        # Dots too, since a client would take a key of ".." for a step up the path.
        path = f"{ROOT}/{resource}/{quote(key, safe='').replace('.', '%2E')}"
        query["flagSetId"] = self.flag_set
        params = {name: value for name, value in query.items() if value not in (None, False)}
        headers = {}
        with suppress(OSError):
            headers[USER] = quote(os.environ.get("SUDO_USER") or getpass.getuser())
        response = self._remote.request(method, path, params=params, content=body, headers=headers)
        with suppress(ValueError):
            date = parsedate_to_datetime(response.headers.get("date", ""))
            self._skew = date.timestamp() - time.time()
        return response


def _check(response: httpx.Response) -> None:
    if not response.is_success:
        cause = complaint(response)
        raise Failure(cause.replace("?force=true", "--force").replace("flagSetId", "--flag-set"))
