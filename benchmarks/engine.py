"""The engine's overheads on the cpu back end, over encrypted TCP, beside bare pyzmq. compare.py has the peers."""

import time
from statistics import median

from common import SpreadJob, cpu_seconds, main, megabytes, report, tcp_cluster, timed
from comparison.grains import no_op
from floors import echo_cluster

import grainflow as gf


def _beside_floor(case, ours, workers, messages):
    """Medians of 100 calls, in 21 interleaved turns. The floor has our encryption, and only forwards, in Python."""
    with echo_cluster(workers) as floor:
        actions = ours, lambda: floor(messages)
        turns = [[median(timed(action) for _ in range(100)) for action in actions] for _ in range(21)]
    ratio = median(ours_s / floor_s for ours_s, floor_s in turns)
    ours_ms, floor_ms = (1000 * median(column) for column in zip(*turns, strict=True))
    report(case, f"{ratio:.1f} times the floor ({ours_ms:.2f} and {floor_ms:.2f} ms)", 2, ratio <= 2)


def one_grain():
    with tcp_cluster(2) as (client, _):
        _beside_floor("a one-grain `map`", lambda: client.map(no_op, [1]), 2, 1)
        with client.executor() as executor:
            _beside_floor("one `submit` and its result", lambda: executor.submit(no_op, 1).result(), 2, 1)


def empty_round():
    for count in (2, 6):
        with tcp_cluster(count) as (client, _):
            case = f"a round of one no-op on each of {count} workers"
            _beside_floor(case, SpreadJob(client, no_op, range(count)).run, count, count)


def stream_memory():
    count, samples = 10_000_000, []
    with tcp_cluster(2) as (client, processes):
        for result in client.imap(no_op, (item for item in range(count))):
            if result % (count // 100) == 0:
                samples.append(megabytes(processes))
    for role in ("client", "broker", "w-0"):
        early, late = (max(sample[role] for sample in part) for part in (samples[:25], samples[75:]))
        figure = f"peak {early:.0f} MB in the first quarter, {late:.0f} MB in the last"
        report(f"`imap` over 10,000,000 items of a generator: {role}", figure, "flat", late < 1.1 * early)


def idle():
    with tcp_cluster(2) as (client, processes):
        client.map(no_op, range(1000))
        time.sleep(3)
        before_s = cpu_seconds(processes)
        time.sleep(20)
        share = (cpu_seconds(processes) - before_s) / 20
    report("an idle client, broker, supervisor and two workers", f"{share:.2%} of a core", "1%", share < 0.01)


def same_sum():
    def draw(_):
        return gf.rng().standard_normal(1000, dtype="float32")

    sums = set()
    for count in (1, 2, 5):
        with tcp_cluster(count) as (client, _):
            sums.add(client.map_reduce(draw, range(10_000), gf.add, seed=1).tobytes())
    report("a float32 sum on 1, 2 and 5 workers", f"{len(sums)} distinct value", "1", len(sums) == 1)


if __name__ == "__main__":
    main(__doc__, one_grain, empty_round, stream_memory, idle, same_sum)
