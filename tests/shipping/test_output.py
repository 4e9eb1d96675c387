"""What a grain prints, logs or warns reaches its client."""

import logging
import re
import sys
import warnings

from clusters import eventually, in_background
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
