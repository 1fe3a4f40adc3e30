"""Overrides, put together: kept by `storage`, shared by `upstream`, and written through `serve`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import trio

from relay.config.settings import Settings
from relay.serve.fanout import Fanout
from relay.serve.operator import OperatorApi
from relay.serve.peers import PeerService
from relay.serve.routes import Route
from relay.state.node import NodeState
from relay.storage.overrides import KeptOverrides
from relay.upstream.peers import Peers


class KillSwitch:
    def __init__(self, state: NodeState, settings: Settings, state_dir: Path) -> None:
        """Loads the saved overrides. Raises BadSetting."""
        self._state, self._private = state, settings.policy().private
        self._kept = KeptOverrides(state, settings, state_dir)
        self._peers = Peers(state, settings)

    @asynccontextmanager
    async def starting(self, nursery: trio.Nursery) -> AsyncIterator[None]:
        """Start the sources within this block.

        Before it, the node is held back until its peers have been asked. After it, flag.db is
        read, so that its values can be checked against the flags.
        """
        await nursery.start(self._peers.run)
        yield
        await nursery.start(self._kept.run)

    def routes(self, fanout: Fanout) -> list[Route]:
        kept, for_peers = self._kept, PeerService(self._state, fanout, private=self._private)
        api = OperatorApi(
            self._state, kept.store, kept.emergency_file, for_peers, self._peers.confirm
        )
        return [*api.routes(), *for_peers.routes()]
