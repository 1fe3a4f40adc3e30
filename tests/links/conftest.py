import pytest

from tests.support.links import TEAM_FLAGS, Authority
from tests.support.nodes import write_flags


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path / "ours")


@pytest.fixture
def stranger(tmp_path):
    return Authority(tmp_path / "theirs")


@pytest.fixture
def team_file(tmp_path):
    return write_flags(tmp_path / "teams.json", TEAM_FLAGS)
