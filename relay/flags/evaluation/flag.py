"""A flag, ready to evaluate. Its results are made beforehand, so evaluating only picks one."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from relay.flags.evaluation.compiler import TOO_FEW, compile_rule
from relay.flags.evaluation.fractional import HashVersion
from relay.flags.evaluation.scope import Scope, TooMuchWork
from relay.flags.evaluation.values import NUMBERS, RuleError, text
from relay.flags.flag import Flag

type Reason = Literal["STATIC", "TARGETING_MATCH", "DEFAULT", "DISABLED", "ERROR"]
type ErrorCode = Literal["PARSE_ERROR", "INVALID_CONTEXT", "GENERAL"]


class Result(msgspec.Struct, frozen=True, eq=False):
    """One answer that a flag can give. The same answer is the same object, and keys caches."""

    flag_set: str
    key: str
    metadata: Mapping[str, Any]
    reason: Reason
    variant: str | None = None
    """None tells the caller to use the default in its code."""
    value: Any = None
    error: ErrorCode | None = None
    details: str = ""
    encodings: dict[object, bytes] = msgspec.field(default_factory=dict)
    """For those who send it: its bytes in each form that has been needed."""

    __hash__ = object.__hash__


class CompiledFlag:
    def __init__(self, flag: Flag, fractional: HashVersion) -> None:
        definition = flag.definition()
        self.flag, self.fractional = flag, fractional
        self._key = flag.key
        self._metadata = definition.get("metadata", {})
        self._variants = definition["variants"]
        self._failures: dict[str, Result] = {}
        default = definition.get("defaultVariant") or None
        targeting = definition.get("targeting", {})

        self.constant: Result | None = None
        """The result for everyone, if the context makes no difference."""
        if definition["state"] == "DISABLED":
            self.constant = self._result("DISABLED", None)
        elif targeting == {}:
            self.constant = self._result("STATIC" if default else "DEFAULT", default)
        else:
            self._rule = compile_rule(targeting, fractional)
            self._default = self._result("DEFAULT", default)
            self._matches = {name: self._result("TARGETING_MATCH", name) for name in self._variants}

    def evaluate(self, context: Mapping[str, Any]) -> Result:
        """Never raises: a rule that cannot be applied gives a result with an error."""
        return self.constant or self.apply_rule(Scope(context))

    def apply_rule(self, scope: Scope) -> Result:
        """Evaluate a flag that has no `constant`, in a scope that other flags may share."""
        scope.flagd["flagKey"] = self._key
        try:
            outcome = self._rule(scope)
            if outcome is None:
                return self._default
            match = self._matches.get(outcome if type(outcome) is str else _variant_name(outcome))
        except TooMuchWork as error:
            return self._failure("INVALID_CONTEXT", str(error))
        except RuleError as error:
            return self._failure("PARSE_ERROR", f"the targeting failed: {error}")
        except IndexError:
            return self._failure("PARSE_ERROR", f"the targeting failed: {TOO_FEW}")
        except OverflowError:
            return self._failure("PARSE_ERROR", "the targeting failed: a number is too large")
        return match or self._failure("GENERAL", "the targeting named no variant of this flag")

    def _result(self, reason: Reason, variant: str | None, **failure: Any) -> Result:
        value = None if variant is None else self._variants[variant]
        flag = self.flag
        return Result(flag.flag_set, flag.key, self._metadata, reason, variant, value, **failure)

    def _failure(self, error: ErrorCode, details: str) -> Result:
        if details not in self._failures:  # These are a fixed few, since none quotes its input.
            self._failures[details] = self._result("ERROR", None, error=error, details=details)
        return self._failures[details]


def _variant_name(outcome: Any) -> str | None:
    """A boolean or a number names the variant that is spelled like it."""
    if type(outcome) is bool:
        return "true" if outcome else "false"
    if type(outcome) not in NUMBERS:
        return None
    if not math.isfinite(outcome):
        raise RuleError("the result is not a finite number")
    return text(outcome)
