import logging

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
