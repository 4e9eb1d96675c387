"""One thing at a time is edited in a generated job. Its checkpoint is refused exactly when the answer could differ."""

import os
import random
import re

import pytest
from projects import Project

import grainflow as gf

# Ways to hold a number: definitions, and an expression for it. `N` stands for a name, and `K` for the number.
HOLDERS = [
    ("N = K", "N"),
    ("def N(): return K", "N()"),
    ("def N(k=K): return k", "N()"),
    ("def N(*, k=K): return k", "N()"),
    ("def N(a, b): return a - b\nN_args = dict(a=K, b=1)", "N(**N_args)"),
    ("def N(): return N.k\nN.k = K", "N()"),
    ("N = (lambda k: lambda: k)(K)", "N()"),
    ("N = [0, {'a': (K,)}]", "N[1]['a'][0]"),
    ("N = {}\nN['k'] = K", "N['k']"),
    ("N = {K, 'a'}", "sum(N - {'a'})"),
    ("N = {'a': K}.values()", "sum(N)"),
    ("N = {K: 'a'}.keys()", "sum(N)"),
    ("N = [K]\nN.append(N)", "N[1][1][0]"),
    ("N = bytearray([K])", "N[0]"),
    ("N = range(K)", "len(N)"),
    ("N = {'a': K}.get", "N('a')"),
    ("import array\nN = array.array('i', [K])", "N[0]"),
    ("import collections\nN = collections.deque([K])", "N[0]"),
    ("import collections\nN = collections.defaultdict(lambda: K)", "N['a']"),
    ("import collections\nN = collections.namedtuple('N', 'k', defaults=[K])", "N().k"),
    ("import types\nN = types.SimpleNamespace(k=K)", "N.k"),
    ("import types\nN = types.SimpleNamespace(k=K)", "vars(N)['k']"),
    ("import types\nN = types.MappingProxyType({'k': K})", "N['k']"),
    ("import re\nN = re.compile('a' * K)", "len(N.pattern)"),
    ("import fractions\nN = fractions.Fraction(K)", "int(N)"),
    ("import numpy\nN = numpy.array([[0, K]]).T", "int(N.sum())"),
    ("import numpy\nN = numpy.array([None, K])", "N[1]"),
    ("import numpy\nN = numpy.array([(1, K)], numpy.dtype('u1, i8', align=True))", "int(N[0][1])"),
    ("import numpy\nN = numpy.ma.array([1] * 99, mask=[0] * K + [1] * (99 - K))", "int(N.sum())"),
    ("import numpy\nN = numpy.vectorize(lambda _: K)", "int(N(0))"),
    ("import functools, operator\nN = functools.partial(operator.mul, K)", "N(1)"),
    ("import functools\n@functools.lru_cache\ndef N(): return K", "N()"),
    ("import functools, math\n@functools.wraps(math.sqrt)\ndef N(): return K", "N()"),
    ("import contextlib\n@contextlib.contextmanager\ndef N(): yield K", "N().__enter__()"),
    ("N = []\n@N.append\ndef N_listed(): return K", "N[0]()"),
    ("class N:\n k = K", "N.k"),
    ("class N:\n @property\n def k(self): return K", "N().k"),
    ("class N:\n @classmethod\n def k(cls): return K", "N.k()"),
    ("class N_base:\n def k(self): return K\nclass N(N_base): pass", "N().k()"),
    ("class N_meta(type):\n k = K\nclass N(metaclass=N_meta): pass", "N.k"),
    ("class N: pass\nclass N_child(N):\n k = K\nN.children = [N_child]", "N.children[0].k"),
    ("class N_set(set): pass\nN = N_set('ab')\nN.k = K", "N.k"),
    ("class N_slots:\n __slots__ = ['k']\nN = N_slots()\nN.k = K", "N.k"),
    ("import dataclasses\n@dataclasses.dataclass\nclass N:\n k: int = K", "N().k"),
    ("import functools\nclass N:\n @functools.cached_property\n def k(self): return K", "N().k"),
    ("import functools\n@functools.singledispatch\ndef N(_): pass\nN.register(int, lambda _: K)", "N(0)"),
    ("import enum\nclass N(enum.Enum):\n A = K", "N.A.value"),
    ("import enum\nclass N(enum.Enum):\n A = 1\n def __init__(self, _): self.k = 0\nN.A.k = K", "N.A.k"),
    (
        "import enum\nclass N(enum.Enum):\n A = 1, K\n def __new__(cls, value, k):\n"
        "  self = object.__new__(cls)\n  self._value_, self.k = value, k\n  return self",
        "N.A.k",
    ),
    ("import typing\nN_t = typing.TypeVar('N_t')\nclass N(typing.Generic[N_t]):\n k = K", "N().k"),
]
# Ways for the script's function `M()` to reach `get()` in the module `pkg_M.inner`.
ROUTES = [
    "import pkg_M.inner\ndef M(): return pkg_M.inner.get()",
    "import pkg_M.inner as M_module\ndef M(): return getattr(M_module, 'g' + 'et')()",
    "from pkg_M.inner import get as M",
    "from pkg_M.outer import call as M",
    "from pkg_M.starred import get as M",
    "from pkg_M.outer import Caller as M_class\nM = M_class()",
    "def M():\n from pkg_M import inner\n return inner.get()",
    "def M():\n import pkg_M.inner as it\n return vars(it)['get']()",
    "import importlib\ndef M(): return importlib.import_module('pkg_M.inner').get()",
    "import pickle\ndef M(): return pickle.loads(b'cpkg_M.inner\\nget\\n.')()",
]
OUTER = """
def call():
    from .inner import get
    return get()

class Caller:
    def __call__(self):
        return call()
"""
UNUSED = '''
# A remark, which moves every line.

def N_plot():
    """Nothing calls this."""
    return K

N_dpi = K
if __name__ == "__main__":
    N_started = K
'''
ITEMS = ["[1, K]", "iter([1, K])", "range(K, K + 2)", "__import__('numpy').array([1, K])", "(1, K)"]


