"""How often each flag gave each answer, here and below. Nothing from a context is kept.

Counts go up a link in numbered batches, one at a time. A batch is sent again, unchanged, until its
receipt comes back, and a parent counts each number once. Meanwhile new counts add up in a tally of
bounded size, so an outage costs no more memory for being long.
"""

import secrets
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, NamedTuple

import msgspec
import trio

from relay.flags.evaluation import Result
from relay.flags.flag import FlagId
from relay.state.clients import Scope

MAX_TALLY_BYTES = 32 << 20  # About 70,000 kinds of answer.
MAX_BATCH_BYTES = 400 << 10  # Its last entry can double that, and a message holds 1 MiB.
MAX_SENDERS = 50_000  # Far more children than come and go between a batch and its repeat.
SETTLE_SECS = 10.0  # Results that wait to be tallied keep replaced flags in memory.
MAX_UNSETTLED = 100_000
MAX_COUNT = 2**63 - 1


class Answer(NamedTuple):
    flag_set: str
    key: str
    variant: str
    reason: str

    @property
    def size(self) -> int:
        return 400 + len(msgspec.json.encode(self))  # Python's own share is most of it.


class Entry(NamedTuple):
    answer: Answer
    times: Annotated[int, msgspec.Meta(ge=1, le=MAX_COUNT)]
    age_secs: Annotated[float, msgspec.Meta(ge=0, le=1e9)]
    """Since it was last given. A duration, so that clocks need not agree."""


class Batch(msgspec.Struct):
    sender: Annotated[str, msgspec.Meta(max_length=64)]
    number: int
    entries: list[Entry]
    dropped: Annotated[int, msgspec.Meta(ge=0, le=MAX_COUNT)] = 0


class Tally:
    """Counts by answer. When it is full, those that changed longest ago are dropped."""

    def __init__(self) -> None:
        self.dropped = 0
        """How many evaluations, not how many kinds."""
        self._counts = OrderedDict[Answer, tuple[int, float]]()
        self._size = 0

    def __len__(self) -> int:
        return len(self._counts)

    def __iter__(self) -> Iterator[Entry]:
        now = trio.current_time()
        return (Entry(answer, times, now - at) for answer, (times, at) in self._counts.items())

    def add(self, answer: Answer, times: int, at: float) -> None:
        if held := self._counts.pop(answer, None):
            times, at = min(held[0] + times, MAX_COUNT), max(held[1], at)
        else:
            self._size += answer.size
        self._counts[answer] = times, at
        while self._size > MAX_TALLY_BYTES:
            self.drop(self._pop()[1])

    def drop(self, times: int) -> None:
        self.dropped = min(self.dropped + times, MAX_COUNT)

    def take(self, size: int) -> Tally:
        """Move out up to this many bytes of counts, and the number dropped."""
        taken = Tally()
        taken.dropped, self.dropped = self.dropped, 0
        while self._counts and taken._size < size:
            answer, times, at = self._pop()
            if answer.size > size:
                taken.drop(times)
            else:
                taken.add(answer, times, at)
        return taken

    def _pop(self) -> tuple[Answer, int, float]:
        answer, (times, at) = self._counts.popitem(last=False)
        self._size -= answer.size
        return answer, times, at


