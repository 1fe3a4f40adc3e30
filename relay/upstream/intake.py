"""What to believe of a source's links. All the guards are here, for every transport.

- One link feeds the source. A better one takes over once it has stayed up.
- Old never replaces new: a link whose flags differ from ours and are older waits.
- A refused flag keeps its last good version.
- A restarted backend may not have loaded everything yet, so for a while after connecting, the
  flags of a source that has not appeared are kept.

Whenever what we serve is not what the link says, the age grows.
"""

import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import msgspec
import trio

from relay.config.settings import Settings
from relay.flags.flag import Changes, Flag, FlagId, digest
from relay.flags.names import source_hash
from relay.signals import Signal
from relay.state.clients import Client, newest_clients
from relay.state.freshness import Freshness
from relay.state.node import NodeState
from relay.state.source import Source
from relay.upstream.link import Link

log = logging.getLogger(__name__)


class Intake:
    def __init__(
        self, state: NodeState, source: Source, settings: Settings, grace_secs: float
    ) -> None:
        self.source = source
        self.feeder: Link | None = None
        self.has_delivered = False
        """Whether any link has fed the source since the node started."""
        self.changed = Signal()
        self.on_changes: Callable[[Changes], None] = lambda changes: None
        self._state = state
        self._settings = settings
        self._grace_secs = grace_secs
        self._grace_ends = 0.0
        self._links: list[Link] = []
        """The best first."""
        self._probe_due: dict[Link, float] = {}
        """For each link, when the first heartbeat that it has not answered is due."""
        self._authority: Link | None = None
        """The link that the clients come from."""
        self._clients_before: tuple[Client, ...] = ()
        """Those that we held when it took over."""
        self._kept: set[FlagId] = set()
        """Flags that we serve although the feeder has no good version of them."""
        state.on_settling.append(self.review)  # An empty set is believed from then on.

    @contextmanager
    def open_link(self, rank: int, name: str) -> Iterator[Link]:
        link = Link(rank, name, self._settings.max_document_bytes, self._state.meters)
        self._links = sorted([*self._links, link], key=lambda each: each.rank)
        self._probe_due[link] = trio.current_time() + self._settings.heartbeat_secs
        try:
            yield link
        finally:
            self._close(link)

    def is_connected_at(self, rank: int) -> bool:
        return any(link.rank <= rank and self._is_connected(link) for link in self._links)

    def _is_connected(self, link: Link) -> bool:
        """It feeds the source, or has begun to send a snapshot that we expect to accept."""
        if link is self.feeder:
            return True
        arriving = link.whole_at is None and link.freshness is not None and not link.unreadable
        return arriving and self.feeder is None and not self._is_older(link)

    def expect_a_restart(self, link: Link) -> None:
        """A polled link has had to connect again."""
        if link is self.feeder and not self._kept:
            link.appeared = frozenset()
            self._grace_ends = trio.current_time() + self._grace_secs

    def confirm(self, link: Link, asked_at: float) -> None:
        """A stream has answered, so all that was sent before it was asked has arrived."""
        self._probe_due[link] = asked_at + self._settings.heartbeat_secs
        self.review()

    def mistrust(self, link: Link) -> None:
        """The link may have missed changes, so count its age from its last proof of life."""
        if link is self.feeder and (theirs := self._freshness_of(link)):
            self._cut_off(theirs.proven_at)

    def review(self) -> None:
        """Bring the source into line with its links."""
        source = self.source
        best = next((link for link in self._links if self._may_feed(link)), None)
        if best is not self.feeder:
            self._hand_over(best)
        changes = self._take_flags(best) if best else {}
        self._take_clients()
        path = frozenset[str]().union(*(link.lineage.path for link in self._links))
        source.lineage = msgspec.structs.replace(source.lineage, path=path)
        source.connected_to = next(
            (link.name for link in self._links if self._is_connected(link)), None
        )
        self._state.store.commit(source, changes)
        self.on_changes(changes)
        for link in self._links:
            self._explain(link)
        self.changed.fire()

    async def review_on_time(self) -> None:
        """Some guards end by the clock, with no message to prompt a review."""
        while True:
            now = trio.current_time()
            ends = [self._grace_ends] if self._kept else []
            ends += [self._settles_at(link) for link in self._links if link is not self.feeder]
            ends += [due + self._settings.answer_secs for due in self._probe_due.values()]
            next_end = min((end for end in ends if end > now), default=math.inf)
            with trio.move_on_at(next_end) as timer:
                await self.changed.wait()
            if timer.cancelled_caught:
                self.review()

    def report(self, rank: int, kind: str, message: str) -> None:
        held = self.source.freshness
        outcome = "no flags yet"
        if held is not None:
            age = held.whole_age(trio.current_time())
            outcome = f"still serving {len(self.source.flags)} flags, {age} s old"
        self._state.problems.report(self.source.subjects[rank], kind, message, outcome=outcome)

    def _may_feed(self, link: Link) -> bool:
        if link.whole_at is None:
            return False
        if link is self.feeder:
            if not (link.polled and (link.dirty or self._kept)):
                return True
        elif self.feeder is not None:
            settled = trio.current_time() >= self._settles_at(link)
            return link.rank < self.feeder.rank and settled and not self._is_older(link)
        if self.source.freshness is None:
            no_flags_is_the_truth = self.source.is_file or self._state.settled
            return bool(link.flags) or (no_flags_is_the_truth and not link.refused)
        return not self._is_older(link) or self.source.flags.digest == digest(
            flag.fingerprint for flag in link.flags.values()
        )

    def _settles_at(self, link: Link) -> float:
        return math.inf if link.whole_at is None else link.whole_at + self._settings.answer_secs

    def _freshness_of(self, link: Link) -> Freshness | None:
        """What the link says, unless the blind spot has run out with no heartbeat answered.

        A slow link, or a process that was frozen, delivers a backlog in which each message says
        "current". None of it was sent after the answer that is still behind it.
        """
        due = math.inf if link.polled or self.source.is_file else self._probe_due[link]
        if link.freshness is None or trio.current_time() < due + self._settings.answer_secs:
            return link.freshness
        return link.freshness.cut_off(link.freshness.proven_at - max(0, link.heard_at - due))

    def _is_older(self, link: Link) -> bool:
        theirs, ours = self._freshness_of(link), self.source.freshness
        return bool(theirs and ours and theirs.is_older_than(ours, trio.current_time()))

    def _hand_over(self, link: Link | None) -> None:
        if self.feeder is not None:
            self.feeder.dirty = None
        self.feeder = link
        if link is None:
            self._cut_off(trio.current_time())
            return
        link.dirty, self.has_delivered = None, True
        self._grace_ends = trio.current_time() + self._grace_secs
        if not self.source.is_file:
            log.info("connected to %s: %d flags", link.name, len(link.flags))

    def _take_flags(self, link: Link) -> Changes:
        source, now = self.source, trio.current_time()
        vouched_for = link.appeared | link.lineage.sources
        refused_keys = {key for _, key in link.refused}  # Its set may be the part that is broken.

        def is_kept(flag: Flag) -> bool:
            in_grace = now < self._grace_ends and source_hash(flag.source) not in vouched_for
            return in_grace or flag.key in refused_keys

        to_look_at: Iterable[FlagId]
        if link.dirty is None:
            to_look_at = [*link.flags, *(at for at in source.flags if at not in link.flags)]
        else:
            to_look_at = link.dirty | self._kept
        changes: dict[FlagId, Flag | None] = {}
        link.dirty, self._kept = set(), set()
        for flag_id in to_look_at:
            theirs, ours = link.flags.get(flag_id), source.flags.find(flag_id)
            if theirs is None and ours is not None and is_kept(ours):
                self._kept.add(flag_id)
            elif theirs is not ours and theirs != ours:
                changes[flag_id] = theirs

        source.freshness = self._freshness_to_serve(link, now)
        source.context = link.context
        source.lineage = msgspec.structs.replace(link.lineage, sources=vouched_for)
        return changes

    def _freshness_to_serve(self, link: Link, now: float) -> Freshness:
        theirs = self._freshness_of(link)
        assert theirs is not None, "a transport gives flags with their freshness"
        if not (link.unreadable or link.refused or self._kept):
            return theirs
        ours = (self.source.freshness or theirs).cut_off(now)
        theirs = theirs.cut_off(now if ours.stale_since is None else ours.stale_since)
        return msgspec.structs.replace(theirs, origin=ours.origin)

    def _take_clients(self) -> None:
        source = self.source
        candidates = (
            link for link in (self.feeder, *self._links) if link and link.clients is not None
        )
        link = next(candidates, None)
        if link is not self._authority:
            self._cut_off_clients(trio.current_time())
            self._authority, self._clients_before = link, source.clients
        if link is None or link.clients is None:
            return
        if link is self.feeder:
            source.clients = newest_clients(self._clients_before, link.clients, link.parent)
        else:
            # What it inherited may be as old as its flags, but it knows its own clients best.
            others = (client for client in source.clients if client.defined_by != link.parent)
            own = (client for client in link.clients if client.defined_by == link.parent)
            source.clients = (*others, *own)

    def _explain(self, link: Link) -> None:
        if fault := self._fault_of(link):
            self.report(link.rank, *fault)
        elif link.whole_at is not None and self._state.problems.clear(
            self.source.subjects[link.rank]
        ):
            log.info("source %s is well again", link.name)

    def _fault_of(self, link: Link) -> tuple[str, str] | None:
        """Why what we serve is not what the link says: the kind, and words for the operator."""
        if link.unreadable:
            return "bad_document", f"refused: {link.unreadable}"
        if link.refused:
            faults = [str(fault) for fault in itertools.islice(link.refused.values(), 3)]
            if more := len(link.refused) - len(faults):
                faults.append(f"and {more} more")
            return "bad_flag", "refused " + "; ".join(faults)
        if link is self.feeder and self._kept:
            return "incomplete", (
                f"it has sent nothing from the source of {len(self._kept)} flags, so they are "
                f"kept for up to {self._grace_secs:g} s (empty_grace_secs)"
            )
        if link is not self.feeder and link.whole_at is not None and self._is_older(link):
            return "older", "its flags are older than ours, so ours stay until it catches up"
        return None

    def _close(self, link: Link) -> None:
        now = trio.current_time()
        self._links.remove(link)
        # A link that had gone quiet died long before we saw it close.
        was_quiet = now - link.heard_at > self._settings.heartbeat_secs
        if was_quiet or self._freshness_of(link) != link.freshness:
            self.mistrust(link)
        del self._probe_due[link]
        if link is self._authority:
            self._cut_off_clients(link.heard_at if was_quiet else now)
        if link is self.feeder:
            self._hand_over(None)
        self.review()

    def _cut_off(self, since: float) -> None:
        if self.source.freshness:
            self.source.freshness = self.source.freshness.cut_off(since)

    def _cut_off_clients(self, since: float) -> None:
        self.source.clients = tuple(client.cut_off(since) for client in self.source.clients)
