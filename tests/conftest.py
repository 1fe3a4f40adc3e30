import logging
import signal

import pytest
from hypothesis import HealthCheck, settings

from tests.support.nodes import Nodes, flag, write_flags

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# A run in a shell's background ignores Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """pytest-trio drops the reason of a skip that has passed through a nursery."""
    try:
        return (yield)
    except pytest.skip.Exception as skip:
        cause = skip.__context__
        while isinstance(cause, BaseExceptionGroup):
            cause = cause.exceptions[0]
        raise (cause if isinstance(cause, pytest.skip.Exception) else skip) from None


@pytest.fixture
def nodes(nursery, tmp_path, caplog):
    """Starts nodes, and fails the test if one in this process logged a traceback."""
    caplog.set_level(logging.INFO, "relay")
    nodes = Nodes(nursery, tmp_path)
    try:
        yield nodes
    finally:
        nodes.kill_all()
    assert not [record.getMessage() for record in caplog.records if record.exc_info]
    assert not [node.log for node in nodes.processes if node.process and "Traceback" in node.log]


@pytest.fixture
def flag_file(tmp_path):
    return write_flags(tmp_path / "flags.json", {"checkout": flag("on")})
