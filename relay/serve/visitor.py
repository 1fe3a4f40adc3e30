"""A caller that has been let in. Flags are reached through it, so no interface can forget scope."""

import functools
from collections.abc import Mapping
from contextlib import AbstractContextManager

import trio
from grpclib import GRPCError, Status

from relay.flags.names import source_hash
from relay.flags.selector import Selector
from relay.net.peer import Peer
from relay.state.access import Need
from relay.state.clients import Credential, hash_key
from relay.state.node import NodeState
from relay.state.view import Lens, View
from relay.wire.headers import freshness_headers

parse_selector = functools.lru_cache(maxsize=1024)(Selector.parse)


def credential_of(
    headers: Mapping[str, str], peer: Peer, key_in_body: str | None = None
) -> Credential:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    key = token.strip() if scheme.lower() == "bearer" else None
    key = key or headers.get("x-api-key") or key_in_body
    return Credential(hash_key(key) if key else None, peer.certificate_names)


class Visitor:
    __slots__ = ("_state", "credential", "grant", "need")

    def __init__(self, state: NodeState, credential: Credential, need: Need) -> None:
        """Raises GRPCError if the caller may not come in."""
        self.grant = state.access.authorize(credential, need)
        self.credential = credential
        self.need = need
        self._state = state

    def view(self, selector: str = "") -> View:
        """Current until the next checkpoint. Raises BadSelector."""
        return self._state.store.view(Lens(self.grant.scope, parse_selector(selector)))

    def holding(self, selector: str, *, for_nodes: bool = False) -> AbstractContextManager[View]:
        """A view that stays current. Raises BadSelector."""
        return self._state.store.holding(
            Lens(self.grant.scope, parse_selector(selector), for_nodes)
        )

    def require_known_source(self, view: View) -> None:
        """Fail a mistyped `source=` where we can be sure. A team is not told what others have."""
        source, lineage = view.lens.selector.source, self._state.store.lineage.value
        if not source or len(view) or not lineage.sources_complete or not self.grant.scope.sees_all:
            return
        if source_hash(source) not in lineage.sources:
            raise GRPCError(Status.NOT_FOUND, f"there is no source named {source[:200]!r}")


def age_headers(state: NodeState) -> list[tuple[str, str]]:
    """For every response that is made from flags. There are none before there are flags."""
    freshness = state.store.freshness
    return freshness_headers(freshness, trio.current_time()) if freshness else []
