"""Short rounds of scripts/drill, and proof that its checker can fail."""

import sys

import pytest
import trio

from tests.support.nodes import ROOT, child_environment

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the drill needs Linux's prlimit")


async def drill(tmp_path, *arguments):
    environment = child_environment({"PYTHON": sys.executable, "TMPDIR": str(tmp_path)})
    done = await trio.run_process(
        [ROOT / "scripts/drill", *arguments], env=environment, capture_stdout=True, check=False
    )
    return done.returncode, done.stdout.decode()


@pytest.mark.parametrize("arguments", [("--faults", "40"), ("--kills", "5")], ids=" ".join)
async def test_a_short_round_passes(tmp_path, arguments):
    status, output = await drill(tmp_path, *arguments)
    assert status == 0 and "Passed" in output, output


async def test_a_planted_bug_is_found(tmp_path):
    status, output = await drill(tmp_path, "--faults", "40", "--plant", "version")
    assert status == 1 and "never published" in output, output
