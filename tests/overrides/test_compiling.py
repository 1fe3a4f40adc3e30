"""Compiled overrides mean what Vespa's rules mean, in three independent evaluators."""

import json
import operator

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from openfeature.contrib.tools.flagd.core import FlagdCore
from openfeature.evaluation_context import EvaluationContext
from openfeature.exception import OpenFeatureError

from relay.flags.evaluation import CompiledFlag
from relay.flags.overriding import MARKER, made_up, misfit, overridden
from relay.flags.vespa import parse_flag_data
from tests.support.flagd import Flagd
from tests.support.node import run_script
from tests.support.overrides import data, flag

COMPARE = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def vespa_resolves(flag_data, dimensions):
    """Vespa's FlagData.resolve: the first rule that matches decides, even if it has no value."""
    vector = flag_data["attributes"] | dimensions

    def version(text):
        return [*map(int, text.split(".")), 0, 0][:3]

    def holds(condition):
        actual = vector.get(condition["dimension"])
        if condition["type"] == "relational":
            relation, operand = condition["predicate"].split()
            return actual is not None and COMPARE[relation](version(actual), version(operand))
        return (actual in condition["values"]) == (condition["type"] == "whitelist")

    matching = (rule for rule in flag_data["rules"] if all(map(holds, rule["conditions"])))
    return next(matching, {}).get("value")


BY_ZONE = {"if": [{"in": [{"var": "zone"}, ["eu"]]}, "b", None]}
UNDERNEATH = {  # A flag's own members, and what it gives by itself. None is the code's default.
    "static": ({}, lambda _: "A"),
    "empty targeting": ({"targeting": {}}, lambda _: "A"),
    "targeted": ({"targeting": BY_ZONE}, lambda d: "B" if d.get("zone") == "eu" else "A"),
    "no default": (
        {"targeting": BY_ZONE, "defaultVariant": ""},
        lambda d: "B" if d.get("zone") == "eu" else None,
    ),
    "disabled": ({"targeting": BY_ZONE, "state": "DISABLED"}, lambda _: None),
    "unknown operator": ({"targeting": {"frobnicate": [1]}}, lambda _: None),
    "dangling $ref": ({"targeting": {"if": [{"$ref": "gone"}, "b", "a"]}}, lambda _: None),
}

texts = st.sampled_from(["eu", "us", "", "42", "true", "é"])
versions = st.sampled_from(["8", "8.0.0", "8.1", "8.1.0", "8.1.2", "8.10", "9.0.1", "0"])
vectors = st.fixed_dictionaries({}, optional={"zone": texts, "k8s.ns": texts, "version": versions})
conditions = st.fixed_dictionaries(
    {
        "type": st.sampled_from(["whitelist", "blacklist"]),
        "dimension": st.sampled_from(["zone", "k8s.ns"]),
        "values": st.lists(texts, max_size=3),
    }
) | st.fixed_dictionaries(
    {
        "type": st.just("relational"),
        "dimension": st.just("version"),
        "predicate": st.builds("{} {}".format, st.sampled_from(list(COMPARE)), versions),
    }
)
rules = st.fixed_dictionaries(
    {
        "conditions": st.lists(conditions, min_size=1, max_size=2) | st.just([]),
        "value": st.sampled_from(["X", None, "Y", "A", ""]),
    }
)
all_flag_data = st.fixed_dictionaries(
    {"id": st.just("k"), "rules": st.lists(rules, max_size=4), "attributes": vectors}
)
cases = st.tuples(
    st.sampled_from(list(UNDERNEATH)),
    st.lists(all_flag_data, min_size=1, max_size=3),
    st.lists(vectors, min_size=4, max_size=4),
)


def work_out(case):
    """The compiled flag, some contexts, and the value that is due in each."""
    underneath, layers, look_ups = case
    members, own_value = UNDERNEATH[underneath]
    own = flag("k", **{"variants": {"a": "A", "b": "B"}, "defaultVariant": "a"} | members)
    compiled = overridden(own, [parse_flag_data(json.dumps(layer).encode()) for layer in layers])
    due = []
    for dimensions in look_ups:
        answers = (vespa_resolves(layer, dimensions) for layer in layers)
        due.append(next((a for a in answers if a is not None), own_value(dimensions)))
    nested = [d | {"k8s": {"ns": d["k8s.ns"]}} if "k8s.ns" in d else d for d in look_ups]
    return compiled, nested, due


def document(compiled):
    return json.dumps({"flags": {compiled.key: compiled.definition()}})


def ours(compiled, context=None):
    return CompiledFlag(compiled, "v2").evaluate(context or {}).value


