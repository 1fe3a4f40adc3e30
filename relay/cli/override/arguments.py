"""From what someone types under pressure to flag data. What could be misread is refused."""

import re
from argparse import ArgumentTypeError
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any

import msgspec

from relay.cli import Failure
from relay.config.errors import nearest
from relay.flags.vespa import BadFlagData, Condition
from relay.state.delivery import MAX_WAIT_SECS

_WHEN = re.compile(r"([^=!<>]+?)\s*(==?|!=|<=?|>=?)\s*(.*)", re.DOTALL)
_ANOTHER = re.compile(r"[\w.-]+\s*(==?|!=|<=?|>=?)[^=]")
_UNIT_SECS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_MAX_SECS = 1e10  # Three centuries.
_PERIOD = re.compile(r"([0-9]{1,5}(?:\.[0-9]+)?)([smhd])")


def unicode(text: str) -> str:
    text.encode()  # Fails, as argparse wants, on the stand-ins for bytes that were not UTF-8.
    return text


def flag_key(text: str) -> str:
    if not text:
        raise ArgumentTypeError("it is empty")
    return unicode(text)


def when(text: str) -> Condition:
    if not (parts := _WHEN.fullmatch(unicode(text).strip())):
        raise ArgumentTypeError(f"{text!r} is not like zone=eu, zone!=eu or version>=8.1")
    dimension, operator, operand = parts.groups()
    try:
        if operator[0] in "<>":
            return Condition("relational", dimension, predicate=f"{operator} {operand}")
        values = tuple(value.strip() for value in operand.split(","))
        if not all(values):  # As when a shell variable was not set.
            raise ArgumentTypeError(f"{text!r} has an empty value")
        if any(_ANOTHER.match(value) for value in values[1:]):
            raise ArgumentTypeError(f"{text!r} is several conditions; give each its own --when")
        return Condition("blacklist" if operator == "!=" else "whitelist", dimension, values)
    except BadFlagData as error:
        raise ArgumentTypeError(str(error)) from None


def combined(conditions: Iterable[Condition]) -> tuple[Condition, ...]:
    """`--when zone=eu --when zone=us` means either, since both could never hold."""
    allowed: dict[str, tuple[str, ...]] = {}
    others = []
    for condition in conditions:
        if condition.type == "whitelist":
            allowed[condition.dimension] = allowed.get(condition.dimension, ()) + condition.values
        else:
            others.append(condition)
    return *(Condition("whitelist", name, values) for name, values in allowed.items()), *others


def duration(text: str) -> timedelta:
    secs = sum(float(amount) * _UNIT_SECS[unit] for amount, unit in _PERIOD.findall(text))
    if not 0 < secs < _MAX_SECS or _PERIOD.sub("", text):
        raise ArgumentTypeError(f"{text!r} is not a time such as 90s, 30m, 2h, 1h30m or 1d")
    return timedelta(seconds=secs)


def wait_secs(text: str) -> float:
    if not 0 <= (secs := float(text)) <= MAX_WAIT_SECS:
        raise ArgumentTypeError(f"it is from 0 to {MAX_WAIT_SECS} seconds")
    return secs


def value_of(text: str, variants: Mapping[str, Any] | None) -> Any:
    """A variant's value, or else JSON, or else text if the flag takes text.

    `variants` is None where the flag is not known. There, `off` is likelier to be a variant's
    name than a string, and as a string it would override nothing.
    """
    if variants and text in variants:
        return variants[text]
    values = list((variants or {}).values())
    takes_text = values and all(isinstance(variant, str) for variant in values)
    try:
        value = msgspec.json.decode(text)
    except ValueError, RecursionError:
        value = None
    if takes_text and not isinstance(value, str):
        is_a_new_word = text.isidentifier() and text not in values
        if is_a_new_word and (guess := nearest(text, variants or (), likeness=0.8)):
            raise Failure(f"there is no variant {text!r}{guess} For text, give '\"{text}\"'.", 2)
        return text
    if value is not None:
        return value
    if variants:
        message = (
            f"{text!r} is not a value, or one of the variants: {', '.join(map(repr, variants))}"
        )
    else:
        message = f"the flag's variants are not known here, so give JSON: false, 5 or '\"{text}\"'"
    raise Failure(message, exit_code=2)
