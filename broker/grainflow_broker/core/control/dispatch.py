"""Sends batches to the workers that want them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from grainflow_broker.core.balance import batches, blame, retries, shares, stealing, trials
from grainflow_broker.core.balance.forecast import Forecast
from grainflow_broker.core.control import migration
from grainflow_broker.core.control.inputs import InputCache, pull_items
from grainflow_broker.core.state.grains import SentBatch
from grainflow_broker.core.state.model import Assignment, Job, Round
from grainflow_broker.core.state.readiness import Stage
from grainflow_protocol.wire.messages import Batch, BlobKind, Prepare, Recall
from grainflow_protocol.wire.spans import Span

_READ_AHEAD_S = 0.1
_READ_SHARE_AHEAD_S = 0.4
_OVERDUE_S = 0.02
_ANSWER_S = 0.1  # a worker that is deep in a grain still answers a recall within this
_FRUITLESS_TRIES = 8
_FED_AT_ONCE = 100


class _Demand:
    """The dispatcher's view of one running round."""

    def __init__(self, job: Job, round: Round) -> None:
        self.job = job
        self.round = round
        self.wants_work: dict[Assignment, None] = {}  # would take more, and found none
        self.is_brief = False  # the round is expected to be over in about a round trip
        self.sends_whole_shares = False  # a brief round does, until the first report
        self.cached_forecast: Forecast | None = None

    def forecast(self, now_s: float) -> Forecast:
        if self.cached_forecast is None or not self.cached_forecast.serves_again(now_s):
            self.cached_forecast = Forecast(self.job, self.round, now_s)
        return self.cached_forecast


