"""However it got there, a paged document is byte for byte the one written from scratch."""

import random

import msgspec
import pytest

from relay.flags import pages
from relay.flags.flag import Flag
from tests.support.changes import diff


def write_document(flags):
    members = {flag.key: msgspec.Raw(flag.json) for flag in flags}
    return msgspec.json.encode({"flags": members}, order="deterministic")


@pytest.mark.parametrize("seed", range(10))
def test_it_equals_a_fresh_document_after_any_changes(seed, monkeypatch):
    monkeypatch.setattr(pages, "PAGE_FLAGS", 2)  # So that pages often split and empty.
    rng = random.Random(seed)
    keys = [first + second for first in 'aZ"é\U0001f600\uffff' for second in ("", "\n", "0", "z")]

    def some_flags():
        chosen = rng.sample(keys, rng.choice([0, 1, 5, len(keys) - 1, len(keys)]))
        flags = (Flag.of(key, {"metadata": {"flagSetId": rng.choice("aaaab")}}) for key in chosen)
        return {flag.id: flag for flag in flags}

    old = some_flags()
    document = pages.PagedDocument(old.values())
    for _ in range(100):
        assert document.write() == write_document(old.values())
        document.update(diff(old, old := some_flags()))
