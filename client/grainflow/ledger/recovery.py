"""What a job keeps against a loss: the log from which its state is replayed, and its journal."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from grainflow.ledger.replay import ReplayLog
from grainflow.ledger.requests import Block, Journal
from grainflow.ledger.round import Recalled, RoundLedger
from grainflow_protocol.errors import LimitExceeded
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.link import Payload, payload_bytes
from grainflow_protocol.wire.messages import JobSpec, Results, State
from grainflow_protocol.wire.spans import Spans


class Recovery:
    def __init__(self, spec: JobSpec, total: int, journal: Journal | None) -> None:
        self.replay = ReplayLog(total) if spec.state is State.CARRIED else None
        self.warn: Callable[[str], None] = lambda text: None
        self._journal = journal
        self._spec = spec
        self._warning = ""  # this warning is given only if the job runs another round

    @property
    def is_journal_behind(self) -> bool:
        return self._journal is not None and self._journal.is_behind

    @property
    def base(self) -> int:
        return 0 if self.replay is None else self.replay.base

    @property
    def can_rebuild(self) -> bool:
        return self.replay is None or self.replay.can_rebuild

    def wants_snapshot(self, number: int, is_round_waiting: bool) -> bool:
        """Asked before round `number`."""
        replay, journal = self.replay, self._journal
        if replay is None or number <= max(replay.base, journal.snapshot_number if journal else 0):
            return False
        # After a failed round a snapshot waits for the next one, so that Ctrl-C starts no work.
        return (is_round_waiting or not replay.is_broken) and replay.wants_snapshot()

    def begin(self, round: RoundLedger) -> bool:
        """Returns whether the journal must be asked what it has of this round."""
        if self._journal is None or round.spec.snapshot:
            return False
        if self._warning:
            self.warn(self._warning)
            self._warning = ""
        return self._journal.is_recording

    def needs_saved_snapshot(self, number: int) -> bool:
        """The journal's snapshot is taken up once the rounds that it has been through have been given back."""
        return bool(self.replay and self._journal and number == self._journal.snapshot_number != self.replay.base)

    def restore(self, round: RoundLedger, snapshot: list[Block] | None, done: Spans, recalled: deque[Recalled]) -> None:
        if snapshot is not None and self.replay is not None:
            self.replay.rebase(round.spec.number, snapshot, 0.0)
        round.recalled = recalled
        round.restored = round.delivered = done.count
        for span in done:
            round.missing.remove(*span)
        if self.replay is not None and not round.spec.collect:
            self.replay.note_results(list(done))

    def keep(self, round: RoundLedger, results: Results, payload: Payload) -> None:
        if self.replay is not None:
            self.replay.note_results(results.spans)
        if round.spec.snapshot:
            round.size += payload_bytes(payload)
            if round.size > limits.SNAPSHOT_BYTES:
                raise LimitExceeded(f"it takes more than {limits.SNAPSHOT_BYTES >> 30} GiB")
        elif self._journal is not None and self._journal.is_recording:
            can_join = round.spec.collect or not self._spec.reduces
            self._journal.keep(round.spec, round.arguments_digest, results, payload, can_join=can_join)

    def end(self, round: RoundLedger) -> None:
        if self.replay is None:
            return
        if round.spec.snapshot:
            self._end_snapshot(round, self.replay)
        elif not round.spec.collect:
            self._end_step(round, self.replay)
        elif round.delivered:
            self.replay.note_state_seen()

    def _end_step(self, round: RoundLedger, replay: ReplayLog) -> None:
        seconds = round.ended_s - round.started_s
        if not (round.missing or round.failures):
            replay.add(round.arguments, 0.0 if round.restored else seconds, round.end)
            return
        why = f"round {round.spec.number} failed or was cancelled part of the way through"
        if round.failures or round.failure:
            replay.give_up(why, seconds)
        else:
            replay.add_cancelled(round.arguments, round.missing, why, seconds)
        if self._journal is not None and self._journal.is_recording:
            # Replaying would not give the state that the grains have now.
            self._journal.stop_recording()
            self._warning = f"{self._spec.name} is no longer checkpointed, since {why}: a new run goes on from there"

    def _end_snapshot(self, round: RoundLedger, replay: ReplayLog) -> None:
        if round.missing or round.failures or round.error:
            replay.note_failed_snapshot()
            if (round.failures and not replay.is_broken) or isinstance(round.error, LimitExceeded):
                self.warn(f"the state of {self._spec.name} could not be saved, so a lost grain replays more rounds")
            return
        blocks: list[Block] = [
            (start, stop, [part])
            for message, payload, *_ in round.arrivals
            if isinstance(message, Results)
            for (start, stop), part in zip(message.spans, payload, strict=True)
        ]
        was_rebuilt = round.end is None or round.end.times.init_s
        replay.rebase(round.spec.number, blocks, 0.0 if was_rebuilt else round.ended_s - round.started_s)
        if self._journal is not None and self._journal.is_recording:
            self._journal.keep_snapshot(round.spec.number, blocks)

    def close(self) -> bool:
        """Returns whether there is a journal to close."""
        self.replay = None
        return self._journal is not None
