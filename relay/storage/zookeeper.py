"""The operator store in ZooKeeper, in Vespa's layout, with a copy on disk for when it is away.

`/flags/v1/<id>` holds the flag data of an override of every set, and `/flags/v1/<id>@<set>` that
of one set. A clear also leaves an empty node of the same name under `/flags/relay-cleared`, so
that a replica which never saw the override can still pass the clear on to its children.

kazoo calls back on its own threads. They only name what is stale; all else happens in trio.
"""

import logging
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import trio
from kazoo.client import KazooClient, KazooState
from kazoo.exceptions import KazooException, NodeExistsError, NoNodeError
from kazoo.handlers.threading import KazooTimeoutError
from msgspec.structs import replace

from relay.flags.flag import canonical
from relay.flags.records import Record
from relay.flags.vespa import BadFlagData, FlagData, OverrideId, parse_flag_data
from relay.state.overrides import Overrides, StoreUnavailable
from relay.state.problems import Problems
from relay.storage.audit import AuditLog
from relay.storage.journal import Journal

log = logging.getLogger(__name__)

DATA = "/flags/v1"
CLEARED = "/flags/relay-cleared"

_TIMEOUT_SECS = 3.0  # Someone is waiting, and flag.db is the way round a slow ZooKeeper.
_RETRY_SECS = 1.0  # Far below the session's timeout, so that a short outage keeps the session.
_FAILURES = KazooException, KazooTimeoutError


class _Seen(NamedTuple):
    """What ZooKeeper holds under one name."""

    name: str
    json: bytes | None
    stamp: int
    """Of the data if there is any, else of the clear, else 0."""


