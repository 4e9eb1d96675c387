"""Logs: quiet unless asked, and JSON on request."""

import json
import logging
import os
import sys

import pytest

import grainflow as gf
from clusters import eventually
from scripts import start_script

NAME = 'a "name"\n\x1b[2J'
SHOWN = r'a "name"\n\x1b[2J'


def entries(text):
    return [json.loads(line) for line in text.split("\n")[:-1]]


def test_services_log_json_on_request_and_only_at_their_level(tmp_path, tcp):
    tcp.address = f"ipc://{tmp_path}/broker"
    broker = tcp.run("broker", "--bind", tcp.address, "--log-format", "json", "--log-level", "DEBUG")
    worker = tcp.start_worker(NAME, GRAINFLOW_LOG_FORMAT="json", GRAINFLOW_LOG_LEVEL="error")
    tcp.client(connect_timeout=60).map(abs, [1], name=NAME)
    job = eventually(lambda: [entry for entry in entries(broker.log.read_text()) if "job" in entry])[0]
    assert (job["level"], job["logger"], job["pid"]) == ("debug", "grainflow.broker", broker.pid)
    assert (job["job"], job["state"]) == (SHOWN, "done")
    assert [entry["worker"] for entry in entries(broker.log.read_text()) if "worker" in entry] == [SHOWN]
    assert worker.log.read_text() == ""
    second = tcp.run("broker", "--bind", tcp.address, "--log-format", "json")
    assert second.wait(30) == 1 and [entry["level"] for entry in entries(second.log.read_text())] == ["error"]


def test_the_embedded_cluster_follows_the_variables_and_the_user_s_logging_is_left_alone(tmp_path):
    source = """
        import logging
        import grainflow as gf

        with gf.LocalCluster(1) as cluster, gf.Client(cluster) as client:
            client.map(abs, [1])
        print(logging.root.handlers, logging.getLogger("grainflow").handlers)
    """
    with start_script(tmp_path, source, GRAINFLOW_LOG_LEVEL="info", GRAINFLOW_LOG_FORMAT="JSON") as script:
        output, errors = script.communicate(timeout=60)
    assert output == "[] []\n"
    assert {entry["logger"] for entry in entries(errors)} == {"grainflow.broker", "grainflow.worker"}


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("GRAINFLOW_LOG_FORMAT", "xml")
    with pytest.raises(ValueError, match="GRAINFLOW_LOG_FORMAT='xml' is not one of text, json"):
        gf.LocalCluster()


def test_any_record_is_one_line_of_json():
    try:
        raise ValueError("two\nlines")
    except ValueError:
        fields = {"msg": "%s\n", "args": ("\udc80",), "exc_info": sys.exc_info(), "created": 0, "msecs": 7}
    extra = {"ratio": float("nan"), "path": os, "keys": {(1, 2): 3}, "time": "mine"}
    line = gf.JsonFormatter().format(logging.makeLogRecord(fields | extra))
    entry = json.loads(line)
    assert line.isascii() and line.isprintable() and entry["exception"].endswith("two\nlines")
    assert (entry["time"], entry["message"], entry["ratio"]) == ("1970-01-01T00:00:00.007Z", "\udc80\n", None)
