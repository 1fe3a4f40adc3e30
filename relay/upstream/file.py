"""Flags from a watched file."""

import logging
import math
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from pathlib import Path

import trio

from relay.config.settings import Settings
from relay.flags.document import DocumentReader
from relay.flags.doubts import doubts_about
from relay.flags.errors import BadDocument
from relay.flags.flag import Flag, FlagId
from relay.flags.names import source_hash
from relay.state.freshness import Freshness
from relay.state.source import Lineage
from relay.upstream.intake import Intake
from relay.upstream.link import Link, gather, paced
from relay.watch import watch_file

log = logging.getLogger(__name__)

YAML_SUFFIXES = (".yaml", ".yml")
WARN_AFTER_SECS = 0.5  # Start-up, or the fan-out, goes first.
MAX_DOUBTS = 10  # In the log, for one edit. `relay check` lists them all.


async def follow_file(
    path: Path,
    intake: Intake,
    settings: Settings,
    *,
    task_status: trio.TaskStatus[str | None] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Starts once the file has been read, with why it was refused if it was."""
    name, limit = intake.source.name, settings.max_document_bytes
    reader = DocumentReader(name, limit)
    with intake.open_link(0, name) as link:
        link.freshness = Freshness.current(now=math.inf)  # A file needs no proof of life.
        link.heard_at = math.inf
        link.lineage = Lineage(sources=frozenset([source_hash(name)]), sources_complete=True)
        async with trio.open_nursery() as nursery:
            async for content in watch_file(path, limit):
                await _read_into(link, path, content, reader, limit)
                del content  # It would be held until the next edit.
                edited = link.flags.keys() if link.dirty is None else link.dirty
                intake.review()
                if not link.unreadable:
                    log.info("read %s: %d flags", name, len(link.flags))
                    flags = [*filter(None, map(link.flags.get, edited))]
                    nursery.start_soon(_warn, name, reader, flags)
                task_status.started(link.unreadable)
                task_status = trio.TASK_STATUS_IGNORED


async def _read_into(
    link: Link, path: Path, content: bytes | OSError, reader: DocumentReader, limit: int
) -> None:
    try:
        link.replace(await read_flag_file(path, content, reader, limit))
    except BadDocument as error:
        link.refuse(error)
    except MemoryError:
        link.refuse(BadDocument("there is not enough memory to read it"))
    except Exception as error:  # No edit of a file may stop a node.
        log.exception("a fault of ours stopped the reading of %s", link.name)
        link.refuse(BadDocument(f"an internal error: {type(error).__name__}"))


async def _warn(name: str, reader: DocumentReader, flags: list[Flag]) -> None:
    await trio.sleep(WARN_AFTER_SECS)
    with suppress(MemoryError):
        for doubt in (await doubts(reader, flags))[:MAX_DOUBTS]:
            log.warning("%s: %s", name, doubt)


async def doubts(reader: DocumentReader, flags: Iterable[Flag]) -> list[str]:
    """About the file that was just read, and these flags of it."""
    strays = [
        f'{name[:100]!r} is not inside "flags", so it is not served' for name in reader.strays
    ]
    found = await paced(tuple(doubts_about(flag)) for flag in flags)
    return [*strays, *chain.from_iterable(found)]


async def read_flag_file(
    path: Path, content: bytes | OSError, reader: DocumentReader, max_bytes: int
) -> dict[FlagId, Flag]:
    """Raises BadDocument for any fault."""
    if isinstance(content, OSError):
        raise BadDocument(f"cannot read it: {content.strerror}")
    if path.suffix.lower() in YAML_SUFFIXES:
        content = await from_yaml(content, max_bytes)
    return await gather(reader.read_strictly(content))


async def from_yaml(content: bytes, max_bytes: int) -> bytes:
    from relay.flags.yaml import yaml_to_json

    return await trio.to_thread.run_sync(yaml_to_json, content, max_bytes, abandon_on_cancel=True)