class Dispatcher:
    """Messages only wake assignments and jobs. `dispatch` then serves them all, once for a whole burst of messages."""

    def __init__(self, inputs: InputCache) -> None:
        self.batch_count = 0
        self._inputs = inputs
        self._demands: dict[Job, _Demand] = {}
        self._woken: dict[Assignment, None] = {}
        self._woken_jobs: dict[Job, None] = {}

    # What the other services tell it

    def start_round(self, job: Job, round: Round) -> None:
        self._demands[job] = _Demand(job, round)

    def share_out(self, job: Job, now_s: float) -> None:
        """Queue a new round's grains by its plan. A stream has no plan: its workers take from the pool in order."""
        demand, working = self._demands[job], job.working()
        for assignment in job.assignments.values() if len(working) < len(job.assignments) else ():
            if assignment.needs_trial:
                self.wake(assignment)
        if job.spec.in_order or not working:
            demand.wants_work = dict.fromkeys(working)
            self.wake_job(job)
            return
        plan, collects = job.plan, demand.round.spec.collect
        if plan is None or collects or job.grains.unsent.count != job.total:
            plan = shares.plan(job, list(job.grains.unsent), now_s, rebalance=not collects)
            demand.is_brief = not collects and shares.is_brief(job, plan)
        else:
            demand.is_brief = job.is_plan_brief
        demand.sends_whole_shares = demand.is_brief
        if not demand.is_brief:
            job.forget_plan()
            if not collects:
                trials.add_to_plan(job, plan)
        for assignment, spans in plan.items():
            for span in spans:
                migration.place(assignment, span, now_s)
        for assignment in working:
            if assignment.share.queue or assignment.readiness.stage is Stage.WANTED:
                self.wake(assignment)
            else:
                demand.wants_work[assignment] = None

    def end_round(self, job: Job) -> None:
        del self._demands[job]

    def is_brief(self, job: Job) -> bool:
        return self._demands[job].is_brief

    @property
    def has_unmet_demand(self) -> bool:
        """Whether an idle worker has found no work. One that is busy is served again when it reports."""
        for demand in self._demands.values():
            for at, assignment in enumerate(demand.wants_work):
                if at > _FRUITLESS_TRIES or not assignment.worker.is_busy:
                    return True
        return False

    @property
    def has_backlog(self) -> bool:
        return bool(self._woken or self._woken_jobs)

    def wake(self, assignment: Assignment) -> None:
        self._woken[assignment] = None

    def wake_job(self, job: Job) -> None:
        """There may be something new for the job's workers that found nothing."""
        self._woken_jobs[job] = None

    def invalidate(self, job: Job) -> None:
        """Something has changed that the forecast did not allow for."""
        if (demand := self._demands.get(job)) is not None:
            demand.cached_forecast = None

    def note_change(self, job: Job) -> None:
        """The same for a change to one worker, which matters little among many."""
        if (demand := self._demands.get(job)) and demand.cached_forecast and not demand.cached_forecast.wear():
            demand.cached_forecast = None

    def note_report(self, assignment: Assignment, *, is_on_round: bool) -> None:
        """Call before the report is recorded. `is_on_round` is for a report on a batch of the running round."""
        job = assignment.job
        demand = self._demands.get(job)
        if demand is None or job.grains.unsent.count or assignment not in demand.wants_work:
            self.wake(assignment)
        if demand is not None and is_on_round:
            demand.sends_whole_shares = False

    def note_requeued(self, job: Job) -> None:
        """Grains that had been sent must be sent again."""
        demand = self._demands[job]
        demand.is_brief = demand.sends_whole_shares = False
        self.note_change(job)
        self.wake_job(job)

    def withdraw(self, assignment: Assignment) -> None:
        """The worker takes no more of the running round, so the others may have its queue."""
        job = assignment.job
        self._demands[job].wants_work.pop(assignment, None)
        job.grains.release(assignment.share)
        self.wake_job(job)

    # Sending batches

    def dispatch(self, now_s: float) -> None:
        """Among many workers it stops early and leaves a backlog, so that the first need not wait for the last."""
        backlog: dict[Assignment, None] = {}
        while (self._woken or self._woken_jobs) and not backlog:
            assignments, self._woken = self._woken, {}
            if len(assignments) > _FED_AT_ONCE:
                backlog = self._woken = dict.fromkeys(itertools.islice(assignments, _FED_AT_ONCE, None))
                assignments = dict.fromkeys(itertools.islice(assignments, _FED_AT_ONCE))
            for assignment in assignments:
                self._feed(assignment, now_s)
            jobs, self._woken_jobs = self._woken_jobs, {}
            for job in jobs:
                self._feed_waiting(job, now_s)
        self._inputs.trim()

    def _feed_waiting(self, job: Job, now_s: float) -> None:
        demand = self._demands.get(job)
        if demand is None or not job.grains.unsent.count:
            return
        if job.spec.in_order:
            trials.start_in_stream(job, demand.round.started_s, now_s)
        # Where the fastest workers find nothing to take from others, the slower would not either.
        tries = _FRUITLESS_TRIES
        waiting: Iterable[Assignment] = demand.wants_work
        if job.blobs.pulls and not demand.round.failures.retrying:
            waiting = itertools.filterfalse(_awaits_items, waiting)
        for assignment in sorted(waiting, key=lambda each: _feeding_order(each, now_s)):
            if tries or assignment.share.queue or demand.round.failures.retrying:
                before = self.batch_count
                self._feed(assignment, now_s)
                is_fruitless = self.batch_count == before and assignment.takes_work
                tries -= bool(tries) and is_fruitless and not assignment.readiness.is_preparing

    def _feed(self, assignment: Assignment, now_s: float) -> None:
        job, share = assignment.job, assignment.share
        demand = self._demands.get(job)
        if demand is None or job.assignments.get(assignment.worker) is not assignment:
            return
        demand.wants_work.pop(assignment, None)
        if assignment.admission.waits_for:
            return
        if not (takes_work := assignment.takes_work) or not assignment.readiness.is_ready or job.is_stalled:
            if takes_work or assignment.needs_trial:
                self._feed_unproven(assignment, demand, now_s)
                if not assignment.readiness.is_preparing:  # one that is loading is woken when it has done so
                    demand.wants_work[assignment] = None
            return
        if demand.sends_whole_shares and share.queue and not share.sent and self._send_share(assignment, demand, now_s):
            demand.wants_work[assignment] = None
            return
        while batches.wants_more(assignment):
            has_none = not job.grains.unsent or (job.total is None and _awaits_source(job))
            if has_none or not self._send_batch(assignment, demand.round, demand.forecast(now_s), now_s):
                demand.wants_work[assignment] = None
                return
            if len(share.sent) == 1 and len(self._woken) > _FED_AT_ONCE:
                self.wake(assignment)  # its second batch can wait until the others have their first
                return

    def _feed_unproven(self, assignment: Assignment, demand: _Demand, now_s: float) -> None:
        """Have a worker load the job if there is something for it, or give one that keeps failing its trial."""
        job, readiness = assignment.job, assignment.readiness
        if job.is_stalled or readiness.is_preparing or not job.grains.unsent:
            return
        if assignment.needs_trial:
            self._send_trial(assignment, demand.round, now_s)
        elif readiness.stage is Stage.WANTED or _could_take(assignment, demand.round, demand.forecast(now_s), now_s):
            self._ask_to_load(assignment, now_s)

    def _ask_to_load(self, assignment: Assignment, now_s: float) -> None:
        assignment.readiness.want()
        if not blame.would_cloud_loading(assignment, now_s) and self._inputs.send_program(assignment):
            assignment.start_clocks(now_s)
            assignment.readiness.ask(now_s)
            assignment.worker.send(Prepare(assignment.job.handle))

    def _send_trial(self, suspect: Assignment, round: Round, now_s: float) -> None:
        job, share = suspect.job, suspect.share
        if share.sent or round.spec.collect or not suspect.health.is_due_for_trial(now_s):
            if share.queue:  # state that was on its way has landed
                job.grains.release(share)
                self.wake_job(job)
            return
        if not suspect.readiness.is_ready:
            self._ask_to_load(suspect, now_s)
            return
        if (span := _front(suspect) or _take_trial(suspect, round, now_s)) is None:
            return
        start, stop = span[0], round.failures.batch_stop(span[0], min(span[1], span[0] + (job.spec.group or 1)))
        if (reach := self._inputs.prepare(suspect, round, start, stop)) == start:
            pull_items(suspect, start, stop, stop - start, 1)
            return
        suspect.health.start_trial(now_s)
        self._send(suspect, start, reach, _even_allowance(job), now_s)
        self.wake(suspect)  # to give up the rest of its queue, if any

    def _send_share(self, assignment: Assignment, demand: _Demand, now_s: float) -> bool:
        """In a brief round, sizing each batch would take longer than running it."""
        job, queue = assignment.job, assignment.share.queue
        start, stop = queue[0]
        if len(queue) > 1 or job.spec.group or assignment.worker.silent_s(now_s):
            return False
        if self._inputs.prepare(assignment, demand.round, start, stop) < stop:
            return False
        self._send(assignment, start, stop, _even_allowance(job), now_s)
        return True

    def _send_batch(self, assignment: Assignment, round: Round, forecast: Forecast, now_s: float) -> bool:
        """Returns whether there was a batch to send."""
        job, share, failures = assignment.job, assignment.share, round.failures
        next_span = _next_in_order if job.spec.in_order else self._next_of_share
        if (span := next_span(assignment, round, forecast, now_s)) is None:
            return False
        start, end = span
        if job.spec.group and share.queue and start not in failures.retrying:
            start, end = job.grains.complete_groups(share, job.spec.group, failures.retrying)
        if not (allowance := batches.result_allowance(job, round, forecast, start)):
            return False
        if share.sent and not batches.is_worth_queueing(assignment, forecast, start, now_s):
            return False
        stop = batches.batch_stop(assignment, round, forecast, (start, end), allowance, now_s)
        if job.spec.group:
            stop = min(stop + -stop % job.spec.group, end)
        if failures.retrying.count or failures.doubted.count:
            if start in failures.doubted and blame.would_cloud_batch(assignment, round, start, now_s):
                return False
            stop = failures.batch_stop(start, stop)
        if job.spec.tunes_group and self._awaits_whole_call(assignment, start, stop):
            return False
        stop = self._inputs.prepare(assignment, round, start, stop)
        if stop < end and job.has_blocks:
            _read_ahead(assignment, forecast, stop, end)
        if stop > start:
            self._send(assignment, start, stop, allowance, now_s)
        return stop > start

    def _awaits_whole_call(self, assignment: Assignment, start: int, stop: int) -> bool:
        """Whether a batch should wait for the rest of a call's items. An iterator's may never come, or not fit."""
        job, inputs = assignment.job, self._inputs
        count = min(batches.tuned_group(assignment), stop - start)
        if job.total is None or count == 1 or inputs.cached_bytes > inputs.cache_bytes // 2:
            return False
        return pull_items(assignment, start, start + count, count, count)

    def _next_of_share(self, assignment: Assignment, round: Round, forecast: Forecast, now_s: float) -> Span | None:
        """The front of the worker's queue, which is refilled from the pool or from a slower worker."""
        job, share = assignment.job, assignment.share
        if round.failures.retrying.count and (retry := retries.next_for(assignment, round, now_s)) is not None:
            return retry
        if _front(assignment) is not None:
            if stealing.should_leave(assignment, round, forecast, share.queue[0][0], now_s):
                if not share.sent:
                    job.grains.release(share)
                    self.wake_job(job)
                return None
        elif assignment.is_receiving_state or not (theft := stealing.choose_more(assignment, round, forecast, now_s)):
            return None
        else:
            if theft.victim is not None:
                job.grains.release_last(theft.victim.share, theft.span[0])
            migration.place(assignment, theft.span, now_s)
        return _front(assignment)

    def _send(self, assignment: Assignment, start: int, stop: int, result_bytes: int, now_s: float) -> None:
        job = assignment.job
        self.batch_count += 1
        assignment.start_clocks(now_s)
        batch = job.grains.dispatch(assignment.share, self.batch_count, start, stop, now_s)
        if batch.round.failures.doubted.count and start in batch.round.failures.doubted:
            job.grains.doubt(assignment.share, batch)
        _tell_worker(assignment, self.batch_count, batch, result_bytes)
        self._inputs.release(job, start, stop)

    # Overdue batches

    def tick(self, job: Job, now_s: float) -> None:
        """Offer work to idle workers again, and recall or copy overdue batches."""
        demand = self._demands[job]
        job.client.connection.flush()
        if not demand.wants_work:
            return
        demand.cached_forecast = None
        self._feed_waiting(job, now_s)
        idle = [
            each
            for each in demand.wants_work
            if each.takes_work
            and not (each.share.sent or each.admission.waits_for or each.worker.is_busy or each.seems_broken)
        ]
        # A stream's pull stays open for as long as its source has nothing more, so only other jobs wait for theirs.
        if idle and not demand.round.spec.collect and (job.spec.in_order or not job.blobs.pulls):
            self._relieve_overdue(demand.round, demand.forecast(now_s), idle, now_s)

    def _relieve_overdue(self, round: Round, forecast: Forecast, idle: list[Assignment], now_s: float) -> None:
        idle.sort(key=lambda each: -forecast.timing(each, now_s)[1])
        for busy in forecast.assignments:
            silent_s = now_s - busy.timing.anchor_s
            if not busy.share.sent or silent_s < _OVERDUE_S or not idle:
                continue
            helper_free_s, helper_pace = forecast.timing(idle[-1], now_s)
            last = next(reversed(busy.share.sent.values()))
            grain_s = last.work / last.remaining.count * helper_pace
            if helper_free_s + grain_s + _OVERDUE_S > forecast.timing(busy, now_s)[0] or last.round is not round:
                continue
            if not busy.timing.is_recalled:
                busy.timing.recalled()
                busy.worker.send(Recall(busy.job.handle))
            elif busy.job.spec.speculate and not last.has_copy and silent_s > _ANSWER_S + busy.timing.latency_s:
                # Any sooner, the recall's answer would overlap the copy, whose results would then be dropped whole.
                self._send_copy(idle.pop(), forecast, last, now_s)

    def _send_copy(self, helper: Assignment, forecast: Forecast, original: SentBatch[Round], now_s: float) -> None:
        job, round = helper.job, original.round
        start, stop = original.remaining.first()
        if not job.grains.undelivered.covers(start, stop) or job.is_stalled:
            return
        if not helper.readiness.is_ready:
            self._ask_to_load(helper, now_s)
            return
        if (reach := self._inputs.prepare(helper, round, start, stop)) < stop:
            pull_items(helper, reach, stop, stop - reach, 1)
        if reach > start:
            self.batch_count += 1
            helper.start_clocks(now_s)
            copy = job.grains.dispatch_copy(helper.share, self.batch_count, original, reach, now_s)
            _tell_worker(helper, self.batch_count, copy, _even_allowance(job))


