"""Whether grainflow's cost per grain grows with the cluster or the load. The cost is all processes' CPU time."""

from concurrent.futures import ThreadPoolExecutor
from statistics import median

from common import TOKEN, cpu_seconds, tcp_cluster

import grainflow as gf

from . import grains

MANY_WORKERS, TIMES = 64, 10
NAPS_PER_WORKER, NO_OPS = 100, 1_000_000


def _cost_s(processes, clients, function, count):
    """Each client runs one job, all at once."""
    with ThreadPoolExecutor(len(clients)) as threads:
        before_s = cpu_seconds(processes)
        answers = list(threads.map(lambda client: client.map(function, range(count)), clients))
        spent_s = cpu_seconds(processes) - before_s
    if answers != [list(range(count))] * len(clients):
        raise AssertionError("wrong results")
    return spent_s / count / len(clients)


def _usual_cost_s(*arguments):
    return median(_cost_s(*arguments) for _ in range(3))


def _cost_on_all_workers_s(client, processes):
    """With long grains, so that 64 workers do not run a small machine out of cores, which is another matter."""
    workers = len(client.workers())
    client.map(grains.long_nap, range(10 * workers))
    return _cost_s(processes, [client], grains.long_nap, NAPS_PER_WORKER * workers)


def growth(system):
    client, processes = system.client, system.processes
    few_s, many_s = (_usual_cost_s(processes, [client], grains.no_op, count) for count in (NO_OPS, TIMES * NO_OPS))
    figures = {"more grains": many_s / few_s}

    naps = grains.nap, NAPS_PER_WORKER * len(client.workers())
    clients = [gf.Client(client.address, token=TOKEN) for _ in range(TIMES)]
    _cost_s(processes, clients, grains.nap, NAPS_PER_WORKER)
    two_s = _usual_cost_s(processes, [client] * 2, *naps)  # a lone job is spared taking turns
    figures["more jobs than two"] = _cost_s(processes, [client] * 2 * TIMES, *naps) / two_s
    for case, many in ("more jobs", [client] * TIMES), ("more clients", clients):
        # In turns, since CPU time varies with whatever else the machine is doing.
        ratios = (_cost_s(processes, many, *naps) / _usual_cost_s(processes, [client], *naps) for _ in range(3))
        figures[case] = median(ratios)
    for each in clients:
        each.close()

    usual_s = _cost_on_all_workers_s(client, processes)
    with tcp_cluster(MANY_WORKERS) as large:
        return figures | {"64 workers": _cost_on_all_workers_s(*large) / usual_s}
