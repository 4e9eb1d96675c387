"""Gangs whose ranks are threads of the test, on real sockets. This stands in for the broker and the workers."""

import contextlib
import queue

import grainflow as gf
from clusters import in_background
from grainflow_gpuworker.backends.cpu import CpuBackend
from grainflow_gpuworker.gang.endpoint import Endpoint

PRIVATE = "ipc://embedded"
LOOPBACK = "tcp://127.0.0.1:7555"  # never dialled: it only says which interface to listen on


class ThreadGang(contextlib.AbstractContextManager):
    def __init__(self, size, broker=PRIVATE, keys=None, settings=None, **common):
        """`settings` has the keywords of single ranks' endpoints, by rank."""
        self._in_transit = queue.SimpleQueue()
        self.endpoints = [
            Endpoint(broker, relay=self._relay_for(rank), **{"keys": keys} | common | (settings or {}).get(rank, {}))
            for rank in range(size)
        ]
        self.cards = [endpoint.card for endpoint in self.endpoints]
        self._broker = in_background(self._pass_on)

    def _relay_for(self, source):
        return lambda dest, frame: self._in_transit.put((source, dest, frame))

    def _pass_on(self):
        for source, dest, frame in iter(self._in_transit.get, None):
            self.endpoints[dest].deliver(source, frame)

    def run(self, function, route="staged", weights=None):
        """The results by rank. The first failure aborts the other ranks, and is raised."""
        failures = []

        def run_rank(rank, endpoint):
            try:
                equal = [1] * len(self.cards)
                result = function(endpoint.connect(rank, self.cards, weights or equal, CpuBackend("cpu", 0), route))
                endpoint.finish()
                return result
            except BaseException as error:
                failures.append(error)
                self.abort(gf.Cancelled("another rank has failed"))

        ranks = [in_background(run_rank, *each) for each in enumerate(self.endpoints)]
        results = [rank.result(100) for rank in ranks]
        if failures:
            raise failures[0]
        return results

    def abort(self, error):
        for endpoint in self.endpoints:
            endpoint.abort(error)

    def __exit__(self, *_):
        for endpoint in self.endpoints:
            endpoint.close()
        self._in_transit.put(None)
        self._broker.result(100)


def run(size, function, route="staged", **options):
    with ThreadGang(size, **options) as gang:
        return gang.run(function, route)