def _tell_worker(assignment: Assignment, number: int, batch: SentBatch[Round], result_bytes: int) -> None:
    job, spec, round = assignment.job, assignment.job.spec, batch.round
    start, stop = batch.remaining.first()
    assignment.worker.send(
        Batch(
            job.handle,
            number,
            round.spec,
            start,
            stop,
            expected_s=0.0 if round.spec.collect else batches.expected_s(assignment, batch),
            result_bytes=result_bytes,
            isolated=bool(round.failures.suspects) and start in round.failures.suspects,
            hold=spec.reduces and job.results.may_hold and not spec.in_order and not spec.speculate,
            failure_limit=_failure_limit(assignment, round),
            keeps_groups=bool(spec.group) and start not in round.failures.split,
            most_group=job.most_groups.get(assignment.worker.name, 0),
        )
    )


def _take_trial(suspect: Assignment, round: Round, now_s: float) -> Span | None:
    """Set a grain apart for a worker that keeps failing. In a stream it stays in the pool."""
    if suspect.is_receiving_state or suspect.worker.silent_s(now_s) > _OVERDUE_S:
        return None
    if (theft := stealing.choose_trial(suspect, round)) is None or suspect.job.spec.in_order:
        return theft and theft.span
    if theft.victim is not None:
        suspect.job.grains.release_first(theft.victim.share, theft.span[1])
    migration.place(suspect, theft.span, now_s)
    return _front(suspect)


