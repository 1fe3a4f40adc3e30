"""Bulk evaluation shares the event loop, and answers from one version of the flags."""

import trio

from relay.flags.selector import Selector
from relay.serve.evaluation import evaluator
from relay.serve.evaluation.evaluator import Evaluator, Form
from relay.state.clients import Scope
from relay.state.view import Lens
from tests.evaluation.support import STAFF
from tests.support.nodes import flag, write_flags


async def test_other_tasks_run_meanwhile_and_a_change_does_not_tear_the_answer(
    nodes, flag_file, monkeypatch
):
    monkeypatch.setattr(evaluator, "TURN_SECS", -1)  # Each flag uses up a turn.
    flags = {f"{n:02}": flag(targeting=STAFF) for n in range(20)}
    state = (await nodes.start(write_flags(flag_file, flags))).state
    [source] = state.store.sources
    written, answers = [], []

    def write(result, metadata):
        written.append(result.key)
        return result.key.encode()

    async def ask():
        view = state.store.view(Lens(Scope(), Selector()))
        answers.append(b"".join(await Evaluator(state).all(view, {}, Form(write, Selector()))))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(ask)
        while not written:
            await trio.lowlevel.checkpoint()
        assert len(written) < len(flags)
        state.store.commit(source, dict.fromkeys(source.flags))
    await ask()
    assert answers == ["".join(flags).encode(), b""]
