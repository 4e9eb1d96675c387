import re

import pytest

import grainflow as gf
from grainflow.ssh import names
from grainflow_protocol import settings


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("box1,me@box2", ["box1", "me@box2"]),
        (" 'box1  box2, box1;' ", ["box1", "box2"]),
        ("ssh://me@corp.org@box1:2222/", ["me@corp.org@box1:2222"]),
        ("fd00::2,[fd00::3]:22", ["[fd00::2]", "[fd00::3]:22"]),
        ("n[08-10,15],m{1..2}.lab", ["n08", "n09", "n10", "n15", "m1.lab", "m2.lab"]),
    ],
)
def test_hosts_in_a_text(text, hosts):
    assert names.parse(text) == names.parse(hosts) == hosts


@pytest.mark.parametrize("bad", ["-oProxyCommand=x", "me@-x", "a$(b)", "box:0", "4", "n[3-1]", "n[1-99999999]", "", []])
def test_what_is_no_host_is_refused_before_ssh_sees_it(bad):
    with pytest.raises(ValueError, match=r"^hosts "):
        gf.Client(hosts=bad)


def test_a_hosts_file_as_people_and_other_tools_write_one(tmp_path):
    lines = ["\ufeff# GPUs", "[lab]", "a  # the big one", "", "\tb slots=4 max_slots=8", "8/me@c", "- d", "ssh -p 22 e"]
    (path := tmp_path / "hosts").write_bytes("\r\n".join([*lines, '"f", g,', "a"]).encode())
    assert names.parse(path) == ["a", "b", "me@c", "d", "e:22", "f", "g"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"a\n10.0.0.7 box7\n", "line 2: '10.0.0.7 box7' has several words"),
        (b"a\n\nb/c\n", "line 3: 'b/c' is not an ssh name"),
        (b"# none yet\n", "must name from 1"),
        ("a\n".encode("utf-16"), "is not UTF-8"),
    ],
)
def test_a_bad_hosts_file_is_refused_with_the_cause(tmp_path, data, cause):
    (path := tmp_path / "hosts").write_bytes(data)
    with pytest.raises(ValueError, match=re.escape(cause)):
        names.read(path)


def test_an_ssh_address_is_for_dialling_only():
    assert settings.parse_address(" SSH://me@Box1/ ") == "ssh://me@Box1"
    with pytest.raises(ValueError, match="is not host"):
        settings.parse_address("ssh://box1", binding=True)


def test_an_address_and_hosts_exclude_each_other():
    with pytest.raises(ValueError, match="not both"):
        gf.Client("localhost", hosts=["localhost"])
