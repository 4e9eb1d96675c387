"""How large a batch is, and how many a worker has at once."""

from __future__ import annotations

import math

from grainflow_broker.core.balance.forecast import Forecast, sweep_s
from grainflow_broker.core.state.grains import SentBatch
from grainflow_broker.core.state.model import Assignment, Job, Round
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.spans import Span

_SHORTEST_S = 0.004
_SHORTEST_IN_ORDER_S = 0.001
_SHORTEST_SHARED_S = 0.04
_LONGEST_S = 0.14
_LONGEST_IN_ORDER_S = 0.025  # someone is reading these results as they come
_SWEEPS = 7  # among many workers a batch lasts this many sweeps, so that the broker is mostly idle
_LONGEST_OF_ALL_S = 0.7
_FIRST_PARTS = 16
_LONG_GRAIN_S = 1.0
_MOST_SENT_BATCHES = 32
_MOST_GRAINS = 1 << 20
_COLLECTED_AT_ONCE = 1024


def wants_more(assignment: Assignment) -> bool:
    """Whether the worker could run out of grains before its next report is answered."""
    share, timing = assignment.share, assignment.timing
    if not share.sent:
        return True
    if timing.is_stuck or timing.is_on_trial or len(share.sent) >= _MOST_SENT_BATCHES:
        return False
    if assignment.lanes > 1 and share.sent_grains() < assignment.lanes:
        return True
    if not assignment.pace.is_measured:
        # Where jobs share the worker, one that runs dry loses its turn, so an earlier job's pace has to do.
        return len(share.sent) == 1 and assignment.pace.is_trusted and share.slowdown() > 1
    if len(share.sent) == 1:
        return True
    work_behind_first = share.sent_work() - next(iter(share.sent.values())).work
    return work_behind_first * assignment.pace_s < 1.5 * timing.latency_s


def is_worth_queueing(assignment: Assignment, forecast: Forecast, index: int, now_s: float) -> bool:
    """A grain that waits behind another is committed early. That is a poor trade for long grains, and last ones."""
    job, share = assignment.job, assignment.share
    if (sent_grains := share.sent_grains()) < assignment.lanes:
        return True
    free_s, pace = forecast.timing(assignment, now_s)
    if share.sent_work() * pace / sent_grains > max(_LONG_GRAIN_S, 100 * assignment.timing.latency_s):
        return False
    if job.spec.in_order and index < job.blobs.supplied and free_s > forecast.supplied_end_s:
        return False
    grain_s = job.costs.work(index, index + 1) * pace
    return grain_s < 20 * assignment.worker.timing.round_trip_s or free_s + 3 * grain_s < forecast.end_s


def batch_stop(
    assignment: Assignment, round: Round, forecast: Forecast, span: Span, allowance: int, now_s: float
) -> int:
    """Where the next batch ends, given that the grains of `span` are the worker's to take."""
    job, lanes, (start, stop) = assignment.job, assignment.lanes, span
    count = _COLLECTED_AT_ONCE if round.spec.collect else _count_by_time(assignment, forecast, start, stop, now_s)
    if job.spec.tunes_group and assignment.pace.seconds:
        count = _in_whole_calls(assignment, forecast, count, now_s)
    if job.homes.init_s and job.homes.of(start) is not assignment:
        count = int(min(count, _LONGEST_S / job.homes.init_s))
    idle_lanes = lanes - assignment.share.sent_grains() if lanes > 1 else 1
    count = 1 if assignment.timing.is_on_trial else max(count, idle_lanes)
    if job.spec.in_order and not assignment.pace.is_measured:
        # What an earlier job measured may be far off, and one worker must not take all that there is.
        count = min(count, max(lanes, math.ceil(job.grains.unsent.count / len(forecast.assignments))))
    if grain_bytes := _grain_bytes(job, round):
        count = min(count, int(allowance / grain_bytes))
    return min(stop, start + min(max(count, 1), _MOST_GRAINS))