def _failure_limit(assignment: Assignment, round: Round) -> int:
    if assignment.health.is_suspect:
        return int(assignment.admission.exclusion is not None)  # otherwise nobody else could take its grains
    return assignment.health.limit if assignment.job.judges_workers(round) else 0


def _even_allowance(job: Job) -> int:
    return job.spec.window_bytes // (2 * len(job.assignments) + 2)


def _could_take(assignment: Assignment, round: Round, forecast: Forecast, now_s: float) -> bool:
    if assignment.job.spec.in_order:
        return _next_in_order(assignment, round, forecast, now_s) is not None
    if assignment.share.queue or retries.next_for(assignment, round, now_s) is not None:
        return True
    return stealing.choose_more(assignment, round, forecast, now_s) is not None


def _front(assignment: Assignment) -> Span | None:
    if assignment.job.spec.speculate:
        assignment.job.grains.drop_delivered(assignment.share)
    return assignment.share.queue[0] if assignment.share.queue else None


def _awaits_items(assignment: Assignment) -> bool:
    """Whether its next items have been asked for and have not come, so that those of others are no news for it."""
    queue, blobs = assignment.share.queue, assignment.job.blobs
    return bool(queue) and (BlobKind.ITEMS, queue[0][0]) in blobs.pulls and blobs.blocks.find(queue[0][0]) is None