def python_core(compiled, context):
    core = FlagdCore()
    core.set_flags(document(compiled))
    try:
        return core.resolve_string_value("k", None, EvaluationContext(attributes=context)).value
    except OpenFeatureError:
        return None


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(cases)
def test_our_evaluator_and_the_python_core_resolve_as_vespa_does(case):
    compiled, contexts, due = work_out(case)
    assert [ours(compiled, context) for context in contexts] == due
    assert [python_core(compiled, context) for context in contexts] == due


async def test_the_javascript_core_resolves_as_vespa_does():
    worked_out = []

    @settings(max_examples=300, derandomize=True, deadline=None, phases=[Phase.generate])
    @given(cases)
    def collect(case):
        worked_out.append(work_out(case))

    collect()
    asked = [{"document": document(f), "key": "k", "contexts": c} for f, c, _ in worked_out]
    answers = await run_script("resolve-strings.js", asked)
    for question, answer, (_, _, due) in zip(asked, answers, worked_out, strict=True):
        assert answer == due, question


LOOKALIKES = [("eu", "X"), ("007", "X"), (42, "X"), (0, "A"), (7, "A"), ("7", "A"), ("0", "A")]


def whitelisted(*values):
    conditions = [{"type": "whitelist", "dimension": "zone", "values": values}]
    layer = json.dumps({"id": "k", "rules": [{"conditions": conditions, "value": "X"}]})
    own = flag("k", variants={"a": "A"}, defaultVariant="a")
    return overridden(own, [parse_flag_data(layer.encode())])


@pytest.mark.parametrize(("zone", "due"), LOOKALIKES)
def test_a_number_matches_only_the_text_that_spells_it(zone, due):
    compiled = whitelisted("eu", "007", "42")
    assert ours(compiled, {"zone": zone}) == python_core(compiled, {"zone": zone}) == due


async def test_in_flagd_too_a_number_matches_only_the_text_that_spells_it(tmp_path):
    (file := tmp_path / "flags.json").write_text(document(whitelisted("eu", "007", "42")))
    async with Flagd("--uri", f"file:{file}") as flagd:
        for zone, due in LOOKALIKES:
            await flagd.until("k", due, {"zone": zone})


def test_a_plain_kill_needs_no_targeting_and_keeps_the_variants_name():
    killed = overridden(flag(targeting=BY_ZONE), [data(reason="secret")])
    assert killed.definition() == {
        "state": "ENABLED",
        "variants": {"on": True, "off": False},
        "defaultVariant": "off",
        "metadata": {MARKER: True},
    }


@pytest.mark.parametrize(("text", "given"), [("42", 42), ("true", True), ("1.5", 1.5)])
def test_a_list_matches_numbers_and_booleans_by_their_text(text, given):
    listed = {"type": "whitelist", "dimension": "n", "values": [text]}
    compiled = overridden(flag(), [data(rules=[{"conditions": [listed], "value": False}])])
    assert [ours(compiled, {"n": n}) for n in (text, given, 7)] == [False, False, True]


@pytest.mark.parametrize(
    ("variant", "value", "fits"),
    [
        (True, False, True),
        (True, "false", False),
        (True, 0, False),
        (1, True, False),
        (1, 1.0, False),
        (1.5, 2, True),
        ({}, [], False),
    ],
)
def test_a_value_of_another_type_is_left_out(variant, value, fits):
    own = flag(variants={"on": variant})
    assert (misfit(data(value=value), {"on": variant}) is None) == fits
    served = ours(overridden(own, [data(value=value)]))
    assert (served, type(served)) == (value if fits else variant, type(variant))


def test_a_new_variant_takes_no_name_that_is_in_use():
    own = flag(variants={"override": "A", "a<b": "X"}, defaultVariant="override")
    variants = overridden(own, [data(value="X")]).definition()["variants"]
    assert variants == {"override": "A", "a<b": "X", "override-2": "X"}


def test_a_made_up_flag_has_no_default_and_the_type_of_its_front_layer():
    eu = [{"type": "whitelist", "dimension": "zone", "values": ["eu"]}]
    new = made_up("shop", "k", [data("k", rules=[{"conditions": eu, "value": 5}]), data("k", "x")])
    assert (new.id, ours(new, {"zone": "eu"}), ours(new)) == (("shop", "k"), 5, None)
    assert made_up("", "k", [data("k", None)]) is None


def test_rules_with_no_value_do_not_multiply_what_lies_below():
    def rule(n):
        listed = {"type": "whitelist", "dimension": "n", "values": [f"h{n}"]}
        return {"conditions": [listed], "value": False if n % 2 else None}

    layer = data(rules=[rule(n) for n in range(20)])
    assert len(overridden(flag(), [layer] * 6).json) < 6 * len(overridden(flag(), [layer]).json)
