"""Evaluating a view's flags for a caller, whatever the interface.

A flag is compiled once, when it is first asked for after a change, and each of its results is
encoded once for each form that it is sent in. A request runs only the rules.
"""

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import msgspec
import trio

from relay.flags.evaluation import CompiledFlag, HashVersion, Result, Scope
from relay.flags.flag import Flag
from relay.flags.selector import Selector
from relay.state.node import NodeState
from relay.state.usage import Together
from relay.state.view import View

type Context = Mapping[str, Any]

TURN_SECS = 0.001  # How long bulk evaluation runs before everything else that is ready has a turn.
TURNS_IN_A_ROW = 16  # Enough to finish 10,000 flags. Longer requests go to the back of the queue.
MAX_ENCODINGS = 16  # For one result. More than its forms need, unless callers invent selectors.


class Form(NamedTuple):
    """One way to send results: an interface's encoding, under one selector."""

    write: Callable[[Result, dict[str, Any]], bytes]
    """Given a result and its metadata."""
    selector: Selector

    def encode(self, result: Result) -> bytes:
        encoded = result.encodings.get(self)
        if encoded is None:
            if len(result.encodings) >= MAX_ENCODINGS:
                result.encodings.clear()
            metadata = {**selector_metadata(self.selector), **result.metadata}
            encoded = result.encodings[self] = self.write(result, metadata)
        return encoded


def selector_metadata(selector: Selector) -> dict[str, Any]:
    """As flagd does, a response repeats what was selected."""
    pairs = ("flagSetId", selector.flag_set), ("source", selector.source)
    return {name: value for name, value in pairs if value}


def not_found(key: str) -> str:
    return f"there is no flag {key[:200]!r}"


class _Sheet(NamedTuple):
    """One version of a view, laid out for evaluating all of it in one form."""

    constants: Together
    constant_bytes: bytes
    targeted: list[CompiledFlag]


def _sheets(view: View) -> dict[tuple[Form, HashVersion], _Sheet]:
    return {}


class Evaluator:
    def __init__(self, state: NodeState) -> None:
        self._store, self._usage = state.store, state.usage
        self._compiled: dict[tuple[str, str, str], CompiledFlag] = {}
        self._prune_at = 0
        self._context_json, self._context = b"", dict[str, Any]()
        self._turn = trio.StrictFIFOLock()

    def one(self, view: View, key: str, context: Context) -> Result | None:
        """None if the view has no such flag."""
        if (flag := view.get(key)) is None:
            return None
        compiled = self._compile(flag)
        result = compiled.constant or compiled.apply_rule(self._scope(context))
        self._usage.count(result)
        return result

    async def all(self, view: View, context: Context, form: Form) -> tuple[bytes, bytes]:
        """Every result of the view as it is now, encoded: those for everyone, then the caller's."""
        scope = self._scope(context)
        sheets, layout = view.derive(_sheets), (form, self._store.fractional)
        if (sheet := sheets.get(layout)) is None:
            sheet = sheets[layout] = await self._lay_out(view, form)
        results: list[Result] = []
        encoded: list[bytes] = []

        def evaluate(flag: CompiledFlag) -> None:
            results.append(result := flag.apply_rule(scope))
            encoded.append(result.encodings.get(form) or form.encode(result))

        await self._in_turns(evaluate, sheet.targeted)
        self._usage.count_all([sheet.constants, *results])
        return sheet.constant_bytes, b"".join(encoded)

    async def _lay_out(self, view: View, form: Form) -> _Sheet:
        constants, encoded, targeted = [], [], []

        def place(flag: Flag) -> None:
            compiled = self._compile(flag)
            if compiled.constant:
                constants.append(compiled.constant)
                encoded.append(form.encode(compiled.constant))
            else:
                targeted.append(compiled)

        # Sorted, so that the same flags give the same bytes and ETag on every node.
        await self._in_turns(place, sorted(view, key=lambda flag: flag.key))
        return _Sheet(Together(constants), b"".join(encoded), targeted)

    async def _in_turns[T](self, work: Callable[[T], None], items: Iterable[T]) -> None:
        """However many requests are at work, one has a short turn in each pass of the event loop.

        So a flag change, which takes a few passes to reach subscribers, does not wait for them.
        """
        clock, remaining = time.perf_counter, iter(items)
        while True:
            async with self._turn:
                for _ in range(TURNS_IN_A_ROW):
                    turn_ends = clock() + TURN_SECS
                    for item in remaining:
                        work(item)
                        if clock() > turn_ends:
                            break
                    else:
                        return
                    await trio.lowlevel.checkpoint()

    def _scope(self, context: Context) -> Scope:
        """The node's context beats the caller's."""
        if self._context_json is not (json := self._store.context.value):
            self._context_json, self._context = json, msgspec.json.decode(json)
        return Scope({**context, **self._context} if self._context else context)

    def _compile(self, flag: Flag) -> CompiledFlag:
        place, fractional = (flag.flag_set, flag.key, flag.source), self._store.fractional
        compiled = self._compiled.get(place)
        if compiled is None or compiled.flag != flag or compiled.fractional != fractional:
            if len(self._compiled) > self._prune_at:
                self._forget_deleted_flags()
            compiled = self._compiled[place] = CompiledFlag(flag, fractional)
        return compiled

    def _forget_deleted_flags(self) -> None:
        flags = self._store.flags
        self._compiled = {
            place: compiled
            for place, compiled in self._compiled.items()
            if (held := flags.find(compiled.flag.id)) and held.source == compiled.flag.source
        }
        self._prune_at = 2 * max(len(flags), len(self._compiled)) + 100
