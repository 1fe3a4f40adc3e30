"""The overrides in force, held against the sources' flags and against who is asking."""

from collections.abc import Iterable, Iterator

from relay.flags.flag import Flag
from relay.flags.overriding import misfit
from relay.flags.vespa import FlagData
from relay.state.clients import Grant, Scope
from relay.state.delivery import InForce
from relay.state.store import Store


def may_read_reasons(grant: Grant, *, private: bool) -> bool:
    """And authors. On a `private` node, a caller with no key is on this host."""
    return grant.role == "operator" or (private and grant.client_id is None)


def first_misfit(store: Store, data: FlagData) -> str | None:
    """Why an override would have no effect on one of the flags that it lies on, if so."""
    return _first_misfit(data, _covered(store, data))


def in_force(store: Store, scope: Scope, key: str) -> Iterator[InForce]:
    """The live overrides of a key that `scope` may know of, front first."""
    overrides = store.overrides
    layers = (layer for published in overrides.published(key) for layer in published.layers)
    for layer in sorted(layers, key=lambda layer: (layer.rank, -layer.stamp)):
        data = layer.data
        if not _may_know(store, scope, data):
            continue
        flags = [flag for flag in _covered(store, data) if scope.sees(flag.flag_set)]
        standing = layer.stamp / 1e6, _first_misfit(data, flags), not flags
        if record := overrides.own_record(layer):
            yield InForce(
                "store" if layer.rank else "emergency",
                record.data or data,
                record.author,
                *standing,
            )
        elif inherited := overrides.inherited.get(data.override_id):
            yield InForce("inherited", data, inherited.link, *standing)


def _may_know(store: Store, scope: Scope, data: FlagData) -> bool:
    if data.flag_set_id is not None:
        return scope.sees(data.flag_set_id)
    if sets := store.flags.with_key(data.id):
        return any(map(scope.sees, sets))
    return scope.sees_all or store.loaded.value  # Until there are flags, it may be any team's.


def _covered(store: Store, data: FlagData) -> list[Flag]:
    flags = store.flags.with_key(data.id).values()
    return [flag for flag in flags if data.flag_set_id in (None, flag.flag_set)]


def _first_misfit(data: FlagData, flags: Iterable[Flag]) -> str | None:
    problems = (misfit(data, flag.definition()["variants"]) for flag in flags)
    return next(filter(None, problems), None)
