"""Requests to the `--http` of a broker that a test has started."""

import http.client
import re
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    text: str


def http_port(broker):
    return int(re.search(r"dashboard at http://\S+:(\d+)/", broker.log.read_text())[1])


def fetch(port, path, method="GET", **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return Answer(response.status, response.headers, response.read().decode())
    finally:
        connection.close()


def samples(port, name, by):
    """The values of one metric, by one of its labels."""
    families = text_string_to_metric_families(fetch(port, "/metrics").text)
    return {s.labels.get(by): s.value for family in families for s in family.samples if s.name == f"grainflow_{name}"}
