"""The cluster, its peers, its jobs and their rounds. Each keeps its identity, its life cycle and its owners."""

from __future__ import annotations

import math
from collections import deque

from grainflow_broker.core.state.admission import Admission, Exclusion
from grainflow_broker.core.state.blobs import JobBlobs, WorkerBlobs
from grainflow_broker.core.state.connection import Connection
from grainflow_broker.core.state.costs import Costs
from grainflow_broker.core.state.environments import Environments
from grainflow_broker.core.state.failures import Failures
from grainflow_broker.core.state.grains import GrainTable, Load
from grainflow_broker.core.state.health import Health, Record, Records
from grainflow_broker.core.state.history import History, PastRound, RoundTotals
from grainflow_broker.core.state.homes import Homes
from grainflow_broker.core.state.kept import KeptValues
from grainflow_broker.core.state.paces import Pace, PaceMemory
from grainflow_broker.core.state.readiness import Preparation, Programs, Readiness, Stage
from grainflow_broker.core.state.results import ResultWindow
from grainflow_broker.core.state.timing import Timing, WorkerTiming
from grainflow_protocol.wire import features, limits
from grainflow_protocol.wire import messages as m
from grainflow_protocol.wire.spans import Span

Plan = dict["Assignment", list[Span]]

_LONG_SILENCE_S = 0.02
AWAIT_WORKER_S = 60.0  # how long a job that has only failing workers waits for a sound one that loads or has left
AWAIT_RETURN_S = 5.0  # the same for one that had passed no grain, or that an earlier broker may have had
_SETTLED_S = 3.0  # by then an idle worker has freed its cached memory, and a reading has shown it


class Peer:
    """Whoever has said hello on a connection."""

    def __init__(self, connection: Connection, hello: m.Hello) -> None:
        self.connection = connection
        self.hello = hello
        self.send = connection.send


class Supervisor(Peer):
    def __init__(self, connection: Connection, hello: m.Hello) -> None:
        super().__init__(connection, hello)
        self.readings: dict[str, m.Reading] = {}  # by the device's UUID
        self.read_s = 0.0
        self.joined_s = connection.heard_s
        self.requesters: dict[int, Peer] = {}  # the clients that wait for its answers, by the number of each request

    def note_request(self, number: int, asker: Peer) -> None:
        self.requesters[number] = asker

    def take_asker(self, number: int) -> Peer | None:
        return self.requesters.pop(number, None)

    def note_readings(self, readings: dict[str, m.Reading], now_s: float) -> None:
        self.readings, self.read_s = readings, now_s


class Fetcher(Peer):
    """A worker's second link, on which it asks for modules, files and broadcast values."""


class Client(Peer):
    def __init__(self, connection: Connection, hello: m.Hello) -> None:
        super().__init__(connection, hello)
        self.jobs: dict[int, Job] = {}  # by the client's own id for each
        self.has_had_jobs = False
        self._warned_about: set[tuple[str, str]] = set()

    def warn_once(self, worker: str, subject: str, text: str) -> None:
        if (worker, subject) not in self._warned_about:
            self._warned_about.add((worker, subject))
            self.send(m.Warn(text))