def _count_by_time(assignment: Assignment, forecast: Forecast, start: int, stop: int, now_s: float) -> int:
    """Batches shrink as the round nears its end, so that little is committed when it matters."""
    job = assignment.job
    if not assignment.pace.seconds:
        # Among many workers, the answer to a first grain is slow to come. What takes too long is given back.
        is_worth_a_guess = forecast.sweep_s > _SHORTEST_S and not job.spec.in_order
        return (stop - start) // _FIRST_PARTS if is_worth_a_guess else 0
    free_s, pace = forecast.timing(assignment, now_s)
    shortest_s = max(_SHORTEST_S, assignment.timing.latency_s / 2, forecast.sweep_s)
    longest_s = _LONGEST_IN_ORDER_S if job.spec.in_order else _LONGEST_S
    if job.rounds_run and assignment.pace.is_steady and not assignment.timing.link_pace:
        longest_s *= 2  # its costs and its pace are both known, and its results are small
    longest_s = max(longest_s, min(_SWEEPS * forecast.sweep_s, _LONGEST_OF_ALL_S))
    if (slowdown := assignment.share.slowdown()) > 1:
        # Other jobs fill any gap that this one leaves, so its last batches need not be small.
        shortest_s, longest_s = slowdown * max(shortest_s, min(_SHORTEST_SHARED_S, longest_s)), slowdown * longest_s
    # The time that is left over must be enough to make up for a wrong estimate.
    part = 0.7 if assignment.pace.is_steady else 0.5 if job.rounds_run else 0.4
    seconds = max(shortest_s, min(part * (forecast.end_s - free_s), longest_s))
    if job.spec.in_order and start < (job.total or job.blobs.supplied):
        shortest_s = _SHORTEST_IN_ORDER_S
        seconds = min(seconds, max(forecast.supplied_end_s - free_s + pace / 2, shortest_s))
    if job.costs.work(start, stop) * pace < seconds + shortest_s / 2:
        return stop - start
    return int(job.costs.index_after(start, seconds / pace)) - start


def expected_s(assignment: Assignment, batch: SentBatch[Round]) -> float:
    """A worker gives back the rest of a batch that takes far longer than this. 0: there is no limit."""
    if assignment.pace.seconds or batch.remaining.count <= assignment.lanes:
        return min(batch.work * assignment.pace.seconds, 1e9)
    return 2 * sweep_s(len(assignment.job.assignments))


def tuned_group(assignment: Assignment) -> int:
    """How many grains the worker should get for one call, where it tunes that."""
    if not assignment.pace.group:
        return 1
    grain_bytes = assignment.job.blobs.item_bytes + assignment.job.results.result_bytes + 1
    return max(min(assignment.pace.group, int(limits.TUNED_GROUP_BYTES / grain_bytes)), 1)


def _in_whole_calls(assignment: Assignment, forecast: Forecast, count: int, now_s: float) -> int:
    """Only the last call is smaller, so that it ends with the other workers' calls."""
    size = tuned_group(assignment) * assignment.lanes
    if count >= size:
        return count - count % size
    free_s, pace = forecast.timing(assignment, now_s)
    end_s = forecast.supplied_end_s if assignment.job.spec.in_order and assignment.job.total else forecast.end_s
    return min(size, max(count, math.ceil((end_s - free_s) / pace)))


def _grain_bytes(job: Job, round: Round) -> float:
    return job.homes.state_bytes if round.spec.collect else job.results.result_bytes


def result_allowance(job: Job, round: Round, forecast: Forecast, index: int) -> int:
    """The bytes of results that a batch from this grain on may make. 0: the client has given no credit for more."""
    grain_bytes, results = _grain_bytes(job, round), job.results
    # Results so large that two per lane overflow the window must still keep every lane busy.
    largest = min(max(grain_bytes, results.value_bytes), limits.PAYLOAD_BYTES)
    window_bytes = max(job.spec.window_bytes, 2 * forecast.lanes * largest)
    if job.spec.tunes_group:  # and so must whole calls
        group = max(map(tuned_group, forecast.sample[0]), default=1)
        window_bytes = max(window_bytes, 2 * (forecast.lanes + 1) * group * largest)
    on_the_way = (job.grains.undelivered.count - job.grains.unsent.count) * grain_bytes
    if results.unread_bytes + on_the_way >= window_bytes and index != results.wanted:
        return 0
    return int(window_bytes / (2 * len(forecast.assignments) + 2)) + limits.KIB
