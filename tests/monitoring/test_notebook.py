"""Views and progress bars, in a real Jupyter kernel."""

import signal
from html.parser import HTMLParser

import pytest
from jupyter_client.manager import KernelManager

from clusters import TOKEN, TcpCluster
from scripts import script_environment

NAME = "<script>x</script> & $y$"


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text, self.rows = set(), "", []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self.rows[-1].append("")

    def handle_data(self, data):
        self.text += data
        if self.rows:
            self.rows[-1][-1] += data


@pytest.fixture(scope="module")
def cell(tmp_path_factory):
    """Runs a cell in which `client` has one worker, called NAME, and gives all that the cell displayed."""

    def run_cell(source):
        shown = []
        reply = kernel.execute_interactive(source, output_hook=lambda out: shown.append(out["content"]), timeout=60)
        assert reply["content"]["status"] == "ok", reply["content"]
        return [output["data"] for output in shown if "data" in output]

    folder = tmp_path_factory.mktemp("notebook")
    with TcpCluster(folder) as cluster:
        cluster.start_broker()
        cluster.start_worker(NAME)
        manager = KernelManager(ip="127.0.0.1", connection_file=str(folder / "kernel.json"))
        variables = {"IPYTHONDIR": str(folder), "GRAINFLOW_ADDRESS": cluster.address, "GRAINFLOW_TOKEN": TOKEN}
        manager.start_kernel(cwd=folder, env=script_environment(**variables))
        kernel = manager.client()
        try:
            kernel.start_channels()
            kernel.wait_for_ready(60)
            run_cell("import time\nimport grainflow as gf\nclient = gf.Client()\nclient.wait_for_workers(1);")
            yield run_cell
        finally:
            kernel.stop_channels()
            manager.shutdown_kernel(now=True)


def test_the_view_of_a_round(cell):
    [shown] = cell("with client.job(abs, range(1200)) as job:\n    done = job.run()\ndone")
    page = Page(shown["text/html"])
    assert page.text.startswith("Round 0: 1,200 grains in") and "script" not in page.tags
    row = dict(zip(*page.rows, strict=True))
    assert (row["worker"], row["grains"], row["next share"]) == (NAME, "1,200", "100%")


@pytest.mark.parametrize("source", ["client", "await gf.AsyncClient()"])
def test_the_view_of_a_client(cell, source):
    cell(f"job = client.job(abs, range(3), name={NAME!r})\njob.run();")
    page = Page(cell(source)[0]["text/html"])
    cell("job.close()")
    assert "with 1 worker" in page.text and TOKEN not in page.text and "script" not in page.tags
    assert [row[0] for row in page.rows] == ["worker", NAME, "job", NAME] and "3/3" in page.rows[3]


def test_a_client_that_is_not_open_says_so(cell):
    assert "not connected" in cell("gf.AsyncClient()")[0]["text/html"]
    assert "(closed)" in cell("with gf.Client() as closed:\n    pass\nclosed")[0]["text/html"]


def test_a_client_whose_broker_is_gone_says_so(tcp):
    tcp.start_broker()
    client = tcp.client(connect_timeout=1)
    assert "Start one with" in client._repr_html_()
    tcp.signal_host(tcp.broker, signal.SIGKILL)
    assert "no broker answered" in client._repr_html_()


def test_a_long_call_shows_a_bar_that_advances_and_then_goes(cell):
    *bars, last = cell(f"client.flow([0.05] * 24, name={NAME!r}).map(time.sleep).to_list();")
    pages = [Page(bar["text/html"]) for bar in bars]
    assert all("progress" in page.tags and "script" not in page.tags and NAME in page.text for page in pages)
    assert len({page.text for page in pages if "/24" in page.text}) > 1 and last == {"text/plain": ""}


def test_an_executor_runs_a_cells_function_as_it_is_now(cell):
    cell("executor = client.executor()")
    for factor in (2, 3):
        [shown] = cell(f"def scale(x):\n    return {factor} * x\nexecutor.submit(scale, 5).result()")
        assert shown["text/plain"] == str(5 * factor)
    cell("executor.shutdown()")