class ZooKeeperStore:
    plain_ids = True

    def __init__(
        self, hosts: str, state_dir: Path, overrides: Overrides, audit: AuditLog, problems: Problems
    ) -> None:
        self._problems = problems
        self._overrides = overrides
        self._audit = audit
        self._copy = Journal(
            state_dir / "overrides-zookeeper.log", overrides.stored, Record, problems
        )
        self._copy.load_copy()
        # kazoo logs every attempt to connect. This store logs each change of state.
        quiet = log.getChild("kazoo")
        quiet.setLevel(logging.CRITICAL)
        retry = {"max_tries": -1, "max_delay": _RETRY_SECS}
        self._client = KazooClient(hosts, connection_retry=retry, logger=quiet)
        self._token = trio.lowlevel.current_trio_token()
        self._turn = trio.Lock()
        self._stale: set[str] = set()
        self._went_stale = trio.Event()
        self._listed: dict[str, set[str]] = {}
        self._founded = 0
        self._first_read = trio.Event()
        self._refused: dict[str, str] = {}

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Follow ZooKeeper until cancelled. Started once it is read, or has had its chance."""
        has_copy = any(self._overrides.stored)
        self._client.add_listener(self._from_kazoo)
        self._client.start_async()
        try:
            async with trio.open_nursery() as nursery:
                await nursery.start(self._copy.keep)
                nursery.start_soon(self._follow)
                with trio.move_on_after(_RETRY_SECS if has_copy else _TIMEOUT_SECS):
                    await self._first_read.wait()
                if not self._first_read.is_set():
                    self._report("is unreachable")
                task_status.started()
        finally:
            with trio.move_on_after(_RETRY_SECS, shield=True):
                await trio.to_thread.run_sync(self._close, abandon_on_cancel=True)

    async def write(
        self, override_id: OverrideId, data: FlagData | None, *, author: str, reason: str | None
    ) -> None:
        async with self._turn:
            # kazoo would queue the request, and carry it out long after its refusal.
            if not self._client.connected:
                raise StoreUnavailable("ZooKeeper is unreachable")
            before = self._overrides.live(self._overrides.stored.get(override_id))
            try:
                seen = await trio.to_thread.run_sync(self._put, _name_of(override_id), data)
            except _FAILURES as error:
                raise StoreUnavailable(
                    f"ZooKeeper did not confirm the write ({type(error).__name__})"
                ) from error
            records = self._merge(seen, author)
            await self._audit.add(
                "store", override_id, before=before, after=data, author=author, reason=reason
            )
            with suppress(OSError):  # It is safe in ZooKeeper, and the copy reports its trouble.
                await self._copy.save(records)

    def _from_kazoo(self, news: Any) -> None:
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self._notice, news)

    def _notice(self, news: Any) -> None:
        if news == KazooState.CONNECTED:
            self._distrust_all()
        elif isinstance(news, str):
            self._report("is unreachable")
            # An ensemble that was rebuilt turns away, for ever, a client that has seen more than
            # it has. That check guards against a lagging server, and so does `_list`'s sync.
            self._client.last_zxid = 0
        elif news.path:
            self._stale.add(news.path)
            self._went_stale.set()

    def _distrust_all(self) -> None:
        self._listed = {}
        self._went_stale.set()

    def _report(self, trouble: str) -> None:
        outcome = "its last known overrides stay in force"
        self._problems.report("ZooKeeper", "unreachable", f"it {trouble}", outcome=outcome)

    async def _follow(self) -> None:
        while True:
            await self._went_stale.wait()
            self._went_stale = trio.Event()
            if not self._client.connected:
                continue
            try:
                async with self._turn:
                    await self._catch_up()
            except _FAILURES as error:
                if self._client.connected:
                    self._report(f"cannot be read ({type(error).__name__})")
                await trio.sleep(_RETRY_SECS)
                self._distrust_all()
            else:
                if self._problems.clear("ZooKeeper"):
                    log.info("ZooKeeper is back")
                self._first_read.set()

    async def _catch_up(self) -> None:
        stale, self._stale = self._stale, set()
        listed = self._listed  # A reconnection replaces it, and so is not forgotten.
        names = {path.rpartition("/")[2] for path in stale - {DATA, CLEARED}}
        if not listed:
            names |= {_name_of(record.id) for record in self._overrides.stored}
        for folder in DATA, CLEARED:
            if folder in stale or folder not in listed:
                children = await trio.to_thread.run_sync(self._list, folder, abandon_on_cancel=True)
                names |= children ^ listed.get(folder, set())
                listed[folder] = children
        seen = await trio.to_thread.run_sync(self._read, names, abandon_on_cancel=True)
        self._merge(seen, "ZooKeeper")

    def _merge(self, all_seen: list[_Seen], author: str) -> list[Record]:
        records = []
        for seen in all_seen:
            self._refused.pop(seen.name, None)
            try:
                if record := self._news_in(seen, author):
                    records.append(record)
            except BadFlagData as error:
                self._refused[seen.name] = f"{f'{DATA}/{seen.name}'!r}: {error}"
        if self._refused:
            causes, outcome = "; ".join(self._refused.values()), "the last good data stays in force"
            self._problems.report("ZooKeeper's data", "refused", causes, outcome=outcome)
        else:
            self._problems.clear("ZooKeeper's data")
        self._overrides.stored.merge(records)
        return records

    def _news_in(self, seen: _Seen, author: str) -> Record | None:
        flag_set, key = override_id = _id_of(seen.name)
        data = None if seen.json is None else _parse(seen.name, seen.json)
        held = self._overrides.stored.get(override_id) or Record(key, flag_set)
        if seen.stamp > held.stamp:
            return held.followed_by(seen.stamp, data, author)
        if data == held.data:
            return None
        if data:  # Written within a millisecond of the last, or under a leader with a slow clock.
            return held.followed_by(held.stamp + 1, data, author)
        if self._founded > held.stamp and not seen.stamp:
            return None  # This ZooKeeper never had it. A lost disk is not a clear.
        return held.followed_by(self._overrides.next_stamp(key), None, author)

    # What follows blocks, and runs in a thread.

    def _list(self, folder: str) -> set[str]:
        self._client.ensure_path_async(folder).get(timeout=_TIMEOUT_SECS)
        self._client.sync_async(folder).get(timeout=_TIMEOUT_SECS)
        listing = self._client.get_children_async(folder, self._from_kazoo, include_data=True)
        children, stat = listing.get(timeout=_TIMEOUT_SECS)
        if folder == DATA:
            self._founded = stat.ctime * 1000
        return set(children)

    def _read(self, names: Collection[str]) -> list[_Seen]:
        asked = [
            (
                name,
                self._client.get_async(f"{DATA}/{name}", self._from_kazoo),
                self._client.exists_async(f"{CLEARED}/{name}", self._from_kazoo),
            )
            for name in names
        ]
        seen = []
        for name, data, clear in asked:
            try:
                json, stat = data.get(timeout=_TIMEOUT_SECS)
                seen.append(_Seen(name, json or b"", stat.mtime * 1000))
            except NoNodeError:
                stat = clear.get(timeout=_TIMEOUT_SECS)
                seen.append(_Seen(name, None, stat.mtime * 1000 if stat else 0))
        return seen

    def _put(self, name: str, data: FlagData | None) -> list[_Seen]:
        path, json = (f"{DATA}/{name}", canonical(data)) if data else (f"{CLEARED}/{name}", b"")
        try:
            self._client.create_async(path, json, makepath=True).get(timeout=_TIMEOUT_SECS)
        except NodeExistsError:
            self._client.set_async(path, json).get(timeout=_TIMEOUT_SECS)
        if not data:
            with suppress(NoNodeError):
                self._client.delete_async(f"{DATA}/{name}").get(timeout=_TIMEOUT_SECS)
        return self._read([name])

    def _close(self) -> None:
        self._client.remove_listener(self._from_kazoo)
        self._client.stop()
        self._client.close()


def _name_of(override_id: OverrideId) -> str:
    flag_set, key = override_id
    name = quote(key, safe="") if key.strip(".") else "%2E" * len(key)
    return name if flag_set is None else f"{name}@{quote(flag_set, safe='')}"


def _id_of(name: str) -> OverrideId:
    key, at, flag_set = name.partition("@")
    return unquote(flag_set) if at else None, unquote(key)


def _parse(name: str, json: bytes) -> FlagData:
    data = parse_flag_data(json)
    if data.flag_set_id is None:
        data = replace(data, flag_set_id=_id_of(name)[0])
    if (due := _name_of(data.override_id)) != name:
        raise BadFlagData(f"its data belongs in a node named {due!r}")
    return data
