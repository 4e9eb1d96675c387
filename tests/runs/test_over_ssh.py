"""A detached run on a cluster that `grainflow up` started, over a real sshd."""

import textwrap

import pytest
import tqdm

from clusters import eventually
from ssh_hosts import Lab, why_not

SCRIPT = """
    import os, socket, sys, time
    import grainflow as gf
    import tqdm

    def version(_):
        import tqdm
        return tqdm.__version__

    with gf.Client() as client:
        with client.job(version, [0], checkpoint="run.db") as job:
            round = job.run()
    print(socket.gethostname(), sys.argv[1:], tqdm.__version__, *round.results, round.restored)
    if not round.restored:
        time.sleep(600)
    open("model", "w").write("trained")
"""


@pytest.mark.slow
def test_a_run_has_my_packages_needs_no_laptop_and_resumes_after_down_and_up(tmp_path):
    if reason := why_not():
        pytest.skip(reason)
    with Lab(tmp_path, ["tqdm"]) as lab:
        lab.add_host("box")
        (project := lab.home("laptop") / "project").mkdir()
        (project / "script.py").write_text(textwrap.dedent(SCRIPT))

        def grainflow(*arguments):
            done = lab.grainflow(*arguments, GRAINFLOW_ADDRESS="ssh://box")
            assert done.returncode == 0, done.stdout + done.stderr
            return done.stdout

        line = f"box ['--epochs', '50'] {tqdm.__version__} {tqdm.__version__}"
        grainflow("up", "box")
        id = grainflow("submit", "project/script.py", "--epochs", "50").strip()
        lab.cut_power("laptop")
        eventually(lambda: f"{line} 0" in grainflow("logs", id), 60)
        grainflow("down")
        eventually(lambda: not lab.processes("box"), 5)

        grainflow("up", "box")
        assert " stopped " in grainflow("status")
        assert grainflow("submit", "project/script.py", "--epochs", "50").strip() == id
        assert grainflow("logs", "-f", id).endswith(f"{line} 1\n")
        grainflow("fetch", id)
        assert (lab.home("laptop") / f"run-{id}" / "model").read_text() == "trained"