class Worker(Peer):
    def __init__(self, connection: Connection, hello: m.Hello, hardware: m.Hardware, name: str, now_s: float) -> None:
        super().__init__(connection, hello)
        self.hardware = hardware
        self.name = name
        own_name = hello.name.rpartition("@")[0] if hello.environment else hello.name
        self._core = (hello.supervisor, own_name) if hello.supervisor else self
        self.free_bytes = hardware.memory  # less what other programs hold
        self.assignments: dict[int, Assignment] = {}  # by the job's handle
        self.is_draining = False
        self.restart_reason = ""  # if it is draining in order to be restarted
        self.back_by_s = math.inf  # and when its new process is given up on
        self.load = Load()
        self.timing = WorkerTiming(now_s)
        self.programs = Programs()
        self.kept = KeptValues()
        self.can_prepare = features.HEALTH in hello.features
        self.missing_features = features.describe_missing(f"worker {name}", hello)
        self.cancelled: dict[int, float] = {}  # jobs whose grains may still be running: by handle, until when they may
        self.gang: Gang | None = None
        self.rank = 0
        self.last_gang: int | None = None  # its handle
        self._to_close: list[int] = []  # handles of finished jobs, which are closed along with the next message

    @property
    def device(self) -> object:
        """A key that is the same for the `--procs` of one card, and for one core's workers in each environment."""
        return self.hardware.uuid or self._core

    @property
    def is_leaving_for_good(self) -> bool:
        """Whether it drains in order to stop, and not in order to restart."""
        return self.is_draining and not self.restart_reason

    @property
    def takes_work(self) -> bool:
        return self.connection.is_open and not self.is_draining

    @property
    def is_busy(self) -> bool:
        return bool(self.load.batches or self.cancelled or self.programs.preparing)

    def silent_s(self, now_s: float) -> float:
        """How long it has been busy without a report, which is also the best guess at how much longer it will be."""
        if not (self.load.batches or self.cancelled or self.programs.preparing):
            return 0.0
        silent_s = now_s - self.timing.heard_s
        if silent_s > _LONG_SILENCE_S and not self.cancelled:  # a job with a limit rests for most of that time
            needs = [each.job.spec.requirements for each in self.assignments.values() if each.share.sent]
            silent_s *= max((1.0 if need is None else need.limit for need in needs), default=1.0)
        return silent_s

    def drain(self) -> None:
        self.is_draining = True

    def expect_back(self, by_s: float) -> None:
        self.back_by_s = by_s

    def note_reading(self, reading: m.Reading, now_s: float) -> None:
        """Memory that is in use on a device while no job is there belongs to other programs."""
        if reading.memory_total is None or reading.memory_used is None:
            return
        free = min(max(reading.memory_total - reading.memory_used, 0), self.hardware.memory)
        is_empty = not any(each.is_loaded for each in self.assignments.values()) and not self.cancelled
        is_settled = not self.timing.grains or now_s - self.timing.heard_s > _SETTLED_S
        if self.kept.values:  # they give way to a job, and nothing tells their size from that of other programs
            is_settled = False
        if free > self.free_bytes or (is_empty and is_settled):
            self.free_bytes = free

    def note_cancelled(self, handle: int, until_s: float) -> None:
        self.cancelled[handle] = until_s

    def note_stopped(self, handle: int) -> None:
        """No cancelled grain of this job is running any more."""
        self.cancelled.pop(handle, None)

    def close_later(self, handle: int) -> None:
        self._to_close.append(handle)

    def close_finished_jobs(self) -> None:
        while self._to_close:
            handle = self._to_close.pop()
            self.send(m.Close(handle, wants_answer=handle in self.cancelled))


class Round:
    """One pass over a job's grains. Where they are is in the job's `GrainTable`."""

    def __init__(self, spec: m.RoundSpec, job: m.JobSpec, now_s: float) -> None:
        self.spec = spec
        self.started_s = now_s
        self.failures = Failures(job.retries, job.group)
        self.totals = RoundTotals(now_s)


