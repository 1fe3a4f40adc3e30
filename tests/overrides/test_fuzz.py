"""Whatever is written or sent as an override is refused, or else can be served and shown."""

import json

import pytest

from relay.flags.evaluation import CompiledFlag
from relay.flags.flag import canonical
from relay.flags.overriding import made_up, overridden
from relay.flags.records import Inherited, Record
from relay.flags.selector import Selector
from relay.flags.vespa import BadFlagData, parse_flag_data
from relay.serve.fleet.flags import overrides_in_force
from relay.state.clients import Scope
from relay.state.in_force import in_force
from relay.state.source import Source
from relay.state.store import Store
from relay.state.view import Lens
from relay.wire.overrides import decode_overrides
from relay.wire.peers import read_json
from tests.support.damage import damaged
from tests.support.overrides import Operator, flag, value_at

ODD_TEXTS = ["0x1p9999", "-0x1p999", "1e999", "nan", "9" * 20, "-0", "1_0", "true", ""]
DATA = {
    "id": "checkout",
    "rules": [
        {"conditions": [{"type": "whitelist", "dimension": "a.b", "values": ODD_TEXTS}]},
        {
            "conditions": [
                {"type": "blacklist", "dimension": "zone", "values": ["eu", "7"]},
                {"type": "relational", "dimension": "v", "predicate": ">= 8.1.2-rc1"},
            ],
            "value": False,
        },
    ],
    "attributes": {"v": "9"},
    "flagSetId": "shop",
    "expiresAt": "2999-01-01T00:00:00Z",
}
RECORD = {"key": "checkout", "flagSet": "shop", "stamp": 1767225600000000, "data": DATA}
LAYER = {"rank": 1, "stamp": 1767225600000000, "data": DATA, "deadline": 32472144000.0}


def from_parent(now=1767225600, **layer):
    entry = {"key": "checkout", "flagSet": "shop", "stamps": [1], "layers": [LAYER | layer]}
    return json.dumps({"now": now, "overrides": [entry]}).encode()


def accepted(read, given):
    found = []
    for variant in damaged(given, 4000):
        try:
            found.append(read(variant))
        except ValueError as error:
            assert str(error)
    assert len(found) > 100
    return found


def test_flag_data_that_parses_compiles_and_evaluates():
    def read(variant):
        try:
            return parse_flag_data(variant)
        except Exception as error:
            assert isinstance(error, BadFlagData)
            raise

    for data in accepted(read, json.dumps(DATA).encode()):
        assert parse_flag_data(canonical(data)) == data
        for compiled in filter(None, [overridden(flag(), [data]), made_up("", "new", [data])]):
            for context in {}, {"a": {"b": 0}, "zone": 7, "v": "8.1"}, {"a": [], "zone": {}}:
                assert not CompiledFlag(compiled, "v2").evaluate(context).error


def serve_and_show(store):
    for for_nodes in False, True:
        view = store.view(Lens(Scope(), Selector(), for_nodes))
    keys = store.overrides.keys()
    shown = [entry for key in keys for entry in in_force(store, Scope(), key)]
    assert len(shown) == len(overrides_in_force(store.overrides, view, reasons=True))


def new_store():
    return Store("id", [Source("parent", (), is_file=False)], context={}, fractional=None)


async def test_what_a_parent_sends_can_be_served_shown_and_saved():
    for records in accepted(decode_overrides, from_parent()):
        (store := new_store()).overrides.inherit("parent", records)
        serve_and_show(store)
        saved = list(store.overrides.inherited)
        assert read_json(canonical(saved), list[Inherited]) == saved


async def test_what_a_replica_sends_can_be_served_and_shown():
    for record in accepted(lambda given: read_json(given, Record), json.dumps(RECORD).encode()):
        (store := new_store()).overrides.stored.merge([record])
        serve_and_show(store)


@pytest.mark.parametrize(
    "odd", [{"rank": -9}, {"stamp": 10**19}, {"deadline": 1e308}, {"now": -1e308}], ids=str
)
def test_numbers_that_no_node_sends_are_refused(odd):
    with pytest.raises(ValueError, match="unreadable overrides"):
        decode_overrides(from_parent(**odd))


async def test_a_node_takes_odd_texts_and_starts_again_with_them(nodes, flag_file):
    node = await (await nodes.start(flag_file)).until_ready()
    await value_at(node)
    rule = DATA["rules"][0] | {"value": False}
    await Operator(node).set(False, members={"rules": [rule]})
    await node.stop()
    await node.start()
    context = {"a": {"b": ODD_TEXTS[0]}}
    answer = await node.request(
        "POST", "/evaluate", json={"flagKey": "checkout", "context": context}
    )
    assert answer.json()["value"] is False
