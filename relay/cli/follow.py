"""For commands that need all that a node holds, and so follow it as a child does."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from relay.cli import Failure
from relay.cli.remote import REFUSED, TIMEOUT_SECS, UNREACHABLE, Remote
from relay.config.load import load_settings
from relay.net.tasks import background
from relay.node import new_state
from relay.state.node import NodeState
from relay.upstream.credentials import Credentials
from relay.upstream.follow import Follower
from relay.upstream.intake import Intake


@asynccontextmanager
async def following(remote: Remote, selector: str = "") -> AsyncIterator[NodeState]:
    """A copy of the node's flags, clients and overrides, kept current as a child's would be.

    It is yielded once it is whole. Raises Failure if the first attempt fails.
    """
    arguments, secure = remote.arguments, remote.address.secure
    scheme = "ws" if remote.address.transport == "websocket" else "grpc"
    source = {
        "uri": f"{scheme}{'s' * secure}://{remote.place}",
        "selector": selector,
        "client_secret": remote.key,
        "empty_grace_secs": 0,
    }
    files = {
        "ca_file": arguments.ca_file,
        "cert_file": arguments.cert_file,
        "key_file": arguments.cert_key_file,
    }
    source |= {name: str(path) for name, path in files.items() if path and secure}
    settings = load_settings(command_line={"sources": [source], "retry": {"max_secs": 2}})
    state, [options] = new_state(settings, node_id=""), settings.sources
    intake = Intake(state, state.store.sources[0], settings, grace_secs=0)
    follower = Follower(state, settings, options, Credentials(options), intake)
    state.settle()
    log = logging.getLogger("relay")
    log.setLevel(logging.ERROR)  # Until it is whole, a problem is a Failure, and is said once.
    async with background() as nursery:
        nursery.start_soon(follower.run)
        await _until_whole(remote, state)
        log.setLevel(logging.WARNING)
        yield state


async def _until_whole(remote: Remote, state: NodeState) -> None:
    with trio.move_on_after(TIMEOUT_SECS):
        while not state.store.loaded.value:
            for kind, message in state.problems.by_subject.values():
                raise Failure(
                    f"{remote.place}: {message}", REFUSED if kind == "rejected" else UNREACHABLE
                )
            await trio.sleep(0.01)
        return
    raise Failure(f"{remote.place} has sent no flags in {TIMEOUT_SECS} s", UNREACHABLE)