class Assignment:
    """One worker's part in one job."""

    def __init__(self, job: Job, worker: Worker, pace: Pace) -> None:
        spec = job.spec
        self.job = job
        self.worker = worker
        self.lanes = worker.hardware.lanes_for(spec) * (spec.group or 1)  # grains that run at once
        self.pace = pace
        self.share = job.grains.add_worker(worker.load, 1.0 if spec.requirements is None else spec.requirements.weight)
        self.timing = Timing(pace, worker.timing.round_trip_s, self.lanes, has_rounds=spec.rounds)
        self.admission = Admission(needs_memory=bool(job.declared_bytes), is_gang=spec.gang is not None)
        self.blobs = WorkerBlobs()
        self.is_loaded = False  # the worker has been told of the job
        self.cold_s = 0.0  # what it counts for that the worker lacks kept values which others have
        self.progress = ""  # its grains' latest report
        self.health = job.record.of(worker.name)
        # Asking costs a round trip, so a worker that is idle and knows the code loads it with its first batch.
        is_known = worker.programs.has(spec) and not (worker.cancelled or worker.programs.preparing)
        is_assumed = is_known or spec.gang is not None or not worker.can_prepare
        self.readiness = Readiness(worker.programs, is_assumed=is_assumed)

    @property
    def takes_work(self) -> bool:
        return self.worker.takes_work and self.admission.exclusion is None and not self.admission.is_shut_out

    @property
    def pace_s(self) -> float:
        """Seconds per unit of work, on the device or on the link, whichever is slower. 0 until it has been timed."""
        seconds, link_s = self.pace.seconds, self.timing.link_pace
        return link_s if 0 < seconds < link_s else seconds

    @property
    def needs_trial(self) -> bool:
        """Whether the job goes on without it until it passes a grain."""
        return (
            self.admission.exclusion is Exclusion.FAILING and self.worker.takes_work and not self.admission.is_shut_out
        )

    @property
    def seems_broken(self) -> bool:
        """It is a suspect, or has failed every grain of the function so far."""
        return self.health.is_suspect or (self.health.streak > 0 and not self.pace.is_measured)

    @property
    def is_using_worker(self) -> bool:
        return bool(self.share.sent) or self.readiness.is_preparing

    @property
    def is_receiving_state(self) -> bool:
        return self in self.job.homes.moves

    @property
    def keeps_returned_grains(self) -> bool:
        """Whether grains that the worker gives back stay in its share, where their items and state are."""
        return self.takes_work and not self.job.spec.in_order

    def can_adopt_from(self, home: Assignment) -> bool:
        """State made on a CPU cannot land on a GPU, since nothing says which of its arrays belong on the device."""
        return not self.job.homes.is_pinned and (home.worker.hardware.is_gpu or not self.worker.hardware.is_gpu)

    def unsent_work(self) -> float:
        """The work that is promised to it and not yet sent."""
        total, share = self.job.costs.total, self.share
        return total(share.queue) + (total(share.awaiting) if share.awaiting.count else 0.0)

    def load(self) -> None:
        if not self.is_loaded:
            self.is_loaded = True
            self.worker.close_finished_jobs()
            self.worker.send(m.Open(self.job.handle, self.job.spec))

    def note_progress(self, text: str) -> None:
        self.progress = text

    def note_batch_ended(self) -> None:
        """If that was the last batch of a cancelled round, the worker need not be restarted."""
        if self.worker.cancelled and all(batch.round is self.job.round for batch in self.share.sent.values()):
            self.worker.note_stopped(self.job.handle)

    @property
    def has_state(self) -> bool:
        """Whether restarting the worker would lose state that the job carries."""
        return self.job.spec.state is m.State.CARRIED and bool(self.share.sent or self.job.homes.spans_on(self))

    def others_health(self) -> list[Health]:
        return [other.health for other in self.job.assignments.values() if other is not self]

    def start_clocks(self, now_s: float) -> None:
        """Call before a batch is dispatched to it. A worker that was idle is busy from now."""
        self.cold_s = 0.0
        if not self.share.sent:
            self.timing.sent_to_idle(now_s)
        if not self.worker.is_busy:
            self.worker.timing.heard(now_s)


class Gang:
    """What a job whose grains are ranks has besides."""

    def __init__(self, job: Job, spec: m.GangSpec) -> None:
        self.job = job
        self.spec = spec
        self.ranks: list[Assignment] = []  # empty until it starts
        self.started_s: float | None = None
        self.cards: dict[int, bytes] = {}  # by rank: how the others can reach it
        self.relayed_bytes = [0] * spec.size  # by sender: what has not yet reached another rank's worker

    def start(self, ranks: list[Assignment], now_s: float) -> None:
        self.ranks, self.started_s = ranks, now_s
        for rank, assignment in enumerate(ranks):
            worker = assignment.worker
            worker.gang, worker.rank, worker.last_gang = self, rank, self.job.handle

    def add_card(self, rank: int, card: bytes) -> None:
        self.cards[rank] = card

    def count_relayed(self, sender: int, change: int) -> None:
        self.relayed_bytes[sender] = max(self.relayed_bytes[sender] + change, 0)


