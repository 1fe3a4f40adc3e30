"""Fan-out over the links of a real network: TLS and WebSocket."""

from benchmarks import fanout
from benchmarks.flags import Flags
from benchmarks.load.child import GrpcChild, WebSocketChild
from benchmarks.load.client import Endpoint
from benchmarks.report import Table
from benchmarks.rows.sync import faster
from benchmarks.run import Run, if_installed


def tls_deltas(run: Run, table: Table) -> None:
    """One flag of 2,000 changes, for 1,000 delta subscribers over TLS"""
    _over_tls(run, table, deltas=True, grpcio_target=2)


def tls_snapshots(run: Run, table: Table) -> None:
    """One flag of 2,000 changes, for 1,000 stock subscribers over TLS"""
    _over_tls(run, table, deltas=False, grpcio_target=1)


def _over_tls(run: Run, table: Table, *, deltas: bool, grpcio_target: float) -> None:
    contest = fanout.Contest(run, deltas, tls=True)
    with fanout.relay(run, Flags(fanout.FLAGS), tls=True) as relay, contest.grpcio() as grpcio:
        before = relay.crowd.server.memory_kb()
        joining = contest.subscribe(relay)
        ours, theirs = contest.time(relay, grpcio)
        memory = (relay.crowd.server.memory_kb() - before) / fanout.SUBSCRIBERS
    table.figures["relay"] = ours.figures()
    table.compare("CPU for a subscriber to join", 1000 * joining.cpu / fanout.SUBSCRIBERS, " ms")
    table.at_most("Memory of a subscriber afterwards", memory, 80, " kB")
    faster(table, "grpcio", ours, theirs, grpcio_target)
    with if_installed(table):
        faster(table, "flagd", ours, fanout.of_flagd_over_tls(run), 10)


def websocket(run: Run, table: Table) -> None:
    """One flag of 2,000 changes, for 1,000 child nodes over WebSocket"""
    with (
        fanout.relay(run, Flags(fanout.FLAGS)) as one,
        fanout.relay(run, Flags(fanout.FLAGS)) as other,
    ):
        one.join(fanout.SUBSCRIBERS, lambda _: WebSocketChild(Endpoint(one.crowd.server.port)))
        other.join(fanout.SUBSCRIBERS, lambda _: GrpcChild(Endpoint(other.crowd.server.port)))
        ours, over_grpc = fanout.in_turns(run, one, other, rounds=6)
    table.figures["WebSocket"] = ours.figures()
    table.figures["gRPC"] = over_grpc.figures()
    table.at_most("Time, against gRPC", ours.secs / over_grpc.secs, 2)
    table.at_most("CPU, against gRPC", ours.cpu / over_grpc.cpu, 2)
