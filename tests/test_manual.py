"""The manual, checked against the code. Settings and metrics are checked beside their own tests."""

import fnmatch
import re

import pytest

from relay.cli import COMMANDS
from tests.support.nodes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def rows(page, first_cell):
    lines = (ROOT / "docs" / page).read_text().splitlines()
    cells = ([cell.strip(" `") for cell in line.strip("|").split("|")] for line in lines)
    return [row for row in cells if len(row) > 1 and re.fullmatch(first_cell, row[0])]


async def test_the_endpoints_are_those_that_are_served(nodes, flag_file):
    listed = {row[0]: row[1:-1] for row in rows("endpoints.md", r"/\S+")}
    served = {}
    for route in (await nodes.start(flag_file)).node.server.gate.routes:
        if route.path.startswith("/fleet/"):
            continue  # The page's own files.
        name = next((each for each in listed if fnmatch.fnmatch(route.path, each)), route.path)
        methods, roles = served.setdefault(name, ([], set()))
        methods += getattr(route, "methods", [])
        roles |= {route.need.role} if hasattr(route, "need") else set()
    assert listed == {
        name: [", ".join(methods)] * bool(methods) + [", ".join(roles)]
        for name, (methods, roles) in served.items()
    }


async def test_health_has_the_members_that_are_described(nodes, flag_file):
    listed = {name for row in rows("endpoints.md", r"[a-z_, ]+") for name in row[0].split(", ")}
    assert listed == set(await (await nodes.start(flag_file)).health())


def test_every_command_is_listed():
    listed = rows("getting-started.md", r"[a-z`, ]+")
    assert {name for row in listed for name in row[0].split("`, `")} == set(COMMANDS)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text())
    ):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings}
    assert page.name == "README.md" or f"docs/{page.name}" in PAGES[0].read_text()
