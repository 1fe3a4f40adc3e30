import pytest

from tests.evaluation.support import SAMPLE
from tests.support.nodes import in_set, write_flags


@pytest.fixture
def sample(tmp_path):
    return write_flags(tmp_path / "sample.json", SAMPLE)


@pytest.fixture
def write_sets(tmp_path):
    """Writes flags in the sets "pay" and "web", which share the key "banner"."""

    def write(pay_banner="off", refund="on"):
        flags = [
            in_set("pay", pay_banner, key="banner"),
            in_set("pay", refund, key="refund"),
            in_set("web", "on", key="banner"),
        ]
        return write_flags(tmp_path / "sets.json", flags)

    return write
