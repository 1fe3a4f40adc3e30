"""JsonLogic to closures, so that a rule is read once and not at each evaluation.

Compiling never refuses a rule. As in flagd, a bad part fails only the evaluations that reach it.
"""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn
from weakref import WeakValueDictionary

from relay.flags.evaluation import variables
from relay.flags.evaluation.fractional import HASHERS, HashVersion, Split
from relay.flags.evaluation.operators import OPERATORS
from relay.flags.evaluation.scope import Scope, split_path, weigh
from relay.flags.evaluation.shortcuts import Step, shortcut
from relay.flags.evaluation.values import NUMBERS, RuleError, array, number, text
from relay.flags.flag import canonical

TOO_FEW = "an operator has too few arguments"

# Flags repeat the same small conditions. One closure for each keeps thousands of flags' rules
# within the processor's cache.
_MAX_SHARED_BYTES = 512
_shared = WeakValueDictionary[tuple[HashVersion, bytes], Step]()


def compile_rule(rule: Any, fractional: HashVersion) -> Step:
    return _Compiler(fractional).compile(rule)


def targeting_problem(rule: Any) -> str | None:
    """Why some branch of a rule can never be evaluated, or None. For operators' eyes."""
    if type(rule) is list:
        return next(filter(None, map(targeting_problem, rule)), None)
    if not _is_operation(rule):
        return None
    [(name, arguments)] = rule.items()
    if name == "$ref":
        return f"there is no evaluator {arguments!r}"
    if name not in OPERATORS and name not in _FORMS:
        return f"there is no operator {name!r}"
    return targeting_problem(arguments)


def _is_operation(rule: Any) -> bool:
    return type(rule) is dict and len(rule) == 1


def _is_constant(rule: Any) -> bool:
    return all(map(_is_constant, rule)) if type(rule) is list else not _is_operation(rule)


def _failing(cause: str) -> Step:
    def fail(scope: Scope) -> NoReturn:
        raise RuleError(cause)

    return fail


