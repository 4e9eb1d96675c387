"""What is true of the scheduler after every event."""

from grainflow_protocol.wire import limits
from grainflow_protocol.wire.spans import Spans


def check(scheduler):
    cluster, inputs = scheduler.cluster, scheduler.inputs
    assert inputs.cached_bytes <= inputs.cache_bytes or len(inputs._sizes) == 1
    busy = {}
    for worker in cluster.workers.values():
        assert worker.load.batches == sum(len(each.share.sent) for each in worker.assignments.values())
        assert worker.gang is None or worker.gang.job.is_open
        jobs = {each.job for each in worker.assignments.values() if each.share.sent}
        assert sum(job.declared_bytes for job in jobs) <= worker.hardware.memory
        busy.setdefault(worker.device, set()).update(jobs)
    for jobs in busy.values():
        assert len(jobs) < 2 or not any(job.spec.requirements and job.spec.requirements.exclusive for job in jobs)
        assert len(jobs) < 2 or not any(job.gang for job in jobs), "a gang shares a device"
    for job in cluster.jobs.values():
        job.grains.check()
        assert all(home.worker in job.assignments for _, _, home in job.homes)
        for assignment in job.assignments.values():
            assert assignment.blobs.kept_bytes <= limits.WORKER_ITEM_BYTES
            for span in assignment.share.awaiting:
                assert Spans(move.span for move in job.homes.moves[assignment]).covers(*span), "no state will come"
        if job.gang is not None:
            _check_gang(job, job.gang, busy)


def _check_gang(job, gang, busy):
    if gang.started_s is None:
        assert not any(each.share.sent for each in job.assignments.values())
        return
    workers = [each.worker for each in gang.ranks]
    assert not job.grains.unsent, "only some ranks are placed"
    assert [(worker.gang, worker.rank) for worker in workers] == [(gang, rank) for rank in range(gang.spec.size)]
    assert gang.spec.oversubscribe or len({worker.device for worker in workers}) == len(workers)
    assert all(busy[worker.device] <= {job} for worker in workers), "a gang lost a device before its end"
    assert all(each.admission.has_memory for each in gang.ranks)
    assert max(gang.relayed_bytes) <= 2 * limits.RELAY_WINDOW_BYTES


def check_nothing_is_left(world):
    scheduler = world.broker.scheduler
    assert not scheduler.cluster.jobs and not scheduler.inputs.cached_bytes
    assert not any(worker.load.batches or worker.cancelled for worker in scheduler.cluster.workers.values())
    assert not scheduler.placement.gang_queue.gangs
    for host in world.hosts:
        assert host.is_gone or not (host.is_leaving or host.worker.jobs), host.name
        assert host.is_gone or not host.worker.transfers.transfers, host.name
    for client in [client for client in world.clients if not client.dialer.is_closed]:
        client.transfers.sweep()
        assert client.transfers.is_empty