class Job:
    def __init__(self, client: Client, opening: m.Open, handle: int, record: Record, now_s: float) -> None:
        self.client = client
        self.id = opening.job  # its client's name for it
        self.handle = handle  # the workers' name for it
        self.spec = spec = opening.spec
        self.generation = opening.generation
        self.environment = f"{client.hello.environment}/{self.id:x}" if spec.isolate else client.hello.environment
        self.is_staged = spec.state is not m.State.NONE
        self.declared_bytes = 0 if spec.requirements is None else spec.requirements.memory
        self.opened_s = now_s
        self.is_open = True
        self.total: int | None = None
        self.assignments: dict[Worker, Assignment] = {}
        self.gang = None if spec.gang is None else Gang(self, spec.gang)

        self.round: Round | None = None
        self.next_submit: m.Submit | None = None  # waits for a cancelled round's last batches, or for moves
        self.rounds_run = 0
        self.waiting_for = ""
        self.can_rebuild = False  # its client could replay state that is lost
        self.is_stalled = False  # its client owes an answer that its grains cannot do without
        self._warned_about: set[str] = set()
        self.past: deque[PastRound] = deque(maxlen=limits.PAST_ROUNDS)
        self.plan: Plan | None = None  # for the next round, until something happens that it did not allow for
        self.is_plan_brief = False
        self.has_cold_workers = False
        self.most_groups: dict[str, int] = {}  # by worker name, where a call with more grains has ended its process
        self.fractions: dict[str, float] = {}  # each worker's part of the plan

        self.record = record
        self.preparation = Preparation()
        self.costs = Costs()
        self.grains: GrainTable[Round] = GrainTable(self.costs, speculates=spec.speculate)
        self.homes: Homes[Assignment] = Homes()
        self.results = ResultWindow(spec)
        self.blobs = JobBlobs()

    @property
    def has_blocks(self) -> bool:
        """Whether its grains need blocks from the client: items other than a range, or a snapshot."""
        return not self.spec.indexed or bool(self.blobs.base)

    @property
    def is_suspended(self) -> bool:
        """Its client has gone silent, and its state is kept for a while."""
        return not self.client.connection.is_open

    @property
    def has_doubts(self) -> bool:
        """Whether any worker is left out, or soon may be."""
        for each in self.assignments.values():
            if each.admission.exclusion is not None or each.health.is_suspect or each.readiness.is_preparing:
                return True
        return bool(self.preparation.failures)

    def working(self) -> list[Assignment]:
        return [assignment for assignment in self.assignments.values() if assignment.takes_work]

    def judges_workers(self, round: Round) -> bool:
        """Whether exceptions count against their workers. Carried state is not moved for grains that fail for good."""
        is_carried = self.spec.state is m.State.CARRIED and round.spec.number
        return not round.spec.collect and bool(self.spec.retries or not is_carried)

    def may_gain_a_worker(self, now_s: float) -> bool:
        """Whether a worker that is not known to fail the job is loading it, waits for room, or is expected back."""
        for each in self.assignments.values():
            if each.health.is_suspect or each.admission.exclusion is Exclusion.CANNOT_LOAD:
                continue
            is_about_to_ask = each.admission.waits_for and each.admission.asked_s is None and each.worker.takes_work
            if is_about_to_ask or each.worker.restart_reason or not each.worker.connection.is_open:
                return True
            since_s = each.readiness.asked_s if each.readiness.is_preparing else each.admission.blocked_s
            if since_s is not None and now_s - since_s < AWAIT_WORKER_S:
                return True
        return self.preparation.expects_a_worker(now_s)

    def warn_once(self, subject: str, text: str) -> None:
        if subject not in self._warned_about:
            self._warned_about.add(subject)
            self.client.send(m.Warn(text))

    @property
    def cancel_grace_s(self) -> float:
        """How long its cancelled grains may go on before their workers are restarted."""
        if self.spec.cancel_grace_s is not None:
            return self.spec.cancel_grace_s
        has_reported = any(each.progress for each in self.assignments.values())
        return limits.REPORTING_CANCEL_GRACE_S if has_reported else limits.CANCEL_GRACE_S

    def set_cold(self, prices: dict[Assignment, float]) -> None:
        for assignment, cold_s in prices.items():
            if assignment.cold_s and not cold_s:
                self.plan = None
            assignment.cold_s = cold_s
        self.has_cold_workers = any(prices.values())

    def limit_group(self, worker: str, most: int) -> None:
        self.most_groups[worker] = most

    def set_stalled(self, is_stalled: bool) -> None:
        self.is_stalled = is_stalled

    def assign(self, worker: Worker, pace: Pace) -> None:
        self.assignments[worker] = worker.assignments[self.handle] = Assignment(self, worker, pace)

    def unassign(self, assignment: Assignment) -> bool:
        """Returns whether grains that had been sent to it are now back in the pool."""
        del self.assignments[assignment.worker], assignment.worker.assignments[self.handle]
        self.homes.drop_worker(assignment)
        assignment.readiness.move_to(Stage.UNASKED)
        return self.grains.drop_worker(assignment.share)

    def resume(self, client: Client) -> None:
        """Its client is back, on a new link."""
        self.client, self.waiting_for = client, ""
        client.jobs[self.id] = self
        client.has_had_jobs = True
        self.results.reset()

    def say_waiting(self, reason: str, kind: m.WaitReason) -> None:
        if reason != self.waiting_for:
            self.waiting_for = reason
            self.client.send(m.Waiting(self.id, reason, kind))

    def submit(self, submit: m.Submit | None) -> None:
        """Keep a round until it can start. `None` withdraws it."""
        self.next_submit = submit
        if submit is not None:
            self.total, self.can_rebuild = submit.total, submit.can_rebuild

    def set_total(self, total: int) -> None:
        self.total = total
        self.grains.set_total(total)

    def count_round(self) -> None:
        self.rounds_run += 1

    def keep_plan(self, plan: Plan, fractions: dict[str, float], *, is_brief: bool) -> None:
        self.plan, self.fractions, self.is_plan_brief = plan, fractions, is_brief

    def forget_plan(self) -> None:
        self.plan = None


