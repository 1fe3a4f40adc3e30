"""flagd.sync.v1 in plain text: a change, a hop, a rush of subscribers, and ten thousand of them."""

from benchmarks import fanout
from benchmarks.flags import Flags
from benchmarks.load.crowd import Timing
from benchmarks.load.grpc import FIXED
from benchmarks.load.probe import Probe
from benchmarks.report import Table
from benchmarks.run import Run, if_installed


def faster(table: Table, peer: str, ours: Timing, theirs: Timing, target: float) -> None:
    table.figures[peer] = theirs.figures()
    table.at_least(f"Sooner than {peer}", theirs.secs / ours.secs, target)
    table.at_least(f"Less CPU than {peer}", theirs.cpu / ours.cpu, target)


def deltas(run: Run, table: Table) -> None:
    """One flag of 2,000 changes, for 1,000 delta subscribers"""
    _against_peers(run, table, deltas=True, flagd_target=100)


def snapshots(run: Run, table: Table) -> None:
    """One flag of 2,000 changes, for 1,000 stock subscribers"""
    _against_peers(run, table, deltas=False, flagd_target=20)


def _against_peers(run: Run, table: Table, *, deltas: bool, flagd_target: float) -> None:
    contest = fanout.Contest(run, deltas)
    with (
        contest.relay() as relay,
        contest.relay("snapshots") as below_snapshots,
        contest.send_loop() as send_loop,
        contest.grpcio() as grpcio,
    ):
        ours, fed_snapshots, floor, peer = contest.time(relay, below_snapshots, send_loop, grpcio)
    table.figures["relay"] = ours.figures()
    table.figures["relay, below a backend with no deltas"] = fed_snapshots.figures()
    table.figures["a bare send loop"] = floor.figures()
    table.compare("CPU, against the bare send loop", ours.cpu / floor.cpu)
    faster(table, "grpcio", ours, peer, 2)
    with if_installed(table):
        _, theirs = fanout.of_flagd(run)
        faster(table, "flagd", ours, theirs, flagd_target)
        table.compare("Sooner than flagd, both fed snapshots", theirs.secs / fed_snapshots.secs)


def window(run: Run, table: Table) -> None:
    """One flag of 2,000 changes, for 1,000 stock subscribers with a fixed 64 KiB window"""
    contest = fanout.Contest(run, deltas=False, manner=FIXED)
    with contest.relay() as relay, contest.grpcio() as grpcio:
        ours, theirs = contest.time(relay, grpcio)
    table.figures["relay"] = ours.figures()
    faster(table, "grpcio", ours, theirs, 1.5)


def hop(run: Run, table: Table) -> None:
    """One change through one relay, to one delta subscriber"""
    with fanout.relay(run, Flags(1000)) as few, fanout.relay(run, Flags(100_000)) as many:
        for relay in (few, many):
            fanout.subscribe(run, relay, 1, deltas=True)
        small, large = fanout.in_turns(run, few, many, rounds=15)
    table.figures["1,000 flags"] = small.figures()
    table.figures["100,000 flags"] = large.figures()
    table.at_most("Time at 100,000 flags, against 1,000", large.secs / small.secs, 2)


def connect(run: Run, table: Table) -> None:
    """1,000 stock subscribers connect and get 2,000 flags"""
    timings = []
    for _ in range(1 if run.quick else 3):
        with fanout.relay(run, Flags(fanout.FLAGS)) as relay, relay.crowd.server.measured():
            timings.append(fanout.subscribe(run, relay, deltas=False))
    ours = Timing.median(timings)
    table.figures["relay"] = ours.figures()
    with if_installed(table):
        faster(table, "flagd", ours, fanout.of_flagd(run)[0], 5)


def crowd(run: Run, table: Table) -> None:
    """10,000 subscribers: memory, and the longest wait of a health probe during a change"""
    count = 10_000
    memory, stalls = [], []
    for flags, deltas, rounds in ((10, True, 7), (2000, True, 7), (2000, False, 3)):
        with fanout.relay(run, Flags(flags)) as relay:
            server = relay.crowd.server
            before = server.memory_kb()
            fanout.subscribe(run, relay, count, deltas=deltas)
            with Probe(server.port) as probe:
                probe.longest_wait()
                timing = relay.median(1 if run.quick else rounds)
                stalls.append(probe.longest_wait() * 1000)
            memory.append((server.memory_kb() - before) / count)
        table.figures[f"{flags:,} flags, {'deltas' if deltas else 'stock'}"] = timing.figures() | {
            "longest wait, ms": stalls[-1],
            "idle kB each": memory[-1],
        }
    table.at_most("Memory of an idle subscriber", max(memory), 25, " kB")
    table.at_most("Memory with 2,000 flags, against 10", max(memory[1:]) / memory[0], 1.1)
    table.at_most("Longest wait of a probe", max(stalls), 50, " ms")
