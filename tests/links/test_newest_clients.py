"""Which clients to believe when another link takes over."""

import pytest

from relay.state.clients import Client, newest_clients


def clients(*entries):
    """Each is "id@node" if that node is in reach, or "id@node@time" if it was last then."""
    parts = (entry.split("@") for entry in entries)
    return tuple(
        Client(name, "sdk", defined_by=node, unreachable_since=float(when[0]) if when else None)
        for name, node, *when in parts
    )


@pytest.mark.parametrize(
    ("held", "told", "believed"),
    [
        ([], ["a@top@1"], ["a@top@1"]),
        (["a@top@5"], ["b@top"], ["b@top"]),
        (["a@top@5"], ["b@top@9"], ["b@top@9"]),
        (["a@top@5"], [], []),
        (["a@top@5"], ["b@top@1", "c@parent"], ["a@top@5", "c@parent"]),
        (["a@top@5", "c@parent@5"], ["b@top@1"], ["a@top@5"]),
        (["c@parent@5"], ["b@top@1", "c@parent"], ["c@parent"]),
        (["a@top@5", "c@parent@5"], ["a@replica@1", "b@replica@1"], ["a@top@5"]),
    ],
)
def test_the_later_news_of_each_node_wins(held, told, believed):
    assert newest_clients(clients(*held), clients(*told), "parent") == clients(*believed)
