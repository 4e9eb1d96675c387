"""What is true of the scheduler after every event."""

from grainflow_protocol.wire import limits
from grainflow_protocol.wire.spans import Spans


def check(scheduler):
    supply = scheduler.supply
    assert supply.cached_bytes <= supply.cache_bytes or len(supply._sizes) == 1
    for worker in scheduler.workers.values():
        assert worker.flight_count == sum(len(seat.flights) for seat in worker.seats.values())
        claims = [seat.job.spec.requirements for seat in worker.seats.values() if seat.flights]
        assert sum(requirements.memory for requirements in claims if requirements) <= worker.hardware.memory
    busy = {}
    for worker in scheduler.workers.values():
        jobs = {seat.job for seat in worker.seats.values() if seat.flights}
        busy.setdefault(worker.hardware.uuid or worker, set()).update(jobs)
    for jobs in busy.values():
        assert len(jobs) < 2 or not any(job.spec.requirements and job.spec.requirements.exclusive for job in jobs)
        assert len(jobs) < 2 or not any(job.gang for job in jobs), "a gang shares a device"
    for job in scheduler.rounds.jobs.values():
        assert job.move_count == sum(len(seat.moves_in) for seat in job.seats.values())
        assert all(home.worker in job.seats for _, _, home in job.homes)
        assert all(seat.kept_bytes <= limits.WORKER_ITEM_BYTES for seat in job.seats.values())
        if job.round is not None:
            _check_round(job, job.round)
        if job.gang is not None:
            _check_gang(job, job.gang, busy)
    assert all(worker.gang is None or worker.gang.job.is_open for worker in scheduler.workers.values())


def _check_gang(job, gang, busy):
    if gang.started_s is None:
        assert not any(seat.flights for seat in job.seats.values())
        return
    workers = [seat.worker for seat in gang.ranks]
    assert not job.round.undealt, "only some ranks are placed"
    assert [(worker.gang, worker.rank) for worker in workers] == [(gang, rank) for rank in range(gang.spec.size)]
    assert gang.spec.oversubscribe or len({worker.device for worker in workers}) == len(workers)
    assert all(busy[worker.device] <= {job} for worker in workers), "a gang lost a device before its end"
    assert all(seat.has_memory for seat in gang.ranks)
    assert max(gang.relayed_bytes) <= 2 * limits.RELAY_WINDOW_BYTES


def _check_round(job, round):
    seats = job.seats.values()
    flights = [flight for seat in seats for flight in seat.flights.values() if flight.round is round]
    assert round.flight_count == len(flights)
    assert round.held_count == sum(seat.held.count for seat in seats)
    waiting = list(round.pool)
    for seat in seats:
        waiting += [*seat.queue, *(move.span for move in seat.moves_in if move.due)]
    out = [span for spans in [*(flight.remaining for flight in flights), *(s.held for s in seats)] for span in spans]
    if job.spec.speculate:
        anywhere = Spans(waiting + out)
        assert all(anywhere.covers(*span) for span in round.undelivered), "a grain is nowhere"
        return
    assert list(Spans(waiting)) == list(round.undealt)
    assert list(Spans(waiting + out)) == list(round.undelivered), "a grain is nowhere"
    assert sum(stop - start for start, stop in waiting + out) == round.undelivered.count, "a grain is in two places"


def check_nothing_is_left(world):
    scheduler = world.broker.scheduler
    assert not scheduler.rounds.jobs and not scheduler.supply.cached_bytes
    assert not any(worker.flight_count or worker.cancelled for worker in scheduler.workers.values())
    assert not scheduler.rounds.placement.gathering.gangs
    for host in world.hosts:
        assert host.is_gone or not (host.is_leaving or host.worker.jobs), host.name
