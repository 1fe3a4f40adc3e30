"""flagd's own test suite, through OFREP, with every response checked against OFREP's schema."""

import json
import re
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft202012Validator

from tests.support.nodes import ROOT

CONFORMANCE = ROOT.parent / "shared/conformance"
TESTBED = CONFORMANCE / "flagd-testbed"
FLAGS = "/ofrep/v1/evaluate/flags"
TYPES = {"Boolean": bool, "String": str, "Integer": int, "Float": float, "Object": dict}

pytestmark = pytest.mark.skipif(not TESTBED.is_dir(), reason=f"there is no {TESTBED}")


def cells(line):
    return [cell.strip() for cell in line.strip("|").split("|")]


def cases(feature: Path):
    """Each case's steps, with the examples filled in. A step's table follows it, row by row."""
    found, tags, blocks = [], [], []
    for line in map(str.strip, feature.read_text().splitlines()):
        if line.startswith("@"):
            tags += line.split()
        elif line.startswith(("Feature", "Background", "Scenario", "Examples")):
            blocks.append((line, tags, []))
            tags = []
        elif line.startswith(("Given ", "And ", "When ", "Then ", "|")):
            blocks[-1][2].append(line)
    for title, tags, lines in blocks:
        if title.startswith("Scenario Outline"):
            outline = lines
        elif "@fractional-v1" in tags:
            continue
        elif title.startswith("Scenario"):
            found.append(lines)
        elif title.startswith("Examples"):
            for row in lines[1:]:
                steps = outline
                for name, value in zip(cells(lines[0]), cells(row), strict=True):
                    steps = [step.replace(f"<{name}>", value) for step in steps]
                found.append(steps)
    return found


def typed(kind, text):
    return text if kind == "String" else TYPES[kind](json.loads(text.replace('\\"', '"')))


@pytest.fixture(scope="module")
def check_response():
    spec = yaml.safe_load((CONFORMANCE / "ofrep/openapi.yaml").read_text())
    success = spec["components"]["schemas"]["evaluationSuccess"]["allOf"]
    success[0]["properties"]["reason"]["enum"].append("DEFAULT")  # flagd sends it.
    # As written, no response with a value is valid: its `oneOf` also matches the code default.
    success[1] = {"anyOf": success[1]["oneOf"]}
    spec["components"]["schemas"]["codeDefaultFlag"]["not"] = {"required": ["value"]}

    def check(path, response):
        described = spec["paths"][path]["post"]["responses"][str(response.status_code)]
        schema = described["content"][response.headers["Content-Type"]]["schema"]
        Draft202012Validator(spec | schema).validate(response.json())
        return response.json()

    return check


async def run_case(node, steps, check_response):
    context, answer = {}, {}
    for step in steps:
        text = step.partition(" ")[2]
        quoted = re.findall(r'"((?:\\"|[^"])*)"', text)
        if step.startswith("|"):
            name, metadata_kind, wanted = cells(step)
            if name != "key":
                assert repr(answer["metadata"][name]) == repr(typed(metadata_kind, wanted))
        elif match := re.match(r"an? (\w+)-flag with key", text):
            kind, key, fallback = match[1], quoted[0], typed(match[1], quoted[1])
        elif text.startswith("a context containing a key"):
            context[quoted[0]] = typed(quoted[1], quoted[2])
        elif text.startswith("a context containing a targeting key"):
            context["targetingKey"] = quoted[0]
        elif text.startswith("a context containing a nested property"):
            context[quoted[0]] = {quoted[1]: quoted[2]}
        elif text == "the flag was evaluated with details":
            sent = {"json": {"context": context}}
            response = await node.request("POST", f"{FLAGS}/{key}", **sent)
            answer = check_response(FLAGS + "/{key}", response)
            in_bulk = (await node.request("POST", FLAGS, **sent)).json()["flags"]
            assert (answer in in_bulk) is (response.status_code != 404)
            value = answer.get("value", fallback)
            if type(value) is not TYPES[kind]:  # OFREP has no types; its providers check them.
                value, answer["errorCode"] = fallback, "TYPE_MISMATCH"
        elif text.startswith("the resolved details value should be"):
            assert value == typed(kind, quoted[0])
            assert answer.get("errorCode") != "TYPE_MISMATCH"
        elif text.startswith("the reason should be"):
            assert answer["reason"] == quoted[0]
        elif text.startswith("the error-code should be"):
            assert answer["errorCode"] == quoted[0]
        elif text == "the resolved metadata is empty":
            assert answer["metadata"] == {}
        else:
            assert text in ("an evaluator", "the resolved metadata should contain")


async def test_every_case(nodes, check_response):
    node = await nodes.start(TESTBED / "flags/testkit-flags.json")
    every = [case for feature in sorted(TESTBED.glob("gherkin/*")) for case in cases(feature)]
    assert len(every) == 125  # All 140, but for the 15 of the hash that flagd gave up in 0.15.
    for steps in every:
        try:
            await run_case(node, steps, check_response)
        except AssertionError as error:
            error.add_note("\n".join(steps))
            raise


async def test_bulk_answers_and_refusals_fit_the_schema(nodes, check_response):
    node = await nodes.start(TESTBED / "flags/testkit-flags.json")
    assert len(check_response(FLAGS, await node.request("POST", FLAGS, json={}))["flags"]) == 60
    for path, described in (FLAGS, FLAGS), (f"{FLAGS}/boolean-flag", FLAGS + "/{key}"):
        for bad in {"content": "{"}, {"headers": {"Flagd-Selector": "colour=red"}}:
            assert check_response(described, await node.request("POST", path, **bad))["errorCode"]
