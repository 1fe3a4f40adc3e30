"""Values in place of rules, for browsers, phones and providers that do not evaluate for themselves.

One evaluator stands behind OFREP, POST /evaluate and flagd.evaluation. No rule leaves through them.
"""

from collections.abc import Sequence

from relay.serve.evaluation.cors import Cors
from relay.serve.evaluation.evaluator import Evaluator
from relay.serve.evaluation.events import EventStreams
from relay.serve.evaluation.ofrep import Ofrep
from relay.serve.evaluation.plain import PlainEvaluation
from relay.serve.evaluation.rpc import Resolver
from relay.serve.evaluation.sse import RefetchStreams
from relay.serve.evaluation.usage import UsageEndpoint
from relay.serve.fanout import Fanout
from relay.serve.routes import Route
from relay.serve.streams import Streams
from relay.state.node import NodeState


def evaluation_routes(
    state: NodeState, streams: Streams, fanout: Fanout, cors_origins: Sequence[str]
) -> list[Route]:
    """Raises BadSetting for an origin that no browser would send."""
    evaluator, cors = Evaluator(state), Cors(cors_origins)
    refetch = RefetchStreams(state, streams, fanout, cors)
    return [
        *Ofrep(state, evaluator, cors, refetch).routes(),
        *refetch.routes(),
        *PlainEvaluation(state, evaluator, cors).routes(),
        *Resolver(evaluator).routes(),
        *EventStreams(state, streams, fanout).routes(),
        *UsageEndpoint(state).routes(),
    ]
