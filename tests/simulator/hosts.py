"""A supervisor and the one device that it keeps a worker on."""

from grainflow_protocol.wire import messages as m
from simulator.network import SILENCE_S, Dialer
from simulator.worker import Worker

_RESTART_S = 0.05
_REBOOT_S = 0.5


class Host:
    def __init__(
        self, world, name, grain_s, *, lanes=1, latency_s=1e-4, bytes_per_s=1e9, memory=1, kind="cpu", uuid="", site=""
    ):
        self.world = world
        self.name = name
        self.grain_s = grain_s  # on one lane; it may be changed at any time
        self.lanes, self.memory, self.kind = lanes, memory, kind
        self.latency_s, self.bytes_per_s = latency_s, bytes_per_s
        self.uuid = uuid  # hosts that have the same one stand for processes on one card
        self.site = site  # and these, for devices of one machine
        self.cold_waves = []  # seconds for which a compile holds up every lane, each time that grains start
        self.warm_at_s = -1.0
        self.is_walled = False  # no direct link to a client can be made
        self.dial_s = 4 * latency_s  # to make one
        self.is_gone = self.is_leaving = False
        self._boot()

    def _boot(self):
        self.is_gone = False
        self.id = self.world.new_id()
        self.dialer = Dialer(self.world, m.Hello("supervisor", self.id, "3"), self, self.latency_s)
        self.worker = Worker(self)

    @property
    def machine(self):
        """The devices that share its fate."""
        return [host for host in self.world.hosts if host is self or (self.site and host.site == self.site)]

    def crash_machine(self):
        for host in self.machine:
            if not host.is_gone:
                host.vanish()
                if not host.is_leaving:
                    self.world.after(_REBOOT_S, host._boot)

    def kill_worker(self, how, suspects=None, timed_out=False, is_deliberate=False):
        if (worker := self.worker) is None:
            return
        self.worker = None
        suspects = worker.suspects() if suspects is None else suspects
        # The broker may hear first from either link.
        worker.stop(self.world.random.uniform(0, 4 * self.latency_s))
        self.dialer.send(m.Died(worker.id, how, suspects, timed_out, is_deliberate))
        self.dialer.flush()
        self.world.after(_RESTART_S, self._restart)

    def _restart(self):
        if self.is_leaving:
            self.vanish()
        elif not self.is_gone and self.worker is None:
            self.worker = Worker(self)

    def vanish(self, noticed_s=0.0):
        self.is_gone = True
        self.dialer.close(noticed_s)
        if self.worker is not None:
            self.worker.stop(noticed_s)
            self.worker = None

    def drain(self):
        self.is_leaving = True
        if self.worker is not None:
            self.worker.leave()

    def partition(self):
        """Each end gives up by its own clock."""
        for dialer in [self.dialer, *([self.worker.dialer] if self.worker else [])]:
            dialer.cut(*(self.world.random.uniform(0.8, 1.2) * SILENCE_S for _ in range(2)))
        self.cut_direct_links(SILENCE_S)

    def cut_direct_links(self, noticed_s):
        for end in self.worker.links.ends.values() if self.worker else ():
            end.cut(noticed_s, 2 * noticed_s)

    def on_message(self, message, payload):
        worker = self.worker
        if not worker or worker.id != message.worker:
            return
        if message.reason or any(each.job == message.handle for each in worker.suspects()):
            self.kill_worker("was restarted", [], is_deliberate=True)

    def on_welcome(self, welcome):
        pass

    def on_served(self):
        pass

    def on_lost(self):
        pass
