"""`job.trace`: a job's timeline in the Trace Event format, which Perfetto opens."""

from __future__ import annotations

import itertools
import json
import math
import os
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from grainflow.ledger.timeline import Entry
from grainflow_protocol.wire import trace
from grainflow_protocol.wire.messages import RoundSpec

Event = dict[str, Any]
_Report = tuple[float, RoundSpec, list[trace.TraceEvent]]  # when the broker received a report, and the report's events

_DRIFT = 1e-4  # seconds per second by which two hosts' clocks may part
_JOB = 1  # the process that shows the rounds


def write(path: str | os.PathLike[str], name: str, entries: list[Entry], is_whole: bool) -> None:
    rounds, reports = _on_our_clock(entries)
    events = [_label("process", _JOB, 0, name), _label("thread", _JOB, _JOB, "rounds")]
    events += (_span(_JOB, _JOB, _round_name(spec), *times, {}) for spec, times in rounds.items())
    track = _JOB
    for (worker, _), of_worker in sorted(reports.items(), key=lambda pair: (pair[0][0], pair[1][0][0])):
        process = track + 1
        events.append(_label("process", process, 0, worker))
        # Perfetto takes tracks for the threads of one machine, whose numbers are unique.
        for track, (lane, spans) in enumerate(sorted(_lanes(of_worker).items()), process):
            events.append(_label("thread", process, track, f"lane {lane}"))
            events += _lane_events(process, track, spans)
    _to_microseconds([event for event in events if event["ph"] == "X"])
    trace = {"traceEvents": events, "displayTimeUnit": "ms", "otherData": {"job": name, "is_whole": is_whole}}
    with open(os.fspath(path), "w", encoding="utf-8") as file:
        file.write(json.dumps(trace, separators=(",", ":")))


def _on_our_clock(
    entries: list[Entry],
) -> tuple[dict[RoundSpec, tuple[float, float]], dict[tuple[str, int], list[_Report]]]:
    offsets: dict[int, float] = {}
    for message, epoch, received_s, _ in entries:
        offsets[epoch] = min(offsets.get(epoch, math.inf), received_s - message.sent_s)
    rounds: dict[RoundSpec, tuple[float, float]] = {}
    reports: dict[tuple[str, int], list[_Report]] = defaultdict(list)
    for message, epoch, _, _ in entries:
        offset = offsets[epoch]
        began_s, _ = rounds.get(message.round, (message.started_s + offset, 0))
        rounds[message.round] = began_s, message.sent_s + offset
        for worker, id, heard_s, data in message.reports:
            if unpacked := trace.unpack(data):
                reports[worker, id].append((heard_s + offset, message.round, unpacked))
    return rounds, reports


def _lanes(reports: list[_Report]) -> dict[int, list[tuple[float, RoundSpec, trace.TraceEvent]]]:
    """Each event, with what to add to its worker's clock. The quickest report nearby tells that best."""
    offsets = [heard_s - max(event.ended_s for event in unpacked) for heard_s, _, unpacked in reports]
    for order in (range(len(reports)), range(len(reports))[::-1]):
        for before, at in itertools.pairwise(order):
            offsets[at] = min(offsets[at], offsets[before] + _DRIFT * abs(reports[at][0] - reports[before][0]))
    lanes = defaultdict(list)
    for offset, (_, round, unpacked) in zip(offsets, reports, strict=True):
        for event in unpacked:
            lanes[event.lane].append((offset, round, event))
    return lanes


def _lane_events(process: int, track: int, spans: list[tuple[float, RoundSpec, trace.TraceEvent]]) -> Iterator[Event]:
    for offset, round, event in sorted(spans, key=lambda span: span[2].began_s):
        details: dict[str, float] = {"round": round.number}
        if event.grains != trace.LOADING:
            details |= {"first_grain": event.start, "grains": event.grains}
            times = {"device_ms": event.device_s, "transfer_ms": event.transfer_s, "init_ms": event.init_s}
            details |= {key: float(f"{seconds * 1000:.3f}") for key, seconds in times.items()}
        yield _span(process, track, _event_name(event), event.began_s + offset, event.ended_s + offset, details)


def _event_name(event: trace.TraceEvent) -> str:
    if event.grains == trace.LOADING:
        return "load and setup"
    if event.grains > 1:
        return f"grains {event.start}-{event.start + event.grains - 1}"
    return f"grain {event.start}" if event.grains else "unfinished"


def _round_name(round: RoundSpec) -> str:
    return "collect grains" if round.collect else f"round {round.number}"


def _label(kind: str, process: int, track: int, name: str) -> Event:
    return {"ph": "M", "name": f"{kind}_name", "pid": process, "tid": track, "args": {"name": name}}


def _span(process: int, track: int, name: str, began_s: float, ended_s: float, details: dict[str, float]) -> Event:
    return {"ph": "X", "name": name, "pid": process, "tid": track, "ts": began_s, "dur": ended_s, "args": details}


def _to_microseconds(spans: list[Event]) -> None:
    """From two moments in seconds to a start and a length. Perfetto drops spans that overlap on one track."""
    origin_s = min((span["ts"] for span in spans), default=0.0)
    free: dict[int, int] = {}
    for span in spans:
        began = max(round((span["ts"] - origin_s) * 1e6), free.get(span["tid"], 0))
        ended = free[span["tid"]] = max(round((span["dur"] - origin_s) * 1e6), began + 1)
        span["ts"], span["dur"] = began, ended - began
