"""What a job keeps against a loss: the history of its state, and its checkpoint. The ledger calls this."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from grainflow.ledger.replay import ReplayLog
from grainflow.ledger.round import RoundLedger
from grainflow.shipping.items import Block
from grainflow_protocol.errors import LimitExceeded
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.link import Payload, payload_bytes
from grainflow_protocol.wire.messages import JobSpec, Results, State

if TYPE_CHECKING:
    from grainflow.journal.checkpoint import Checkpoint

log = logging.getLogger("grainflow")


class Recovery:
    def __init__(self, spec: JobSpec, total: int) -> None:
        self.replay = ReplayLog(total) if spec.state is State.CARRIED else None
        self.checkpoint: Checkpoint | None = None
        self._spec = spec
        self._warning = ""  # given only if the job goes on

    @property
    def base(self) -> int:
        return 0 if self.replay is None else self.replay.base

    def wants_snapshot(self, number: int, is_round_waiting: bool) -> bool:
        """Asked before round `number`."""
        replay, checkpoint = self.replay, self.checkpoint
        if replay is None or number <= max(replay.base, checkpoint.snapshot_number if checkpoint else 0):
            return False
        # After a failed round a snapshot waits for the next one, so that Ctrl-C starts no work.
        return (is_round_waiting or not replay.is_broken) and replay.wants_snapshot()

    def load_snapshot(self, number: int) -> None:
        """Take the checkpoint's, once the rounds that it has been through have been given back."""
        replay, checkpoint = self.replay, self.checkpoint
        if replay and checkpoint and checkpoint.is_recording and number == checkpoint.snapshot_number != replay.base:
            replay.rebase(number, checkpoint.snapshot(), 0.0)

    def recall(self, round: RoundLedger) -> None:
        """Give a round that is beginning whatever the checkpoint has of it."""
        if (checkpoint := self.checkpoint) is None or round.spec.snapshot:
            return
        if not checkpoint.is_recording:
            if self._warning:
                log.warning("grainflow: %s", self._warning)
            self._warning = ""
            return
        is_stream = self._spec.paced and not self._spec.reduces
        done, round.recalled = checkpoint.recall(round.spec, round.arguments_digest, lazily=is_stream)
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
        elif self.checkpoint is not None and self.checkpoint.is_recording:
            can_join = round.spec.collect or not self._spec.reduces
            self.checkpoint.keep(round.spec, round.arguments_digest, results, payload, can_join=can_join)

    def end(self, round: RoundLedger) -> None:
        if self.replay is None:
            return
        if round.spec.snapshot:
            self._end_snapshot(round, self.replay)
        elif not round.spec.collect:
            self._end_step(round, self.replay)

    def _end_step(self, round: RoundLedger, replay: ReplayLog) -> None:
        seconds = round.ended_s - round.started_s
        if not (round.missing or round.failures):
            replay.add(round.arguments, 0.0 if round.restored else seconds, round.end)
            return
        why = f"round {round.spec.number} failed or was cancelled part of the way through"
        replay.give_up(why, seconds)
        if self.checkpoint is not None and self.checkpoint.is_recording:
            # Replaying would not give the state that the grains have now.
            self.checkpoint.is_recording = False
            self._warning = f"{self._spec.name} is no longer checkpointed, since {why}: a new run goes on from there"

    def _end_snapshot(self, round: RoundLedger, replay: ReplayLog) -> None:
        if round.missing or round.failures or round.error:
            replay.note_failed_snapshot()
            if (round.failures and not replay.is_broken) or isinstance(round.error, LimitExceeded):
                log.warning(
                    "grainflow: the state of %s could not be saved, so a lost grain replays more rounds",
                    self._spec.name,
                )
            return
        blocks: list[Block] = [
            (start, stop, [part])
            for message, payload, _, _ in round.arrivals
            if isinstance(message, Results)
            for (start, stop), part in zip(message.spans, payload, strict=True)
        ]
        was_rebuilt = round.end is None or round.end.times.init_s
        replay.rebase(round.spec.number, blocks, 0.0 if was_rebuilt else round.ended_s - round.started_s)
        if self.checkpoint is not None and self.checkpoint.is_recording:
            self.checkpoint.keep_snapshot(round.spec.number, blocks)

    def close(self) -> None:
        self.replay = None
        if self.checkpoint is not None:
            self.checkpoint.close()
