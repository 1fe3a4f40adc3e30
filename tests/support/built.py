"""The peers that need Go or Maven, which `scripts/clients --build` prepares."""

import pytest

from tests.support.nodes import ROOT


def built(name):
    path = ROOT / "build" / "clients" / name
    return path if path.exists() else pytest.skip(f"{name} is missing: run scripts/clients --build")
