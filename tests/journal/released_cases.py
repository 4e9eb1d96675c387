"""The cases in released/, and how to run one. The script that writes them and the test that resumes them share this."""

import inspect
import itertools
import lzma
import os
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import released_jobs

import grainflow as gf
from cuda_clusters import standin_cluster

FOLDER = Path(__file__).parent / "released"


class Case(NamedTuple):
    job: str
    """A function in `released_jobs`."""
    as_script: bool = False
    """The code is in `__main__`, so its functions and classes are pickled by value."""
    is_interrupted: bool = False
    """Some grains failed in the run that wrote the journal."""
    rounds: int | None = None
    """How many of the job's rounds the journal holds."""
    device: str = "cpu"


FLOWS = [name for name in vars(released_jobs) if name.startswith("flow_")]
WHOLE = ["arrays", "tensors", "own_class", "needs", "imported_names", "vectorized", "iterator", "added", "unordered"]
CASES = {
    **{job: Case(job) for job in WHOLE + FLOWS},
    **{job: Case(job, rounds=2) for job in ("rounds", "reducing_rounds", "rebuildable", "snapshot")},
    **{f"interrupted_{job}": Case(job, is_interrupted=True) for job in ("numbers", "stream", "added")},
    "script_own_class": Case("own_class", as_script=True),
    "script_flow": Case("flow_fold_by_from_initial", as_script=True),
    "script_snapshot": Case("snapshot", as_script=True, rounds=2),
    "cuda_snapshot": Case("snapshot", rounds=2, device="cuda"),
}


def journal_bytes(name):
    """Journals are kept compressed, since a small one is mostly empty pages."""
    return lzma.decompress((FOLDER / f"{name}.db.xz").read_bytes())


class Runner:
    """A cluster of one worker, whose grains log that they ran."""

    def __init__(self, folder, device):
        self._log = folder / "log"
        self.broken = folder / "broken"
        with mock.patch.dict(os.environ, RELEASED_JOBS_LOG=str(self._log)):
            self._cluster = standin_cluster(folder, 1) if device == "cuda" else gf.LocalCluster(1, device=device)

    def run(self, case, rounds=None, **options):
        """The job's answer as text, and the grains that ran."""
        self._log.write_text("")
        job = _as_script()[case.job] if case.as_script else getattr(released_jobs, case.job)
        with gf.Client(self._cluster) as client:
            answer = job(client, **options)
            if inspect.isgenerator(steps := answer):
                answer = list(itertools.islice(steps, rounds))
                steps.close()
        return _text(answer), sorted(self._log.read_text().splitlines())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._cluster.close()


def _as_script():
    """The file's name is relative, because pickled code holds it."""
    names = {"__name__": "__main__"}
    exec(compile(inspect.getsource(released_jobs), "script.py", "exec"), names)
    return names


def _text(value):
    """The text keeps each value's type, and every bit of a float."""
    kind = type(value).__name__
    if isinstance(value, np.ndarray | np.generic):
        runs = [[element, len(list(same))] for element, same in itertools.groupby(map(repr, value.ravel().tolist()))]
        elements = " ".join(element if count == 1 else f"{element}*{count}" for element, count in runs)
        return f"{kind}({value.dtype} {value.shape} {value.strides}: {elements})"
    if kind in ("Tensor", "Parameter"):
        return f"{kind}({value.dtype} {value.stride()} {value.requires_grad}: {value.tolist()}, {_text(value.grad)})"
    if isinstance(value, dict):
        return f"{kind}({', '.join(f'{key!r}: {_text(inner)}' for key, inner in value.items())})"
    if isinstance(value, list | tuple):
        return f"{kind}({', '.join(map(_text, value))})"
    return repr(value)
