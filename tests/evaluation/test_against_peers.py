"""Random rules and contexts give what flagd gives, and with v3 what flagd's Python core gives."""

import json

import pytest
from openfeature.contrib.tools.flagd.core import FlagdCore
from openfeature.evaluation_context import EvaluationContext

from relay.flags.evaluation import CompiledFlag
from relay.flags.flag import Flag
from tests.evaluation.random_rules import Sensible, Wild, flag
from tests.support.flagd import Flagd
from tests.support.nodes import write_flags


@pytest.mark.parametrize("generator", [Sensible, Wild])
async def test_v2_agrees_with_flagd(generator, flag_file):
    source = generator(2027)
    flags = {f"flag-{n}": flag(source.rule(), source.choice(["a", ""])) for n in range(1500)}
    compiled = {key: CompiledFlag(Flag.of(key, each), "v2") for key, each in flags.items()}
    reasons, other_codes = set(), 0
    write_flags(flag_file, flags | {"loaded": flag({})})
    async with Flagd("--uri", f"file:{flag_file}") as flagd:
        await flagd.until("loaded", "value of a")
        for context in [source.context() for _ in range(10)]:
            answers = (await flagd.evaluate("", context))["flags"]
            answers = [answer for answer in answers if answer["key"] != "loaded"]
            assert len(answers) == len(flags)
            for theirs in answers:
                ours = compiled[theirs["key"]].evaluate(context)
                assert (ours.reason, ours.variant, ours.value) == (
                    theirs.get("reason", "ERROR"),
                    theirs.get("variant"),
                    theirs.get("value"),
                ), (flags[ours.key]["targeting"], context)
                other_codes += ours.error != theirs.get("errorCode")
                reasons.add(ours.reason)
    assert reasons >= {"TARGETING_MATCH", "DEFAULT"}
    # A result such as [NaN] names no variant. flagd fails one step earlier, on writing it as JSON.
    assert other_codes <= (15 if generator is Wild else 0)


def test_v3_agrees_with_the_python_core():
    source = Sensible(3)
    flags = {f"flag-{n}": flag(source.rule()) for n in range(300)}
    compiled = [CompiledFlag(Flag.of(key, each), "v3") for key, each in flags.items()]
    core = FlagdCore()
    core.set_flags(json.dumps({"flags": flags}))
    for context in [source.context() for _ in range(20)]:
        for each in compiled:
            ours = each.evaluate(context)
            theirs = core.resolve_string_value(
                ours.key, "code default", EvaluationContext(context["targetingKey"], context)
            )
            assert (ours.reason, ours.value) == (theirs.reason, theirs.value), (
                flags[ours.key]["targeting"],
                context,
            )
