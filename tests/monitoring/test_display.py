"""Progress bars in a terminal, in a pipe and in a notebook."""

import re

import pexpect
from jupyter_client.manager import KernelManager

from scripts import script_environment, start_script, write_script

NAME = "[bold]<b>x[/red] :smile:"


def test_a_terminal_shows_progress_unasked_and_names_as_text(tmp_path, client):
    source = f"""
        import os, time
        import grainflow as gf

        def last_waits(index):
            while index == 6 and not os.path.exists({str(tmp_path / "go")!r}):
                time.sleep(0.01)

        with gf.Client({client.address!r}) as client:
            client.map(time.sleep, [0.7], name="unwanted", progress=False)
            client.map(last_waits, range(7), name={NAME!r})
            for number in client.imap(abs, iter(range(3)), name="stream", progress=True):
                print("got", number)
            client.map(lambda x: 1 / x, range(9), progress=True)
    """
    python, *arguments = write_script(tmp_path, source)
    environment = script_environment(TERM="xterm")
    with pexpect.spawn(python, arguments, env=environment, encoding="utf-8", dimensions=(24, 120)) as terminal:
        try:
            terminal.expect_exact(NAME)
            assert "unwanted" not in terminal.before
            terminal.expect_exact("6/7")
        finally:
            (tmp_path / "go").touch()
        rest = terminal.read()
    assert re.findall(r"got (\d)", rest) == ["0", "1", "2"] and re.search(r"stream .*3/3", rest)
    assert rest.rindex("\x1b[?25l") < rest.rindex("\x1b[?25h") < rest.index("ZeroDivisionError")  # the cursor is back


def test_a_pipe_gets_one_plain_line_and_only_if_asked(tmp_path, client):
    source = f"""
        import time
        import grainflow as gf

        with gf.Client({client.address!r}) as client:
            client.map(time.sleep, [0.7])
            print(client.map_reduce(abs, range(50), gf.add, name="sum", progress=True))
    """
    with start_script(tmp_path, source) as script:
        output, errors = script.communicate(timeout=60)
    assert output == "1225\n" and re.fullmatch(r"sum [^\n\x1b]*50/50[^\n\x1b]*\n", errors)


def test_a_notebook(tmp_path):
    def run_cell(source):
        outputs = []
        kernel.execute_interactive(source, output_hook=lambda message: outputs.append(message["content"]), timeout=60)
        return outputs

    def value_of(source):
        outputs = run_cell(source)
        values = [
            output["data"]["text/plain"] for output in outputs if "execution_count" in output and "data" in output
        ]
        assert values, outputs
        return values[0]

    manager = KernelManager(ip="127.0.0.1", connection_file=str(tmp_path / "kernel.json"))
    manager.start_kernel(cwd=tmp_path, env=script_environment(IPYTHONDIR=str(tmp_path)))
    kernel = manager.client()
    try:
        kernel.start_channels()
        kernel.wait_for_ready(60)
        run_cell("import grainflow as gf\nclient = gf.Client(gf.LocalCluster(1))")
        for factor in (2, 3):
            run_cell(f"def scale(x):\n    return {factor} * x")
            assert value_of("client.map(scale, [1, 2])") == str([factor, 2 * factor])
        assert value_of("await gf.AsyncClient(client.cluster).map(scale, [5])") == "[15]"

        outputs = run_cell(f"client.map(scale, range(7), name={NAME!r}, progress=True);")
        bar = [output["data"]["text/html"] for output in outputs if "data" in output][-1]
        assert "&lt;b&gt;" in bar and "<b>" not in bar and bar.endswith("7/7")

        run_cell("def fail(x):\n    return 12345 / x")
        [error] = [output for output in run_cell("client.map(fail, [0])") if "ename" in output]
        shown = re.sub(r"\x1b\[[\d;]*m", "", "\n".join(error["traceback"]))
        assert error["ename"] == "ZeroDivisionError" and "12345 / x" in shown and "grain 0 of fail" in shown
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)
