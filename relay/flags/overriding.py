"""Vespa rules compiled into flagd targeting, so that unmodified providers obey them.

Only forms that every provider reads alike are emitted. A look-up that no rule answers gets what
it got before, and the output grows in step with the rules, however many layers there are.
"""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from relay.flags.evaluation import targeting_problem
from relay.flags.evaluation.values import number
from relay.flags.flag import Flag, canonical
from relay.flags.vespa import MAX_EXACT_INTEGER, Condition, FlagData, kind_of

MARKER = "relay.override"
"""The metadata member that is true on an overridden flag."""

type _Logic = Any
type _Branch = tuple[_Logic, _Logic]
"""(test, outcome). The test `True` always holds."""

# flagd finds a rule's variant by its JSON text, so it misses a name that JSON escapes.
_PLAIN_NAME = re.compile(r"[\w .-]+")


def overridden(flag: Flag, layers: Iterable[FlagData]) -> Flag:
    """`flag` behind the rules of `layers`, first layer first. One that misfits is left out."""
    return _compile(flag.key, flag.definition(), layers) or flag


def made_up(flag_set: str, key: str, layers: Iterable[FlagData]) -> Flag | None:
    """A flag that no source has, of the first layer's type. None if no rule gives a value."""
    metadata = {"flagSetId": flag_set} if flag_set else {}
    return _compile(key, {"state": "DISABLED", "variants": {}, "metadata": metadata}, layers)


def misfit(data: FlagData, variants: Mapping[str, Any]) -> str | None:
    """Why providers would refuse a value of `data` on a flag with these variants, if they would.

    They would answer with the code's default, which may be the very thing being switched off.
    """
    kinds = sorted({kind_of(variant) for variant in variants.values()})
    integers = all(type(variant) is int for variant in variants.values())
    for value in data.values() if variants else ():
        if kind_of(value) not in kinds:
            takes = " or ".join(kinds)
        elif integers and isinstance(value, float):
            takes = "integers"
        else:
            continue
        return f"Wrong type of JsonNode: {kind_of(value)}; flag {data.id!r} takes {takes}"
    return None


def _compile(key: str, definition: dict[str, Any], layers: Iterable[FlagData]) -> Flag | None:
    variants = definition["variants"]
    branches: list[_Branch] = []
    for data in layers:
        if not misfit(data, variants):
            branches += _branches(data, variants)
            if branches and branches[-1][0] is True:
                break
    if not branches:
        return None

    own = definition.pop("targeting", None) or None
    if definition["state"] == "DISABLED" or (own and targeting_problem(own)):
        # Such a flag gave the code's default. Its variant must not start to show, and in
        # JavaScript one bad operator fails the whole rule, which would defeat the override.
        own, definition["defaultVariant"] = None, ""
    match branches:
        case [(True, str(variant))]:
            definition["defaultVariant"] = variant
        case _:
            definition["targeting"] = _first_of(branches, otherwise=own)
    definition["state"] = "ENABLED"
    definition["metadata"] = definition.get("metadata", {}) | {MARKER: True}
    return Flag.of(key, definition)


def _branches(data: FlagData, variants: dict[str, Any]) -> list[_Branch]:
    """Branches that are taken exactly when this layer has an answer."""
    rules = list(_reachable(data))
    while rules and rules[-1][1] is None:
        rules.pop()
    answers = [(test, _variant_for(value, variants)) for test, value in rules if value is not None]
    if len(answers) == len(rules):
        return answers
    # A rule with no value hides the later ones. Asking first whether there is an answer spares
    # a copy of everything below this layer for each such rule.
    has_answer = _first_of([(test, value is not None) for test, value in rules], otherwise=False)
    return [(has_answer, _first_of(answers, otherwise=None))]


def _reachable(data: FlagData) -> Iterator[tuple[_Logic, Any]]:
    for rule in data.rules:
        if any(c.type == "whitelist" and not c.values for c in rule.conditions):
            continue
        tests = [_test(c, data.attributes) for c in rule.conditions if c.values or c.predicate]
        if not tests:
            yield True, rule.value
            return
        yield tests[0] if len(tests) == 1 else {"and": tests}, rule.value


def _test(condition: Condition, attributes: Mapping[str, str]) -> _Logic:
    name = condition.dimension
    given = {"var": [name, attributes[name]] if name in attributes else name}
    if condition.type == "relational":
        operator, version = condition.comparison()
        compare = {"sem_ver": [given, "=" if operator == "==" else operator, version]}
        # Without the guard, Python's provider logs a traceback when the version is missing.
        return {"and": [{"!!": [given]}, compare]}
    # Vespa lists only text, but a context may hold 42 or true, which "42" and "true" miss.
    texts = condition.values
    numbers = list(_numbers(texts))
    listed: _Logic = {"in": [given, [*texts, *numbers]]}
    # To look for a number, flagd reads each text as one, so 0 would match "eu", and 7 "007".
    if lookalikes := sorted(set(map(_as_flagd_reads, texts)) - set(numbers)):
        listed = {"and": [listed, {"!": [{"in": [given, lookalikes]}]}]}
    # flagd fails when it looks for a number in a list that holds a boolean.
    if booleans := [
        {"===": [given, text == "true"]} for text in ("true", "false") if text in texts
    ]:
        listed = {"or": [listed, *booleans]}
    return listed if condition.type == "whitelist" else {"!": [listed]}


def _numbers(texts: Iterable[str]) -> Iterator[float]:
    for text in texts:
        with suppress(msgspec.DecodeError):
            number = msgspec.json.decode(text, type=int | float)
            if canonical(number).decode() == text and abs(number) <= MAX_EXACT_INTEGER:
                yield number


def _as_flagd_reads(text: str) -> float:
    value = number(text)
    return value if math.isfinite(value) else 0.0


def _first_of(branches: Sequence[_Branch], *, otherwise: _Logic) -> _Logic:
    if branches[-1][0] is True:
        *branches, (_, otherwise) = branches
    return {"if": [*itertools.chain.from_iterable(branches), otherwise]} if branches else otherwise


def _variant_for(value: Any, variants: dict[str, Any]) -> str:
    """The name of a variant with this value, which is added if the flag has none."""
    if type(value) is int and any(isinstance(variant, float) for variant in variants.values()):
        value = float(value)  # A Python client that asks for a float refuses 1 over OFREP.
    wanted = canonical(value)
    for name, variant in variants.items():
        if canonical(variant) == wanted and _PLAIN_NAME.fullmatch(name):
            return name
    names = itertools.chain(["override"], (f"override-{n}" for n in itertools.count(2)))
    name = next(name for name in names if name not in variants)
    variants[name] = value
    return name