class Outbox:
    """The counts that one upstream has yet to confirm. It outlives the link's connections."""

    def __init__(self, settle: Callable[[], None], concerns: Callable[[FlagId], bool]) -> None:
        self.concerns = concerns
        self.waiting = Tally()
        self._settle = settle
        self._sender = secrets.token_hex(16)
        self._number = 0
        self._unconfirmed: Tally | None = None
        self._backlog = 0
        """How many waiting answers are to follow at once. Newer ones wait for a heartbeat, or
        under steady load the batches would never stop."""

    def batch(self) -> bytes:
        """What to send now. Empty if there is nothing to tell."""
        if self._unconfirmed is not None or not self._backlog:
            self._settle()
            self._backlog = len(self.waiting)
        if self._unconfirmed is None:
            if not self.waiting and not self.waiting.dropped:
                return b""
            self._number += 1
            self._unconfirmed = self.waiting.take(MAX_BATCH_BYTES)
            self._backlog = min(max(self._backlog - len(self._unconfirmed), 0), len(self.waiting))
        counts = self._unconfirmed
        return msgspec.json.encode(Batch(self._sender, self._number, list(counts), counts.dropped))

    def confirm(self, receipt: bytes) -> bool:
        """Take a parent's receipt. True if a backlog is left, which should follow at once."""
        if self._unconfirmed is None or receipt != b"%d" % self._number:
            return False
        self._unconfirmed = None
        return self._backlog > 0


class Together:
    """Results that are always given together, so that counting them all costs one count."""

    def __init__(self, results: Sequence[Result]) -> None:
        self.results = results


class Usage:
    def __init__(self) -> None:
        self._totals = Tally()
        self._outboxes: list[Outbox] = []
        self._counted = OrderedDict[tuple[str | None, str], int]()
        self._times = Counter[Result | Together]()
        self._seen: dict[Result | Together, float] = {}
        self._settle_at = -float("inf")

    @property
    def totals(self) -> Tally:
        """Of this node and all below it, since this node started."""
        self._settle()
        return self._totals

    @property
    def dropped(self) -> int:
        """Evaluations that are missing from the totals, here or below."""
        return self.totals.dropped

    def outbox(self, concerns: Callable[[FlagId], bool] = lambda flag_id: True) -> Outbox:
        """Queue counts from now on for one upstream, which hears only of flags that concern it."""
        self._outboxes.append(outbox := Outbox(self._settle, concerns))
        return outbox

    def count(self, result: Result) -> None:
        self._times[result] += 1
        self._seen[result] = now = trio.current_time()
        if now > self._settle_at or len(self._seen) > MAX_UNSETTLED:
            self._settle()

    def count_all(self, results: Sequence[Result | Together]) -> None:
        now = trio.current_time()
        self._times.update(results)
        self._seen.update(dict.fromkeys(results, now))
        if now > self._settle_at or len(self._seen) > MAX_UNSETTLED:
            self._settle()

    def receive(self, data: bytes, client_id: str | None, scope: Scope) -> bytes:
        """Count a child's batch unless it is a repeat, and return the receipt.

        Raises ValueError if it is unreadable.
        """
        try:
            batch = msgspec.json.decode(data, type=Batch)
        except RecursionError:
            raise ValueError("it is nested too deep") from None
        sender = client_id, batch.sender
        last = self._counted.pop(sender, 0)
        self._counted[sender] = max(last, batch.number)
        if len(self._counted) > MAX_SENDERS:
            self._counted.popitem(last=False)
        if batch.number > last:
            now = trio.current_time()
            for answer, times, age_secs in batch.entries:
                if scope.sees(answer.flag_set):  # One team cannot speak for another's flags.
                    self._add(answer, times, now - age_secs)
            for tally in self._totals, *(outbox.waiting for outbox in self._outboxes):
                tally.drop(batch.dropped)
        return b"%d" % batch.number

    def _settle(self) -> None:
        """Turn the cheap counts by result into counts by name."""
        for counted, times in self._times.items():
            for result in counted.results if isinstance(counted, Together) else [counted]:
                answer = Answer(result.flag_set, result.key, result.variant or "", result.reason)
                self._add(answer, times, self._seen[counted])
        self._times.clear()
        self._seen.clear()
        self._settle_at = trio.current_time() + SETTLE_SECS

    def _add(self, answer: Answer, times: int, at: float) -> None:
        self._totals.add(answer, times, at)
        for outbox in self._outboxes:
            if outbox.concerns((answer.flag_set, answer.key)):
                outbox.waiting.add(answer, times, at)
