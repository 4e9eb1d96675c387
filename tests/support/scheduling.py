"""How `pytest -n` shares the tests out. Each file goes to one process, so its clusters start once."""

from pathlib import Path

# So that no process is left with one of these at the end.
LONGEST_FIRST = [
    "test_compose",
    "test_install",
    "test_slow_peers",
    "test_slurm",
    "test_long_jobs",
    "test_simulator",
    "test_examples",
    "test_cuda_cluster",
    "test_gangs",
    "test_comm_devices",
    "test_worker_loss",
    "test_backends",
    "test_timeouts",
    "test_broker_loss",
    "test_command",
    "test_crashes",
    "test_standin_device",
]
# Chromium drops its requests whenever Docker adds or removes a network, so these two must not overlap.
RUNS_WITH = {"test_dashboard": "test_compose"}


def group_of(nodeid):
    name = Path(nodeid.partition("::")[0]).stem
    return RUNS_WITH.get(name, name)


def rank(item):
    group = group_of(item.nodeid)
    return LONGEST_FIRST.index(group) if group in LONGEST_FIRST else len(LONGEST_FIRST)


def by_file(config, log):
    from xdist.scheduler import LoadScopeScheduling

    class ByFile(LoadScopeScheduling):
        def _split_scope(self, nodeid):
            return group_of(nodeid)

    config.option.loadscopereorder = False
    return ByFile(config, log)
