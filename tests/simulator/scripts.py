"""What simulated users do. Each script checks its own answers."""

from grainflow_protocol.errors import Cancelled, ConnectError, GrainTimeout, WorkerLost
from grainflow_protocol.wire.link import payload_bytes
from grainflow_protocol.wire.messages import State, WaitReason
from simulator.work import HostFault, Tally, Work


def check_result(work, index, result, offset=0):
    is_bad_anyway = any(index in bad for bad in (work.raises, work.hangs, work.kills, work.too_large))
    if isinstance(result, WorkerLost) and "crashes" in work.fails_on.values():
        assert is_bad_anyway, (index, result)
    elif isinstance(result, HostFault):
        assert work.may_meet_host_faults or is_bad_anyway, (index, result)
    elif index in work.kills or index in work.hangs or index in work.raises:
        kind = WorkerLost if index in work.kills else GrainTimeout if index in work.hangs else ValueError
        assert isinstance(result, kind), (index, result)
    elif not (index in work.too_large and isinstance(result, ValueError)):  # the larger device may have been away
        assert result == ((index + offset, bytes(work.padding)) if work.padding else index + offset), (index, result)


def check_call(work, call, offset=0):
    outcome = call.outcome()
    if call.loader.reduce:
        assert (outcome.start, outcome.stop) == (0, work.count)
        assert outcome.total == sum(range(offset, offset + work.count))
        return
    assert len(outcome) == work.count
    for index, result in enumerate(outcome):
        check_result(work, index, result, offset)


def run_once(client, work, **options):
    yield (call := client.start(client.prepare(work, **options)))
    check_call(work, call)


def read_stream(client, work, *, ordered, pause_s, stop_after, **options):
    call = client.stream(client.prepare(work, stream=True, **options), ordered=ordered)
    seen = []
    while len(seen) < stop_after:
        yield call
        if (chunk := call.next_chunk()) is None:
            assert (seen if ordered else sorted(seen)) == list(range(work.count))
            return
        for index, result in enumerate(chunk[1], chunk[0]):
            check_result(work, index, result)
            seen.append(index)
        yield pause_s
        # Each new link brings new credit, and a first batch may overshoot it.
        unread = sum(payload_bytes(arrival.payload) for arrival in call.round.arrivals)
        assert unread <= (call.ledger._epoch + 1) * 4 * (call.ledger.spec.window_bytes + 64 * work.padding)
    call.abandon()


def keep_open(client, inner, **options):
    """A job that is idle, with all that it holds, until the same user's other jobs have ended."""
    work = Work(7)
    job = client.prepare(work, rounds=True, **options)
    expected = Tally()
    expected.start(0)
    for is_first in (True, False):
        yield (call := client.start(job, 1))
        expected.step(1)
        check_call(work, call, expected.total if options["state"] is State.CARRIED else 1)
        if is_first:
            yield from inner(client)
    client.abandon(job.ledger)


def run_rounds(client, work, *, count, cancel=None, **options):
    """`cancel` is the number of a round, and how long to let it run."""
    job = client.prepare(work, rounds=True, **options)
    is_carried = options.get("state") is State.CARRIED
    expected = Tally()
    expected.start(0)
    for number in range(count):
        call = client.start(job, argument := number // 2 + 1)
        if cancel and number == cancel[0]:
            yield cancel[1]
            call.cancel()
        yield call
        if isinstance(call.error, Cancelled):
            if is_carried:
                break  # as after an interrupted loop, some grains have stepped
            continue
        expected.step(argument)
        check_call(work, call, expected.total if is_carried else argument)
    else:
        if is_carried:
            yield (call := client.start(job, collect=True))
            assert [(grain.index, grain.total) for grain in call.outcome()] == [
                (index, expected.total) for index in range(work.count)
            ]
    client.abandon(job.ledger)


def run_gang(client, work, *, may_break=False, cancel_after_s=1e9, **options):
    """The user gives up on a gang that is larger than the cluster, and on no other that waits."""
    call, began_s = client.gang(work, **options), client.world.now_s
    while not call.advance():
        is_too_large = call.ledger.waiting and call.ledger.wait_reason <= WaitReason.NEEDS
        if is_too_large or client.world.now_s - began_s > cancel_after_s:
            call.cancel()
        yield max(0.01, (client.world.now_s - began_s) / 200)
    assert max(work.runs.values(), default=1) == 1, "a rank ran again"
    if call.error is None:
        assert not (work.raises or work.crashes or work.hangs)
        results = call.outcome()
        assert [rank for rank, _, _ in results] == list(range(work.count))
        assert all(result[1:] == results[0][1:] for result in results) and len(set(results[0][1])) == work.count
        return results[0][1:]
    causes = {ValueError: work.raises, WorkerLost: work.crashes or may_break, GrainTimeout: work.hangs}
    assert (causes | {ConnectError: may_break, Cancelled: True})[type(call.error)], call.error
    return None
