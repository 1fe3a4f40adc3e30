"""set, clear and list, through the node's store or through its emergency file."""

import sys
import time
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec
import trio

from relay.cli import Failure
from relay.cli.override import words
from relay.cli.override.arguments import combined, value_of
from relay.cli.override.node import Node
from relay.cli.remote import REFUSED
from relay.config.errors import nearest
from relay.flags.flag import canonical
from relay.flags.overriding import misfit
from relay.flags.vespa import BadFlagData, FlagData, Rule
from relay.state.delivery import InForce
from relay.storage.emergency import editing_emergency_file, read_emergency_file
from relay.storage.snapshot import peek_at_flags


def set_override(arguments: Namespace) -> None:
    node, key = Node(arguments), arguments.key
    if arguments.emergency:
        _change_the_file(node, arguments, clear=False)
        return
    data = _flag_data(node, arguments, _variants(node, arguments))
    before = _stored(node, key)
    node.put(data, force=arguments.force)
    after = _stored(node, key)
    written = after[0].data if after else data
    print(words.change(written, [entry.data for entry in before if entry not in after]))
    _confirm(node, arguments, written)


def clear_override(arguments: Namespace) -> None:
    node, key = Node(arguments), arguments.key
    if arguments.emergency:
        _change_the_file(node, arguments, clear=True)
        return
    before = _stored(node, key)
    # What is there can be cleared with no --force, though its flag may have gone.
    undefined = not arguments.force and _is_undefined(node, key)
    if undefined and not node.effective(key).overrides:
        overridden = (entry.data.id for entry in node.effective().overrides)
        raise Failure(f"There is no flag {key!r}, and no override of it{nearest(key, overridden)}")
    node.delete(key, force=arguments.force or undefined, reason=arguments.reason)
    after = _stored(node, key)
    print(words.clearing(key, [entry.data for entry in before if entry not in after]))
    _confirm(node, arguments, None)


def list_overrides(arguments: Namespace) -> None:
    node = Node(arguments)
    entries = _in_the_file(node) if arguments.emergency else node.effective().overrides
    if arguments.json:
        sys.stdout.buffer.write(msgspec.json.format(canonical({"overrides": entries})) + b"\n")
    else:
        print("\n".join(map(words.listing, entries)) or "No overrides are in force.")


def _flag_data(node: Node, arguments: Namespace, variants: Mapping[str, Any] | None) -> FlagData:
    expires_at = None
    if arguments.lasts:
        expires_at = datetime.fromtimestamp(round(node.now(), 3), UTC) + arguments.lasts
    try:
        rule = Rule(combined(arguments.when), value_of(arguments.value, variants))
        data = FlagData(arguments.key, (rule,), {}, node.flag_set, expires_at, arguments.reason)
    except BadFlagData as error:
        raise Failure(str(error), exit_code=2) from None
    if problem := misfit(data, variants or {}):
        raise Failure(problem)
    return data


def _variants(node: Node, arguments: Namespace) -> Mapping[str, Any] | None:
    """A slip of the finger is likelier than a flag that no source has, so that comes first."""
    variants = node.variants(arguments.key, force=arguments.force or arguments.emergency)
    if variants is None and not arguments.force:
        raise _no_such_flag(node, arguments.key, node.keys())
    return variants


def _saved_variants(node: Node, arguments: Namespace) -> Mapping[str, Any] | None:
    """As `_variants`, for a node that does not answer. Its snapshots count only if they agree."""
    saved = [] if arguments.force else trio.run(peek_at_flags, node.state_dir)
    flags = [flag for flag in saved if node.flag_set in (None, flag.flag_set)]
    found = [flag.definition()["variants"] for flag in flags if flag.key == arguments.key]
    if saved and not found:
        raise _no_such_flag(node, arguments.key, [flag.key for flag in flags])
    return found[0] if len(set(map(canonical, found))) == 1 else None


def _no_such_flag(node: Node, key: str, keys: Iterable[str]) -> Failure:
    where = "" if node.flag_set is None else f" in the set {node.flag_set!r}"
    guess = nearest(key, keys) or "."
    return Failure(f"There is no flag {key!r}{where}{guess} To make one up, add --force.")


def _stored(node: Node, key: str) -> list[InForce]:
    return [entry for entry in node.effective(key).overrides if entry.layer == "store"]


def _is_undefined(node: Node, key: str) -> bool:
    return node.variants(key, force=True) is None


def _confirm(node: Node, arguments: Namespace, written: FlagData | None) -> None:
    replicas = node.delivery(arguments.key, arguments.wait)
    for replica in replicas:
        _print(words.delivery(replica))
    for replica in replicas:
        _print(words.other_layers(replica, written))
    if behind := [replica.name for replica in replicas if not replica.applied]:
        raise Failure(
            f"not applied by {words.safe(', '.join(behind))}. It is in force on the other "
            "replicas, and spreads by itself once they are in touch"
        )


def _change_the_file(node: Node, arguments: Namespace, *, clear: bool) -> None:
    key, path = arguments.key, node.emergency_file
    try:
        watched = Path(node.effective(key).emergency_file)
    except Failure as error:
        silence: str | None = str(error)
        doubtful = arguments.state_dir or error.exit_code == REFUSED
        if doubtful and not path.parent.is_dir() and not arguments.force:
            advice = "check --config or --state-dir, or add --force to make it"
            raise Failure(f"there is no folder {path.parent}; {advice}", exit_code=2) from None
    else:
        silence = None
        if watched.resolve() != path.resolve():
            raise Failure(f"the node watches {watched}, not {path}; give --config or --state-dir")

    data = None
    if not clear:
        variants = (_saved_variants if silence else _variants)(node, arguments)
        data = _flag_data(node, arguments, variants)
    with _explaining(path):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with editing_emergency_file(path) as flags:
            before = [flags.pop((node.flag_set, key))] if (node.flag_set, key) in flags else []
            if data:
                flags[data.override_id] = data
    print(words.change(data, before) if data else words.clearing(key, before))
    print(f"Wrote {path}. Other replicas have files of their own.")

    if silence:
        print(f"No node has confirmed it ({silence}). One that starts will read the file.")
        _print(
            words.remaining(entry) for entry in _in_the_file(node) if clear and entry.data.id == key
        )
        return
    deadline = time.monotonic() + max(arguments.wait, 1)
    while _from_the_file(node, key) != data:
        if time.monotonic() > deadline:
            raise Failure(f"the node has not applied {path}; see its log or /health/detail")
        time.sleep(0.05)
    here = node.delivery(key, arguments.wait)[0]
    _print([*words.delivery(here), *words.other_layers(here, data)])


def _from_the_file(node: Node, key: str) -> FlagData | None:
    entries = (entry for entry in node.effective(key).overrides if entry.layer == "emergency")
    return next((e.data for e in entries if e.data.flag_set_id == node.flag_set), None)


def _in_the_file(node: Node) -> list[InForce]:
    path = node.emergency_file
    with _explaining(path):
        return [
            InForce("emergency", data, path.name, path.stat().st_mtime)
            for data in read_emergency_file(path).values()
            if node.flag_set is None or data.flag_set_id in (None, node.flag_set)
            if not data.expires_at or data.expires_at.timestamp() > node.now()
        ]


@contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except BadFlagData as error:
        raise Failure(f"{path} is broken, and was left as it is: {error}") from None
    except OSError as error:
        raise Failure(f"cannot use {path}: {error.strerror}") from None


def _print(lines: Iterable[str]) -> None:
    for line in lines:
        print(line, flush=True)
