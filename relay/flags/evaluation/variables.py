"""The operators that read the context. What they read is data, and is never run as a rule."""

from typing import Any

from relay.flags.evaluation.scope import SHORT_TEXT, Scope, look_up, split_path
from relay.flags.evaluation.shortcuts import Step
from relay.flags.evaluation.values import NUMBERS, RuleError, array, integer, text

_SIZED = (list, dict)


def read(arguments: Any, data: Any, scope: Scope) -> Any:
    """`var`, given a path or [path, default]."""
    default = None
    if arguments is None:
        return None if isinstance(data, _SIZED) else scope.pay_for(data)
    if type(arguments) is list:
        path = arguments[0] if arguments else ""
        default = arguments[1] if len(arguments) == 2 else None
    else:
        path = text(arguments) if type(arguments) in NUMBERS else arguments
    if type(path) is not str:
        raise RuleError("a variable's name must be a string")
    scope.spend(path.count(".") + 1)
    value = look_up(data, split_path(path))
    return default if value is None else scope.pay_for(value)


def named(path: str) -> Step:
    """`var` with a fixed path, outside loops. No step is taken more often."""
    first, *rest = split_path(path)

    def variable(scope: Scope) -> Any:
        value = scope.data.get(first)
        if rest:
            value = look_up(value, rest)
        if type(value) is str:
            return value if len(value) <= SHORT_TEXT else scope.pay_for(value)
        return scope.pay_for(value) if type(value) in _SIZED else value

    return variable


def missing(names: Any, scope: Scope) -> list[Any]:
    names = [names] if type(names) is str else array(names)
    return [name for name in names if read(name, scope.data, scope) is None]


def missing_some(arguments: Any, scope: Scope) -> list[Any]:
    needed, names = integer(array(arguments)[0]), array(arguments[1])
    absent = missing(names, scope)
    return absent if len(names) - len(absent) < needed else []
