"""Overrides and their delivery in plain lines. What others wrote cannot steer the terminal."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from relay.flags.flag import canonical
from relay.flags.vespa import Condition, FlagData, Rule
from relay.net.errors import printable
from relay.state.delivery import Delivery, InForce

_MAX_NAMED_NODES = 10  # More, and the line that matters would scroll away.
_MAX_LINE = 2000


def safe(text: str) -> str:
    return printable(text, _MAX_LINE)


def change(data: FlagData, before: Sequence[FlagData]) -> str:
    return safe(f"{_name(data)} is now {_effect(data)} (was: {_was(before)})")


def clearing(key: str, before: Sequence[FlagData]) -> str:
    return safe(f"{_name(before[0]) if before else key} is cleared (was: {_was(before)})")


def listing(entry: InForce) -> str:
    since = _time(datetime.fromtimestamp(entry.since, UTC))
    why = f": {entry.data.reason}" if entry.data.reason else ""
    lines = [safe(f"{_name(entry.data)} = {_effect(entry.data)}")]
    lines.append("    " + safe(f"{_layer(entry)}, since {since}{why}"))
    if entry.made_up:
        lines.append("    No source has this flag. If the key or the set is misspelt, it misses.")
    if entry.problem:
        lines.append("    " + safe(f"NO EFFECT: {entry.problem}"))
    return "\n".join(lines)


def delivery(replica: Delivery) -> Iterator[str]:
    name = safe(replica.name)
    if not replica.applied:
        yield f"{name}: NOT APPLIED: {safe(replica.problem or 'the write has not reached it')}"
        return
    yield f"{name}: applied, and sent to {replica.sent} of {_subscribers(replica.subscribers)}"
    applied = [node for node in replica.nodes if node.applied]
    for node in applied[:_MAX_NAMED_NODES]:
        yield f"    {safe(node.name)}: applied ({_subscribers(node.subscribers)})"
    if more := applied[_MAX_NAMED_NODES:]:
        total = sum(node.subscribers for node in more)
        yield f"    and {len(more)} more: applied ({_subscribers(total)})"
    for node in replica.nodes:
        if (silence := node.last_contact_secs) is not None:
            yield f"    {safe(node.name)}: NOT APPLIED: out of contact for {silence} s"
        elif not node.applied:
            yield f"    {safe(node.name)}: NOT CONFIRMED"


def other_layers(replica: Delivery, written: FlagData | None) -> Iterator[str]:
    """What lies in front of the override that was just written, or is left after a clear."""
    for entry in replica.in_force:
        if written is None:
            yield safe(f"On {replica.name}: {remaining(entry)}")
        elif entry.data == written:
            return
        elif None in (sets := {entry.data.flag_set_id, written.flag_set_id}) or len(sets) == 1:
            yield safe(f"On {replica.name}, {_layer(entry)} comes first: {_effect(entry.data)}")


def remaining(entry: InForce) -> str:
    data = entry.data
    return safe(f"{_name(data)} is still overridden by {_layer(entry)}: {_effect(data)}")


def _name(data: FlagData) -> str:
    return f"{data.id} in {data.flag_set_id}" if data.flag_set_id else data.id


def _layer(entry: InForce) -> str:
    return {
        "emergency": f"the emergency file ({entry.by})",
        "store": f"the operator store ({entry.by})",
        "inherited": f"a parent ({entry.by})",
    }[entry.layer]


def _was(before: Sequence[FlagData]) -> str:
    return "; ".join(map(_effect, before)) or "no override"


def _effect(data: FlagData) -> str:
    until = f", until {_time(data.expires_at)}" if data.expires_at else ""
    return (", else ".join(map(_rule, data.rules)) or "unchanged") + until


def _rule(rule: Rule) -> str:
    value = "unchanged" if rule.value is None else canonical(rule.value).decode()
    conditions = " and ".join(map(_condition, rule.conditions))
    return f"{value} when {conditions}" if conditions else value


def _condition(condition: Condition) -> str:
    if condition.type == "relational":
        return condition.dimension + "".join(condition.comparison())
    operator = "=" if condition.type == "whitelist" else "!="
    return f"{condition.dimension}{operator}{','.join(condition.values)}"


def _time(instant: datetime) -> str:
    return f"{instant.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def _subscribers(count: int) -> str:
    return f"{count} subscriber{'s' * (count != 1)}"
