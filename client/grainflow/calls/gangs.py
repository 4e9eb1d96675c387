"""The call behind `gang`: a job with a grain for each rank, which the broker starts together and ends together."""

from __future__ import annotations

import dataclasses
import time
from typing import Any

from grainflow import options as checks
from grainflow.calls.base import ListCall
from grainflow.calls.prepare import freeze_arguments, prepare
from grainflow.engine.loader import Loader, Submission
from grainflow.ledger.round import RoundLedger
from grainflow.options import GangOptions, Options
from grainflow_protocol.errors import LimitExceeded, NoWorkers
from grainflow_protocol.needs import Needs
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.messages import GangSpec, WaitReason

_EMBEDDED_WAIT_S = 10.0  # nobody else adds workers to an embedded cluster, but one may be restarting


def prepare_gang(function: Any, size: Any, args: tuple[Any, ...], given: GangOptions) -> tuple[Submission, RoundLedger]:
    if (size := checks.positive("size", size)) > limits.GANG_RANKS:
        raise LimitExceeded(f"size is {size}, and the limit is {limits.GANG_RANKS}")
    options, route, oversubscribe = checks.checked_for_gang(given)
    needs = options.get("needs", Needs())
    if route == "nccl" and isinstance(needs, Needs):
        needs = dataclasses.replace(needs, gpu=True)
    plain: Options = {"progress": False, **options, "needs": needs, "lanes": 1}
    submission = prepare("whole", function, range(size), None, plain, gang=GangSpec(size, route, oversubscribe))
    return submission, RoundLedger(freeze_arguments(args, {}))


class GangCall(ListCall):
    def __init__(self, loader: Loader, round: RoundLedger, *, is_embedded: bool) -> None:
        self._can_grow = not is_embedded or "wait" in loader.options
        self._too_large_since_s: float | None = None
        if is_embedded:
            size = loader.items.total
            loader.ledger.remedy = f"An embedded cluster does not grow: gf.LocalCluster({size}) sets its size"
        super().__init__(loader, round)

    def advance(self) -> bool:
        if not self._can_grow:
            self._give_up_if_too_large()
        return super().advance()

    def _give_up_if_too_large(self) -> None:
        ledger, waiting, now_s = self.ledger, self.ledger.waiting, time.monotonic()
        if waiting is None or ledger.wait_reason > WaitReason.NEEDS:
            self._too_large_since_s = None
        elif self._too_large_since_s is None:
            self._too_large_since_s = now_s
        elif now_s - self._too_large_since_s >= _EMBEDDED_WAIT_S:
            remedy = f". {ledger.remedy}" if ledger.wait_reason is WaitReason.WORKERS else ""
            with self.connection:
                ledger.fail(self.round, NoWorkers(f"{ledger.spec.name} cannot run, as {waiting[0]}{remedy}"), now_s)