def _awaits_source(job: Job) -> bool:
    """Whether all that a stream has supplied has been sent, and it has been asked for more."""
    first = job.grains.unsent.first()[0]
    return first >= job.blobs.supplied and job.blobs.is_item_requested(first)


def _feeding_order(assignment: Assignment, now_s: float) -> tuple[bool, bool, float]:
    is_on_trial = assignment.timing.is_on_trial or assignment.health.is_suspect
    return assignment.worker.silent_s(now_s) > 0, not is_on_trial, assignment.cold_s + assignment.pace_s


def _next_in_order(assignment: Assignment, round: Round, forecast: Forecast, now_s: float) -> Span | None:
    """A stream has no shares, so that the grain that its reader waits for is never behind another."""
    is_busy_with_another_job = (
        not assignment.share.sent and assignment.worker.silent_s(now_s) > _OVERDUE_S + assignment.timing.latency_s
    )
    if is_busy_with_another_job and any(each.takes_work and not each.worker.is_busy for each in forecast.assignments):
        return None
    untried = retries.first_untried(round, assignment.job.grains.pool)
    if untried is not None and stealing.should_leave(assignment, round, forecast, untried[0], now_s):
        untried = None
    if round.failures.retrying.count and (retry := retries.next_for(assignment, round, now_s)) is not None:
        return min(retry, untried or retry)
    return untried


def _read_ahead(assignment: Assignment, forecast: Forecast, start: int, stop: int) -> None:
    """Pull the items that will be needed soon."""
    in_order, pace = assignment.job.spec.in_order, assignment.pace
    speed = 0.0 if not pace.seconds else forecast.speed if in_order else 1 / pace.seconds
    # A share will be needed whole, but its first grains should not wait for much of it.
    ahead_s = _READ_SHARE_AHEAD_S if pace.is_measured and not in_order else _READ_AHEAD_S
    ahead = int(speed * (ahead_s + 2 * assignment.timing.latency_s))
    lanes = forecast.lanes if in_order else assignment.lanes
    pull_items(assignment, start, stop, ahead, 2 * lanes * batches.tuned_group(assignment))
