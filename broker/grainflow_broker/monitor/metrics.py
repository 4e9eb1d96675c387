"""`/metrics`. Nothing is counted for Prometheus as work goes by: each scrape reads the scheduler."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, SummaryMetricFamily
from prometheus_client.registry import Collector

from grainflow_broker.core import status
from grainflow_broker.core.scheduler import Scheduler
from grainflow_protocol import VERSION
from grainflow_protocol.records import JobRecord, WorkerRecord

_Kind = type[CounterMetricFamily] | type[GaugeMetricFamily]
_COUNTER, _GAUGE = CounterMetricFamily, GaugeMetricFamily

# A value of `None` gives no sample.
_OF_WORKERS: list[tuple[_Kind, str, str, Callable[[WorkerRecord], float | None]]] = [
    (_COUNTER, "worker_grains", "Grains run since it joined.", lambda w: w.grains),
    (_COUNTER, "worker_busy_seconds", "Time spent running grains.", lambda w: w.busy_seconds),
    (_GAUGE, "worker_share_ratio", "Its part of the running rounds, or else of the last.", lambda w: w.share),
    (
        _GAUGE,
        "gpu_utilization_ratio",
        "Part of the time in which a kernel ran.",
        lambda w: None if w.utilization is None else w.utilization / 100,
    ),
    (_GAUGE, "gpu_memory_used_bytes", "Device memory in use, by any process.", lambda w: w.memory_used),
    (_GAUGE, "gpu_memory_total_bytes", "Device memory.", lambda w: w.memory_total),
    (_GAUGE, "gpu_temperature_celsius", "The card's temperature.", lambda w: w.temperature),
    (_GAUGE, "gpu_power_watts", "The card's power draw.", lambda w: w.power),
    (_GAUGE, "gpu_power_limit_watts", "The card's power limit.", lambda w: w.power_limit),
    (
        _GAUGE,
        "gpu_throttled",
        "1 while its clocks are held down, as by power or heat.",
        lambda w: None if w.throttling is None else bool(w.throttling),
    ),
]
_OF_JOBS: list[tuple[str, str, Callable[[JobRecord], float | None]]] = [
    ("job_round", "The number of its latest round.", lambda job: job.round),
    ("job_done_grains", "Grains of that round that are done.", lambda job: job.done),
    ("job_size_grains", "Grains in a round.", lambda job: job.total),
    ("job_left_seconds", "Estimated time to the end of the round.", lambda job: job.seconds_left),
]


class ClusterCollector(Collector):
    def __init__(self, scheduler: Callable[[], Scheduler]) -> None:
        self._scheduler = scheduler

    def collect(self) -> Iterator[Metric]:
        scheduler = self._scheduler()
        now = status.of(scheduler.cluster, time.monotonic())
        yield _family(_GAUGE, "build_info", "The broker's version.", ["version"], [([VERSION], 1)])
        yield from _of_cluster(scheduler)
        yield from _of_workers(now.workers)
        yield from _of_jobs(now.jobs)


def _of_cluster(scheduler: Scheduler) -> Iterator[Metric]:
    history = scheduler.cluster.history
    errors = history.failure_count + sum(round.failures.count for round in scheduler.cluster.running.values())
    yield _by_state(_COUNTER, "jobs_ended", "Jobs that have ended.", history.job_counts)
    yield _COUNTER("grainflow_grain_errors", "Grains that gave their client an error.", errors)
    yield _COUNTER("grainflow_worker_deaths", "Worker processes that died or were stopped.", history.death_count)
    yield SummaryMetricFamily(
        "grainflow_round_seconds", "Rounds that have ended, and their time.", history.round_count, history.round_seconds
    )
    cached_bytes = scheduler.inputs.cached_bytes + scheduler.assets.cached_bytes
    yield _GAUGE("grainflow_cache_bytes", "Programs, items, files and broadcast values that it holds.", cached_bytes)


def _of_workers(workers: list[WorkerRecord]) -> Iterator[Metric]:
    states = dict.fromkeys(("idle", "setup", "busy", "draining", "set aside"), 0) | Counter(
        worker.state for worker in workers
    )
    yield _by_state(_GAUGE, "workers", "Connected workers.", states)
    described = (([w.name, w.host, w.kind, w.device, w.uuid], 1) for w in workers)
    yield _family(_GAUGE, "worker_info", "Its hardware.", ["worker", "host", "kind", "device", "uuid"], described)
    for kind, name, text, value in _OF_WORKERS:
        yield _family(kind, name, text, ["worker", "host"], (([w.name, w.host], value(w)) for w in workers))


def _of_jobs(jobs: list[JobRecord]) -> Iterator[Metric]:
    states = dict.fromkeys(("running", "waiting", "idle"), 0) | Counter(job.state for job in jobs)
    yield _by_state(_GAUGE, "jobs", "Open jobs.", states)
    for name, text, value in _OF_JOBS:
        # Prometheus keeps the label `job` for itself.
        yield _family(_GAUGE, name, text, ["job_name", "job_id"], (([job.name, job.id], value(job)) for job in jobs))


def _by_state(kind: _Kind, name: str, text: str, counts: Mapping[str, int]) -> Metric:
    return _family(kind, name, text, ["state"], (([state], count) for state, count in counts.items()))


def _family(kind: _Kind, name: str, text: str, labels: list[str], samples: Iterable[tuple[list[str], Any]]) -> Metric:
    family = kind(f"grainflow_{name}", text, labels=labels)
    for values, number in samples:
        if number is not None:
            family.add_metric(values, number)
    return family
