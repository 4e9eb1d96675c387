"""The clock, and everything that lives by it."""

import heapq
import itertools
import math
import random
from unittest import mock

from grainflow.shipping import items
from grainflow_protocol.wire import limits
from simulator import invariants
from simulator.client import Client
from simulator.hosts import Host
from simulator.network import Broker


class World:
    def __init__(
        self, seed=0, *, jitter=0.0, is_checked=True, charges_broker=False, cache_bytes=limits.BROKER_CACHE_BYTES
    ):
        self.charges_broker = charges_broker  # its real CPU time passes, so no two histories are the same
        self.random = random.Random(seed)
        self.now_s = 0.0
        self.reading_s = 0.0  # how long a client takes to answer a pull
        self.sent_crc = 0  # of all the frames that brokers have sent
        self.works, self.hosts, self.clients, self.dialers = {}, [], [], []
        self.new_id = itertools.count(1).__next__
        self._jitter, self.is_checked, self._cache_bytes = jitter, is_checked, cache_bytes
        self._events = []
        self._order = itertools.count()
        self.start_broker()

    def at(self, when_s, action, *arguments):
        heapq.heappush(self._events, (when_s, next(self._order), action, arguments))

    def after(self, seconds, action, *arguments):
        self.at(self.now_s + seconds, action, *arguments)

    def noise(self):
        return self.random.lognormvariate(0, self._jitter) if self._jitter else 1.0

    def add_host(self, grain_s, **details):
        self.hosts.append(Host(self, f"w{len(self.hosts)}", grain_s, **details))
        return self.hosts[-1]

    def add_client(self, script, **details):
        self.clients.append(Client(self, script, **details))
        return self.clients[-1]

    def start_broker(self):
        self.broker = Broker(self, self._cache_bytes)

    def restart_broker(self, away_s):
        if self.broker is not None:
            self.broker = None
            for dialer in self.dialers:
                dialer.cut(0.0, self.random.uniform(0, 0.01))
            self.after(away_s, self.start_broker)

    def grains_run(self, host):
        return self.broker.scheduler.cluster.workers[host.worker.id].timing.grains

    def check(self):
        if self.is_checked:
            invariants.check(self.broker.scheduler)

    def run(self, limit_s=3600.0):
        """Until every client's script has ended. A job with a `limit`, on one slow worker, can pass 10 minutes."""
        self._run_while(lambda: not all(client.is_done for client in self.clients), self.now_s + limit_s)

    def run_to_rest(self, limit_s=600.0 + limits.GRACE_S):
        self._run_while(lambda: self._events, self.now_s + limit_s)

    def _run_while(self, condition, until_s):
        with mock.patch.object(items, "_READING_S", math.inf):  # the one real clock that could change a history
            while condition():
                assert self._events and self.now_s < until_s, f"stuck at {self.now_s:.3f} s"
                self.now_s, _, action, arguments = heapq.heappop(self._events)
                action(*arguments)
