"""The node that a command is for: where it is, and its operator API."""

import getpass
import os
import time
from argparse import Namespace
from contextlib import suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx
import msgspec

from relay.cli import Failure
from relay.cli.remote import Remote, complaint
from relay.config.load import load_settings
from relay.flags.flag import canonical
from relay.flags.vespa import FlagData
from relay.serve.operator import ROOT, USER_HEADER
from relay.state.delivery import Delivery, InForce
from relay.storage.folder import default_state_dir
from relay.storage.overrides import EMERGENCY_FILE, URL_FILE
from relay.watch import read_file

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
        settings = load_settings(arguments.config, os.environ)
        if arguments.config or not arguments.url:
            arguments.state_dir = (
                arguments.state_dir or settings.state_dir or default_state_dir(settings.sync_port)
            )
        if not arguments.url:
            noted = read_file(arguments.state_dir / URL_FILE)
            usual = f"127.0.0.1:{settings.sync_port}"
            arguments.url = noted.decode().strip() if isinstance(noted, bytes) else usual
        self._remote = Remote(arguments, operator=True)
        self._named_file = settings.overrides.file
        self.flag_set: str | None = arguments.flag_set
        self._skew = 0.0

    @property
    def emergency_file(self) -> Path:
        return self._named_file or self._remote.state_dir / EMERGENCY_FILE

    def now(self) -> float:
        """By the node's clock, once it has answered anything."""
        return time.time() + (self._skew if abs(self._skew) > _LEAST_SKEW_SECS else 0)

    def variants(self, key: str, *, force: bool) -> dict[str, Any] | None:
        response = self._request("GET", "defined", key, force=force)
        return None if response.status_code == 404 else _read(response, _Definition).variants

    def effective(self, key: str = "") -> Effective:
        return _read(self._request("GET", "effective", key), Effective)

    def put(self, data: FlagData, *, force: bool) -> None:
        _check(self._request("PUT", "data", data.id, canonical(data), force=force))

    def delete(self, key: str, *, force: bool, reason: str | None) -> None:
        _check(self._request("DELETE", "data", key, force=force, reason=reason))

    def delivery(self, key: str, wait_secs: float) -> list[Delivery]:
        """This replica's answer, then the others'."""
        response = self._request("GET", "delivery", key, wait=f"{wait_secs:f}")
        return _read(response, _Deliveries).replicas

    def _request(
        self, method: str, resource: str, key: str, body: bytes | None = None, **query: Any
    ) -> httpx.Response:
        # Dots too, since a client would take a key of ".." for a step up the path.
        path = f"{ROOT}/{resource}/{quote(key, safe='').replace('.', '%2E')}"
        query["flagSetId"] = self.flag_set
        params = {name: value for name, value in query.items() if value not in (None, False)}
        headers = {}
        with suppress(OSError):
            headers[USER_HEADER] = quote(os.environ.get("SUDO_USER") or getpass.getuser())
        response = self._remote.request(method, path, params=params, content=body, headers=headers)
        with suppress(ValueError):
            date = parsedate_to_datetime(response.headers.get("date", ""))
            self._skew = date.timestamp() - time.time()
        return response


def _check(response: httpx.Response) -> None:
    if not response.is_success:
        cause = complaint(response)
        raise Failure(cause.replace("?force=true", "--force").replace("flagSetId", "--flag-set"))


def _read[T](response: httpx.Response, shape: type[T]) -> T:
    _check(response)
    try:
        return msgspec.json.decode(response.content, type=shape)
    except ValueError as error:
        raise Failure(f"the answer is not a relay node's: {error}") from None
