"""Random rules and contexts give what flagd gives, and with v3 what flagd's Python core gives."""

import json
import os
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager

import httpx
import pytest
from openfeature.contrib.tools.flagd.core import FlagdCore
from openfeature.evaluation_context import EvaluationContext

from relay.flags.evaluation import compile_flag
from relay.flags.flag import Flag
from tests.evaluation.random_rules import Sensible, Wild, flag


@contextmanager
def flagd_ofrep(flags, folder):
    """The real flagd serving these flags, as a function from a context to its bulk answer."""
    if not (program := os.environ.get("FLAGD_BIN")):
        pytest.skip("FLAGD_BIN does not name the flagd program")
    (folder / "flags.json").write_text(json.dumps({"flags": flags}))
    with ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(4)]
        ports = {o: s.getsockname()[1] for o, s in zip("pmgr", sockets, strict=True)}
    with (
        subprocess.Popen(
            [program, "start", "--uri=file:flags.json", *(f"-{o}={p}" for o, p in ports.items())],
            cwd=folder,
            env=os.environ | {"OTEL_TRACES_EXPORTER": "none"},
            stderr=subprocess.DEVNULL,
        ) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{ports['r']}", timeout=60, trust_env=False) as web,
    ):

        def evaluate(context):
            try:
                return web.post("/ofrep/v1/evaluate/flags", json={"context": context}).json()[
                    "flags"
                ]
            except httpx.ConnectError:
                return []

        try:
            deadline = time.monotonic() + 60
            while len(evaluate({})) < len(flags):
                assert process.poll() is None and time.monotonic() < deadline, "flagd did not start"
                time.sleep(0.05)
            yield evaluate
        finally:
            process.kill()


@pytest.mark.parametrize("generator", [Sensible, Wild])
def test_v2_agrees_with_flagd(generator, tmp_path):
    source = generator(2027)
    flags = {f"flag-{n}": flag(source.rule(), source.choice(["a", ""])) for n in range(1500)}
    compiled = {key: compile_flag(Flag.of(key, each), "v2") for key, each in flags.items()}
    reasons, other_codes = set(), 0
    with flagd_ofrep(flags, tmp_path) as evaluate:
        for context in [source.context() for _ in range(10)]:
            answers = evaluate(context)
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
    compiled = [compile_flag(Flag.of(key, each), "v3") for key, each in flags.items()]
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
