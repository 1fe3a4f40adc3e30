"""Fan-out over the links of a real network: TLS and WebSocket."""

from benchmarks import fanout
from benchmarks.flags import Flags
from benchmarks.load.child import GrpcChild, WebSocketChild
from benchmarks.load.client import Endpoint
from benchmarks.load.crowd import Timing
from benchmarks.report import Table
from benchmarks.rows.sync import faster
from benchmarks.run import Run, if_installed


def tls_deltas(run: Run, table: Table) -> None:
    """One flag of 2,000 changes, for 1,000 delta subscribers over TLS"""
    _over_tls(run, table, deltas=True, rounds=41, grpcio_target=2)


def tls_snapshots(run: Run, table: Table) -> None:
    """One flag of 2,000 changes, for 1,000 stock subscribers over TLS"""
    _over_tls(run, table, deltas=False, rounds=9, grpcio_target=1)


def _over_tls(run: Run, table: Table, *, deltas: bool, rounds: int, grpcio_target: float) -> None:
    with fanout.relay(run, Flags(fanout.FLAGS), tls=True) as relay:
        before = relay.crowd.server.memory_kb()
        fanout.subscribe(run, relay, deltas=deltas, tls=True)
        ours = relay.median(run.rounds(rounds))
        memory = (relay.crowd.server.memory_kb() - before) / fanout.SUBSCRIBERS
    table.figures["relay"] = ours.figures()
    table.at_most("Memory of a subscriber afterwards", memory, 80, " kB")
    faster(table, "grpcio", ours, fanout.of_grpcio(run, deltas=deltas, tls=True), grpcio_target)
    with if_installed(table):
        faster(table, "flagd", ours, fanout.of_flagd_over_tls(run), 10)


def websocket(run: Run, table: Table) -> None:
    """One flag of 2,000 changes, for 1,000 child nodes over WebSocket"""

    def to_children(kind: type[GrpcChild | WebSocketChild]) -> Timing:
        with fanout.relay(run, Flags(fanout.FLAGS)) as relay:
            address = Endpoint(relay.crowd.server.port)
            relay.join(fanout.SUBSCRIBERS, lambda _: kind(address))
            return relay.median(run.rounds(41))

    ours, over_grpc = to_children(WebSocketChild), to_children(GrpcChild)
    table.figures["WebSocket"] = ours.figures()
    table.figures["gRPC"] = over_grpc.figures()
    table.at_most("Time, against gRPC", ours.secs / over_grpc.secs, 2)
    table.at_most("CPU, against gRPC", ours.cpu / over_grpc.cpu, 2)