class Cluster:
    """Everything that the broker knows."""

    def __init__(self) -> None:
        # These three are by the id in the peer's hello.
        self.workers: dict[int, Worker] = {}
        self.supervisors: dict[int, Supervisor] = {}
        self.clients: dict[int, Client] = {}
        self.restarting: dict[str, Worker] = {}  # by name, until a new process has joined in its place
        self.jobs: dict[int, Job] = {}  # by handle
        self.running: dict[Job, Round] = {}
        self.environments = Environments()
        self.keepers: dict[Worker, str] = {}  # those with kept values, and the environment that each holds open
        self.paces = PaceMemory()
        self.health = Records()
        self.history = History()

    def add_peer(self, peer: Peer) -> None:
        if isinstance(peer, Worker):
            self.workers[peer.hello.id] = peer
            self.end_restart(peer.name)
        elif isinstance(peer, Supervisor):
            self.supervisors[peer.hello.id] = peer
            self.environments.forget_host(peer.hello.id)
        elif isinstance(peer, Client):
            self.clients[peer.hello.id] = peer
            if peer.hello.environment:
                self.environments.use(m.Provide(peer.hello.environment, peer.hello.env_spec), tries_again=True)

    def find_peer(self, id: int) -> Peer | None:
        return self.workers.get(id) or self.clients.get(id) or self.supervisors.get(id)

    def remove_peer(self, peer: Worker | Supervisor | Client) -> None:
        for peers in (self.workers, self.supervisors, self.clients):
            if peers.get(peer.hello.id) is peer:
                del peers[peer.hello.id]
                if isinstance(peer, Supervisor):
                    self.environments.forget_host(peer.hello.id)
                elif isinstance(peer, Worker):
                    self.note_kept(peer, [], 0.0)
                elif isinstance(peer, Client) and peer.hello.environment:
                    self.environments.release(peer.hello.environment)

    def note_kept(self, worker: Worker, values: list[m.KeptValue], now_s: float) -> None:
        """A worker's environment stays for as long as it keeps any, unless that is for one job alone."""
        worker.kept.update(values, now_s)
        if not values and (held := self.keepers.pop(worker, "")):
            self.environments.release(held)
        elif values and not self.keepers.setdefault(worker, ""):
            environment = self.environments.wanted.get(worker.hello.environment)
            if environment is not None and not environment.order.is_isolated:
                self.environments.use(environment.order)
                self.keepers[worker] = worker.hello.environment

    def begin_restart(self, worker: Worker, reason: str) -> None:
        worker.restart_reason = reason
        self.restarting[worker.name] = worker

    def end_restart(self, name: str) -> None:
        self.restarting.pop(name, None)

    def add_job(self, job: Job) -> None:
        self.jobs[job.handle] = job.client.jobs[job.id] = job
        job.client.has_had_jobs = True
        if job.environment:  # a job whose client has gone silent keeps its workers too
            self.environments.use(m.Provide(job.environment, job.client.hello.env_spec, job.spec.isolate))

    def remove_job(self, job: Job) -> None:
        if job.environment:
            self.environments.release(job.environment)
        job.is_open, job.plan = False, None
        del self.jobs[job.handle], job.client.jobs[job.id]
        for assignment in job.gang.ranks if job.gang else ():
            assignment.worker.gang = None
        for worker, assignment in job.assignments.items():
            del worker.assignments[job.handle]
            job.grains.drop_worker(assignment.share)
            if assignment.readiness.is_preparing:
                assignment.readiness.move_to(Stage.UNASKED)
        job.assignments = {}

    def start_round(self, job: Job, spec: m.RoundSpec, missing: list[Span], now_s: float) -> Round:
        job.round = self.running[job] = round = Round(spec, job.spec, now_s)
        job.next_submit = None
        job.grains.start_round(round, missing)
        job.blobs.forget_requests()
        return round

    def end_round(self, job: Job, past: PastRound | None) -> None:
        """`past` is its record, unless it only collected the grains."""
        failures = self.running.pop(job).failures
        self.history.add_failures(failures.count)
        if failures.count or failures.is_spoiled:
            job.can_rebuild = False
        if past is not None:
            job.past.append(past)
            self.history.add_round(past)
        job.round = None
        job.grains.end_round()
        for assignment in job.assignments.values():
            assignment.timing.end_round()
