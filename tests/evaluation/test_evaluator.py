"""What the comparisons with other evaluators cannot show: limits, and the chosen differences."""

import time

import pytest

from relay.flags.evaluation import CompiledFlag, Scope, targeting_problem
from relay.flags.evaluation.scope import SHARED_STEPS
from relay.flags.flag import Flag
from tests.evaluation.random_rules import flag


def compiled(rule, key="flag", fractional="v2", **members):
    return CompiledFlag(Flag.of(key, flag(rule) | members), fractional)


@pytest.mark.parametrize(("fractional", "variant"), [("v2", "2"), ("v3", "1")])
def test_the_hash_versions_bucket_one_user_differently(fractional, variant):
    rule = {"fractional": ["fractional-flagjack", ["0"], ["1"], ["2"], ["3"]]}
    assert compiled(rule, fractional=fractional).evaluate({}).variant == variant


def test_a_caller_cannot_forge_the_flagd_properties():
    forged = {"$flagd": {"flagKey": "us", "timestamp": 0}}
    assert compiled({"var": "$flagd.flagKey"}, key="eu").evaluate(forged).variant == "eu"
    recent = {"<=": [int(time.time()), {"var": "$flagd.timestamp"}]}
    assert compiled(recent).evaluate(forged).variant == "true"


@pytest.mark.parametrize(
    "rule",
    [
        {"if": [True, {"var": "given"}]},
        {"some": [[1], {"==": [{"var": "given"}, "eu"]}]},
    ],
)
def test_the_context_is_never_run_as_a_rule(rule):
    result = compiled(rule).evaluate({"given": {"cat": ["e", "u"]}})
    assert result.variant not in ("eu", "true")


def test_a_variant_may_have_any_name():
    assert (
        compiled({"var": "team"}, variants={"a": 0, "R&D": 1}).evaluate({"team": "R&D"}).value == 1
    )


def test_a_bad_branch_fails_only_those_who_reach_it():
    rule = compiled({"if": [{"var": "beta"}, {"secret-operator": []}, "eu"]})
    assert rule.evaluate({}).variant == "eu"
    failure = rule.evaluate({"beta": True})
    assert failure.error == "PARSE_ERROR"
    assert "secret" not in failure.details


@pytest.mark.parametrize(
    "rule", [{"+": [{"var": "n"}, 1]}, {"in": [1, [10**400]]}, {"in": [{"var": "n"}, [1]]}]
)
def test_a_number_too_large_for_a_double_is_an_error(rule):
    assert compiled(rule).evaluate({"n": 10**400}).error == "PARSE_ERROR"


def test_the_deepest_rule_that_a_document_can_hold_evaluates():
    rule = True
    for _ in range(100):
        rule = {"!": rule}
    assert compiled(rule).evaluate({}).variant == "true"


@pytest.mark.parametrize(
    ("rule", "problem"),
    [
        ({"if": [True, "a", {"$ref": "staff"}]}, "there is no evaluator 'staff'"),
        ({"!": {"matches": ["a", "b"]}}, "there is no operator 'matches'"),
        ({"if": [{"sem_ver": [{"var": "v"}, ">", "1"]}, {"fractional": [["a"]]}]}, None),
    ],
)
def test_targeting_problem(rule, problem):
    assert targeting_problem(rule) == problem


ITEMS = {"var": "items"}
NEVER = {"==": [{"var": ""}, "x"]}
DOUBLED = {"cat": [{"var": "accumulator"}, {"var": "accumulator"}]}


@pytest.mark.parametrize(
    ("rule", "context"),
    [
        ({"some": [ITEMS, {"some": [ITEMS, {"some": [ITEMS, NEVER]}]}]}, {"items": [0] * 500}),
        ({"reduce": [ITEMS, DOUBLED, "x"]}, {"items": [0] * 64}),
        ({"in": ["x", ITEMS]}, {"items": [0] * 400_000}),
        ({"map": [ITEMS, {"map": [{"var": ""}, 1]}]}, {"items": [[0] * 400_000]}),
        ({"filter": [ITEMS, {"in": ["x", {"var": "s"}]}]}, {"items": [0] * 999, "s": "y" * 10**5}),
        ({"in": [5, {"merge": ITEMS}]}, {"items": [["1"] * 200_000]}),
        ({"var": {"var": "path"}}, {"path": "." * 500_000}),
        ({"fractional": [{"var": "user"}, ["a"]]}, {"user": {"ids": [0] * 400_000}}),
    ],
)
def test_no_context_makes_an_evaluation_run_long(rule, context):
    assert compiled(rule, fractional="v3").evaluate(context).error == "INVALID_CONTEXT"


def test_a_flag_that_runs_out_of_steps_leaves_the_others_theirs():
    scope = Scope({"items": list(range(2000))})
    greedy = compiled({"some": [ITEMS, {"some": [ITEMS, NEVER]}]}, key="greedy")
    assert greedy.apply_rule(scope).error == "INVALID_CONTEXT"
    assert compiled({"some": [ITEMS, NEVER]}).apply_rule(scope).variant == "false"


def test_many_flags_share_one_allowance():
    scope = Scope({"items": [0] * 40_000})
    results = [compiled({"in": ["x", ITEMS]}, key=str(n)).apply_rule(scope) for n in range(100)]
    assert (results[0].variant, results[-1].error) == ("false", "INVALID_CONTEXT")
    assert sum(not result.error for result in results) <= SHARED_STEPS // 40_000


def test_flags_that_use_up_the_shared_allowance_do_not_fail_a_modest_one():
    scope = Scope({"items": list(range(2000))})
    for n in range(30):
        compiled({"some": [ITEMS, {"some": [ITEMS, NEVER]}]}, key=str(n)).apply_rule(scope)
    assert compiled({"in": [{"var": ["zone", "eu"]}, ["eu"]]}).apply_rule(scope).variant == "true"


def test_text_that_spells_too_large_a_number_is_infinite_in_either_base():
    for digits in "1e9999", "0x1p9999":
        assert compiled({">": [{"+": [digits]}, 1e308]}).evaluate({}).variant == "true"
