"""Flag evaluation with flagd's results. Rules are compiled once, and no context makes one run long.

`flag` turns a flag into its possible results, `compiler` turns JsonLogic into closures, and
`scope` holds what they read and what they may spend. The rest is what the operators mean.
"""

from relay.flags.evaluation.compiler import targeting_problem
from relay.flags.evaluation.flag import CompiledFlag, Result
from relay.flags.evaluation.fractional import HashVersion
from relay.flags.evaluation.scope import Scope

__all__ = ["CompiledFlag", "HashVersion", "Result", "Scope", "targeting_problem"]