class _Compiler:
    def __init__(self, fractional: HashVersion, *, in_loop: bool = False) -> None:
        self._fractional: HashVersion = fractional
        self._in_loop = in_loop
        self.steps = 0
        """In a loop, the most that one run of its body can cost, apart from what it reads."""

    def compile(self, rule: Any) -> Step:
        if self._in_loop or len(json := canonical(rule)) > _MAX_SHARED_BYTES:
            return self._compile(rule)
        step = _shared.get((self._fractional, json)) or self._compile(rule)
        _shared[self._fractional, json] = step
        return step

    def _compile(self, rule: Any) -> Step:
        self.steps += 1
        if _is_constant(rule):
            self.steps += weigh(rule) if self._in_loop else 0
            return lambda scope: rule
        if type(rule) is list:
            items = [self.compile(item) for item in rule]
            return lambda scope: [item(scope) for item in items]
        [(name, arguments)] = rule.items()
        try:
            if name in _FORMS:
                return _FORMS[name](self, arguments)
            if name in OPERATORS:
                return self._operator(name, arguments)
        except (RuleError, OverflowError) as error:
            return _failing(str(error))
        return _failing("a $ref names no evaluator" if name == "$ref" else "an operator is unknown")

    def _operator(self, name: str, arguments: Any) -> Step:
        apply = OPERATORS[name]
        if type(arguments) is not list or not arguments or not _is_constant(arguments[1:]):
            values = self.compile(arguments)
            return lambda scope: apply(values(scope))
        subject, constants = self.compile(arguments[0]), arguments[1:]
        if fast := shortcut(name, subject, constants):
            return fast
        self.steps += weigh(constants) if self._in_loop else 0
        return lambda scope: apply([subject(scope), *constants])

    def var(self, arguments: Any) -> Step:
        if not self._in_loop and type(arguments) is str and split_path(arguments):
            return variables.named(arguments)
        path = self.compile(arguments)
        item_only = type(arguments) is str and arguments[:1] in ("", ".")

        def variable(scope: Scope) -> Any:
            name = path(scope)
            for data in () if item_only else scope.outer:
                if (value := variables.read(name, data, scope)) is not None:
                    return value
            return variables.read(name, scope.data, scope)

        return variable

    def reading(self, apply: Callable[[Any, Scope], Any], arguments: Any) -> Step:
        values = self.compile(arguments)
        return lambda scope: apply(values(scope), scope)

    def conditional(self, arguments: Any) -> Step:
        steps = [self.compile(argument) for argument in array(arguments)]
        otherwise = steps.pop() if len(steps) % 2 else self.compile(None)
        if len(steps) == 2:  # Most rules have one condition, and need no loop.
            condition, then = steps
            return lambda scope: then(scope) if condition(scope) else otherwise(scope)
        branches = list(zip(steps[::2], steps[1::2], strict=True))

        def choose(scope: Scope) -> Any:
            for condition, then in branches:
                if condition(scope):
                    return then(scope)
            return otherwise(scope)

        return choose

    def until(self, decisive: bool, arguments: Any) -> Step:
        """`and` and `or`: the first value whose truth decides, else the last."""
        steps = [self.compile(argument) for argument in array(arguments)]

        def first_decisive(scope: Scope) -> Any:
            value = None
            for step in steps:
                if bool(value := step(scope)) is decisive:
                    break
            return value

        return first_decisive

    def fractional(self, arguments: Any) -> Step:
        hasher = HASHERS[self._fractional]
        if type(arguments) is list and arguments and _is_constant(arguments[1:]):
            first = self.compile(arguments[0])
            # Shares that are written out are read now. A computed first argument is nearly
            # always the bucketing value, but may turn out to be one more share.
            fixed, rest = _is_constant(arguments[0]), arguments[1:]
            split = Split.of(arguments if fixed else [None, *rest])
            self.steps += len(rest)

            def pick(scope: Scope) -> Any:
                value = first(scope)
                shares = split if fixed or type(value) is not list else Split.of([value, *rest])
                return shares and shares.pick(hasher(value, scope))

            return pick

        def pick_computed(values: Any, scope: Scope) -> Any:
            shares = Split.of(values) if type(values) is list and values else None
            return shares and shares.pick(hasher(values[0], scope))

        return self.reading(pick_computed, arguments)

    def loop(self, name: str, arguments: Any) -> Step:
        """`map`, `filter`, `all`, `some` and `none`."""
        if len(array(arguments)) < 2:
            return self.compile([]) if name in ("map", "filter") else _failing(TOO_FEW)
        subject, body = self._subject(arguments[0]), self._body(arguments[1])
        # flagd looks a variable up in the enclosing data first for three of these, and lets
        # loops further in see the item for two.
        sees_enclosing, shows_item = name in ("filter", "some", "none"), name in ("all", "some")

        def outcomes(items: Any, scope: Scope) -> Iterator[Any]:
            outer = (*scope.outer, scope.data) if sees_enclosing else scope.outer
            for item in array(items):
                yield body(scope, item, (*outer, item) if shows_item else outer)

        def run(scope: Scope) -> Any:
            items = subject(scope)
            match name:
                case "map":
                    return [] if items is None else list(outcomes(items, scope))
                case "filter" if items is None:
                    return []
                case "filter":
                    keep = list(outcomes(items, scope))
                    return [item for item, kept in zip(items, keep, strict=True) if kept]
                case "all":
                    return bool(items) and all(outcomes(items, scope))
                case _:
                    return (bool(items) and any(outcomes(items, scope))) is (name == "some")

        return run

    def reduce(self, arguments: Any) -> Step:
        if len(array(arguments)) < 3:
            return self.compile(0)
        subject, body = self._subject(arguments[0]), self._body(arguments[1])
        initial = self.compile(arguments[2])

        def fold(scope: Scope) -> Any:
            total = initial(scope)
            keep_type = _ACCUMULATORS.get(type(total))
            if keep_type is None:
                raise RuleError("reduce must start from a boolean, number or string")
            if (items := subject(scope)) is None:
                return 0
            for item in array(items):
                if item is not None:
                    data = {"current": item, "accumulator": total}
                    total = keep_type(body(scope, data, scope.outer))
            return total

        return fold

    def _subject(self, rule: Any) -> Step:
        """What a loop runs over. flagd takes the items of a written-out array as they stand."""
        if type(rule) is dict:
            return self.compile(rule)
        items = rule if type(rule) is list else None
        return lambda scope: items

    def _body(self, rule: Any) -> Callable[[Scope, Any, tuple[Any, ...]], Any]:
        compiler = _Compiler(self._fractional, in_loop=True)
        step = compiler.compile(rule)

        def apply_to(scope: Scope, item: Any, outer: tuple[Any, ...]) -> Any:
            scope.spend(compiler.steps)
            before = scope.data, scope.outer
            scope.data, scope.outer = item, outer
            try:
                return step(scope)
            finally:
                scope.data, scope.outer = before

        return apply_to


_ACCUMULATORS: dict[type, Callable[[Any], Any]] = {
    bool: bool,
    str: text,
    **dict.fromkeys(NUMBERS, number),
}

# The operators that choose which arguments to evaluate, or that read the context.
_FORMS: dict[str, Callable[[_Compiler, Any], Step]] = {
    "var": _Compiler.var,
    "missing": lambda compiler, arguments: compiler.reading(variables.missing, arguments),
    "missing_some": lambda compiler, arguments: compiler.reading(variables.missing_some, arguments),
    "if": _Compiler.conditional,
    "?:": _Compiler.conditional,
    "and": lambda compiler, arguments: compiler.until(False, arguments),
    "or": lambda compiler, arguments: compiler.until(True, arguments),
    "fractional": _Compiler.fractional,
    "map": lambda compiler, arguments: compiler.loop("map", arguments),
    "filter": lambda compiler, arguments: compiler.loop("filter", arguments),
    "all": lambda compiler, arguments: compiler.loop("all", arguments),
    "some": lambda compiler, arguments: compiler.loop("some", arguments),
    "none": lambda compiler, arguments: compiler.loop("none", arguments),
    "reduce": _Compiler.reduce,
}
