"""What a grain prints, logs or warns reaches its client."""

import ctypes
import logging
import multiprocessing
import os
import pathlib
import re
import subprocess
import sys
import threading
import warnings

import pytest

from clusters import eventually, in_background
from grainflow_gpuworker.streams.lines import Lines
from grainflow_protocol.wire import limits
from logbook import Logbook


def untagged(text):
    return re.sub(r"(?m)^\[local-\d\] ", "", text)


def test_prints_and_warnings_arrive_tagged_before_the_call_returns(client, capsys):
    def grain(_):
        print("one\ttwo\nthree \x1b[2J\udc80", end="")
        print("trouble", file=sys.stderr)
        warnings.warn("careful", stacklevel=1)

    client.map(grain, [0], setup=lambda device: print("setting up"))
    out, err = capsys.readouterr()
    assert out.startswith("[local-") and untagged(out) == "setting up\none     two\nthree \\x1b[2J\\udc80\n"
    assert re.match(r"\[local-\d\] trouble\n\[local-\d\] .*UserWarning: careful\n", err)


def test_records_go_to_the_client_s_loggers_at_its_level(client, caplog):
    def grain(_):
        logging.getLogger("mine").info("%d%% done", 50)
        logging.getLogger("mine").debug("detail")

    client.map(grain, [0])
    client.on_each_worker(lambda: logging.basicConfig(force=True))
    with caplog.at_level(logging.INFO, "mine"):
        client.map(grain, [0])
    (record,) = [record for record in caplog.records if record.name == "mine"]
    assert (record.levelname, record.getMessage()) == ("INFO", f"[{record.worker}] 50% done")


def test_a_line_arrives_while_its_grain_runs(client, capsys, tmp_path):
    book = Logbook(tmp_path)
    answer = in_background(client.map, lambda item: print("started") or book.hold(item), [0])
    seen = []
    eventually(lambda: seen.append(capsys.readouterr().out) or "started" in "".join(seen))
    book.release()
    answer.result(60)


def test_a_flood_is_cut_and_says_so(client, capsys):
    client.map(lambda _: [print("x" * 10_000) for _ in range(5000)] and None, [0])
    out, err = capsys.readouterr()
    assert limits.OUTPUT_LINES_AT_ONCE <= out.count("\n") < 4000
    assert max(map(len, out.splitlines())) < limits.OUTPUT_LINE_CHARACTERS + 20
    assert "is being dropped" in err


def test_a_record_keeps_its_place_its_extra_fields_and_its_exception(client, caplog):
    def trial(number):
        extra = {"trial": number, "path": pathlib.PurePath("a"), "lock": threading.Lock(), "long": "x" * 10**6}
        logging.getLogger("mine").warning("done", extra=extra)
        try:
            {}[number]
        except KeyError:
            logging.getLogger("mine").exception("failed")
        return os.getpid()

    (pid,) = client.map(trial, [7])
    done, failed = (record for record in caplog.records if record.name == "mine")
    assert (done.funcName, done.lineno, done.pathname) == ("trial", trial.__code__.co_firstlineno + 2, __file__)
    assert (done.trial, done.path, done.process) == (7, pathlib.PurePath("a"), pid)
    assert "lock object" in done.lock and "x...x" in done.long
    assert untagged(failed.getMessage()) == "failed" and failed.exc_info[1].args == (7,)
    assert caplog.text.count("Traceback") == 1 and "{}[number]" in caplog.text


def test_a_bar_shows_once_as_it_ended(client, capsys):
    def grain(_):
        from tqdm import trange

        for _ in trange(3, desc="outer", mininterval=0):
            for _ in trange(50, desc="inner", mininterval=0, leave=False):
                pass
        for step in range(50):
            print(f"step {step}", end="\r")

    client.map(grain, [0])
    out, err = map(untagged, capsys.readouterr())
    assert out == "step 49\n" and re.fullmatch(r"outer: 100%.* 3/3 .*\n", err)


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("a\r\n\nb \n", ["a", "", "b "]),
        ("\r1%\r99%  \nnext\n", ["99%", "next"]),
        ("\r1%\r   \r", []),
        ("1/9\b\b\b2/9", ["2/9"]),
        ("1%\x1b[2K\r9%\x1b[K\n", ["9%"]),
        ("\ra1\n\rb1\n\rc1\x1b[2A\ra2\n\rb2\x1b[A", ["a2", "b2", "c1"]),
    ],
)
def test_lines_are_those_that_a_terminal_is_left_with(written, shown):
    lines = Lines(0.0)
    assert lines.write(written, 0.0) + lines.end() == shown


def test_a_running_bar_shows_every_ten_seconds_and_a_finished_one_soon():
    lines, shown = Lines(0.0), []
    for second in range(25):
        shown += lines.write(f"\r{second}", second) + lines.due(second)
    assert shown + lines.write("\n", 25.0) + lines.due(25.1) == ["10", "20"] and lines.due(26.0) == ["24"]


def test_what_children_native_code_and_threads_write_arrives_in_order(client, capsys):
    def grain(_):
        print("first")
        subprocess.run("echo child; printf 'caf\\303\\251 \\377\\n' >&2", shell=True, check=True)
        ctypes.CDLL(None).puts(b"native")
        sys.stdout.buffer.write(b"bytes\n")
        for start, text in (multiprocessing.get_context("fork").Process, "fork\n"), (threading.Thread, "thread"):
            (other := start(target=sys.stdout.write, args=(text,))).start()
            other.join()
        os.write(2, b"unfinished")

    client.map(grain, [0])
    out, err = capsys.readouterr()
    assert untagged(out).split() == ["first", "child", "native", "bytes", "fork", "thread"]
    assert re.match(r"\[local-\d\] café \\xff\n", err) and err.endswith("] unfinished\n")


def test_a_child_s_flood_is_cut_and_does_not_block(client, capsys):
    assert client.map(os.system, ["seq 100000 >&2"]) == [0]
    err = untagged(capsys.readouterr().err)
    assert err.startswith("1\n2\n") and "is being dropped" in err


@pytest.mark.slow
def test_the_host_s_log_has_it_all_even_under_the_gil_and_before_a_crash(tcp, capsys):
    def hold_the_gil(_):
        return ctypes.PyDLL(None).write(2, b"#" * 300_000 + b"\n", 300_001)

    def crash(_):
        (library := ctypes.PyDLL(None)).write(2, b"last words\n", 11)
        library._exit(1)

    tcp.start_broker()
    host, client = tcp.start_worker("w"), tcp.client()
    assert client.map(os.system, ["echo child >&2"]) == [0] and capsys.readouterr().err == "[w] child\n"
    assert client.map(hold_the_gil, [0]) == [300_001]
    client.map(crash, [0], errors="return")
    eventually(lambda: host.log.read_text().count("last words") == 3)
    assert "child\n" in host.log.read_text() and host.log.read_text().count("#") == 300_000