@pytest.fixture
def project(tmp_path, monkeypatch):
    yield (project := Project(tmp_path, monkeypatch))
    project.forget_modules()


def filled(text, name, number):
    return re.sub(r"\bN(?=\b|_)", name, text.replace("K", str(number)))


class Job:
    """`numbers` holds everything that can be edited."""

    def __init__(self, draw, holders):
        self.items = draw.choice(ITEMS)
        self.terms = {f"t{at}": (*holder, draw.choice([None] * 7 + ROUTES)) for at, holder in enumerate(holders)}
        self.numbers = {name: draw.randrange(2, 50) for name in [*self.terms, "items", "setup", "seed", "vectorize"]}
        self.numbers["vectorize"] = 1

    def run(self, client, project, edited=None, **options):
        numbers = self.numbers | ({edited: self.numbers.get(edited, 0) + 1} if edited else {})
        unused = filled(UNUSED, "unused", 1) if edited == "unused" else ""
        script, files = [unused], {}
        for name, (definitions, expression, route) in self.terms.items():
            text = filled(f"{definitions}\ndef get(): return {expression}\n", f"{name}_it", numbers[name])
            if route is None:
                script.append(text.replace("def get()", f"def {name}()"))
                continue
            script.append(route.replace("M", name))
            # A module that is reached by reflection counts whole, so only its comments are free to change.
            is_plain = not any(word in route for word in ("getattr", "vars", "starred", "import_module", "pickle"))
            files[f"pkg_{name}/inner.py"] = (
                unused if is_plain and not self.reflects else "# A remark.\n" * bool(unused)
            ) + text
            files |= {f"pkg_{name}/outer.py": OUTER, f"pkg_{name}/starred.py": "from .inner import *"}
        terms = "".join(f"{name}(), " for name in self.terms)
        script.append(f"def grain(xs): return [(int(x), gf.seed(), gf.device().state, {terms}) for x in xs]")
        script.append(f"def setup(_): return {numbers['setup']}")
        script.append(f"items = {self.items.replace('K', str(numbers['items']))}")
        project.write(files)
        names = project.load("\n".join(script), gf=gf)
        options |= {"setup": names["setup"], "seed": numbers["seed"], "vectorize": numbers["vectorize"]}
        if edited == "unused":
            options |= {"name": "other", "retries": 2, "timeout": 99, "errors": "return", "weight": 2}
        return client.map(names["grain"], names["items"], **options)

    @property
    def reflects(self):
        return any("import_module" in (route or "") for *_, route in self.terms.values())


def check(cluster, project, seed):
    """Each run of six seeds covers all the holders."""
    holders = random.Random(seed // 6).sample(HOLDERS, len(HOLDERS))[seed % 6 :: 6]
    job = Job(random.Random(seed), holders)
    with gf.Client(cluster) as client:
        answer = job.run(client, project, checkpoint=project.journal)
        saved = project.journal.read_bytes()
        for edited in job.numbers:
            print("editing", edited, job.terms.get(edited, ""))
            assert job.run(client, project, edited) != answer
            with pytest.raises(gf.CheckpointError, match=r"is of (another|other)"):
                job.run(client, project, edited, checkpoint=project.journal)
            assert project.journal.read_bytes() == saved
    with gf.Client(cluster) as client:
        for edited in None, "unused":
            assert job.run(client, project, edited, checkpoint=project.journal) == answer


def test_a_checkpoint_is_refused_whenever_the_answer_would_differ(client, project):
    check(client.cluster, project, seed=0)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, int(os.environ.get("EDITED_JOBS", 24))))
def test_so_it_is_for_more_jobs(client, project, seed):
    check(client.cluster, project, seed)
