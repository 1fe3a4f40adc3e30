"""What is allowed in a flag, and yet is probably a slip. Whoever writes flag files is told."""

from collections.abc import Iterator
from typing import Any

from relay.flags.evaluation import targeting_problem
from relay.flags.flag import Flag
from relay.flags.vespa import kind_of


def doubts_about(flag: Flag) -> Iterator[str]:
    definition, name = flag.definition(), f"flag {flag.key[:100]!r}"
    variants, rule = definition["variants"], definition.get("targeting")
    if rule and (problem := targeting_problem(rule)):
        yield f"{name} will not evaluate: {problem}"
    for outcome in dict.fromkeys(_outcomes(rule)):
        if outcome not in variants:
            yield f"{name} has a rule that gives {outcome[:60]!r}, which is not one of its variants"
    if len(kinds := {kind_of(value).lower() for value in variants.values()}) > 1:
        yield f"{name} has variants of several types: {', '.join(sorted(kinds))}"
    for member in definition.get("metadata", ()):
        if member != "flagSetId" and member.lower().replace("_", "") == "flagsetid":
            yield f"{name} has {member!r} in its metadata, but only 'flagSetId' names a set"


def _outcomes(rule: Any) -> Iterator[str]:
    """The variants that a rule names outright."""
    match rule:
        case str():
            yield rule
        case {"if": list(parts)}:
            for part in parts[1::2] + parts[-1:] * (len(parts) % 2):
                yield from _outcomes(part)
        case {"fractional": list(shares)}:
            for share in shares:
                if isinstance(share, list) and share:
                    yield from _outcomes(share[0])
