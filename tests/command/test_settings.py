"""Addresses, sizes, durations and tokens, as people type and save them."""

import pytest

from grainflow_protocol.errors import AuthError
from grainflow_protocol.settings import is_loopback, parse_address, parse_duration, parse_size, switch_from_environment
from grainflow_protocol.wire.keys import find_token

TOKEN = "0123456789 a token with spaces, and é"


@pytest.mark.parametrize(
    ("typed", "endpoint"),
    [
        ("gpu-1.lan", "gpu-1.lan:7555"),
        ("gpu_1:80", "gpu_1:80"),
        ("tcp://10.0.0.5", "10.0.0.5:7555"),
        ("\ufeff TCP://Host:7000/ \r\n", "host:7000"),
        ('"host:7000"', "host:7000"),
        ("7000", "127.0.0.1:7000"),
        ("::1", "[::1]:7555"),
        ("[::1]", "[::1]:7555"),
        ("tcp://[2001:db8::5]:7000", "[2001:db8::5]:7000"),
        ("fe80::1%Eth0", "[fe80::1%Eth0]:7555"),
    ],
)
def test_an_address_to_connect_to(typed, endpoint):
    assert parse_address(typed) == parse_address(f"tcp://{endpoint}") == f"tcp://{endpoint}"


@pytest.mark.parametrize(
    ("typed", "endpoint"),
    [
        (":7000", "*:7000"),
        ("*", "*:7555"),
        ("0.0.0.0", "0.0.0.0:7555"),
        ("::", "[::]:7555"),
        ("7000", "127.0.0.1:7000"),
        ("LOCALHOST:0", "127.0.0.1:0"),
    ],
)
def test_an_address_to_listen_on(typed, endpoint):
    assert parse_address(typed, binding=True) == f"tcp://{endpoint}"


@pytest.mark.parametrize(
    "typed",
    ["", "tcp://", "host:", ":7555", "*:7555", "host:0", "host:65536", "host:port", "a b", "user@host",
     "http://host", "10.0.0.256", "10.0.0:7555", "10.0.0.1:7555:1", "[10.0.0.1]", "1::2::3", "a..b",
     "ipc://", "ipc://@abstract", "ipc:///" + "x" * 200],
)  # fmt: skip
def test_a_wrong_address_is_quoted_with_its_source(typed):
    with pytest.raises(ValueError, match="MY_SETTING") as caught:
        parse_address(typed, "MY_SETTING")
    assert repr(typed) in str(caught.value)


def test_only_this_machine_counts_as_loopback():
    typed = ["127.0.0.2", "localhost", "::1", "127.example.com", "10.0.0.1"]
    assert [is_loopback(parse_address(address)) for address in typed] == [True, True, True, False, False]


@pytest.mark.parametrize(
    ("size", "spellings"),
    [
        (4 << 30, ["4GiB", "4g", "4G", "4Gi", "4 gib", "4096m", "4294967296", '"4g"\r\n', "\ufeff4\xa0GiB"]),
        (1_500_000_000, ["1.5GB", "1500 MB", "1.5e9", "1500000000 bytes"]),
        (512, [".5k", "512B"]),
        (2_010_000_000, ["2.01GB"]),  # a float would fall one short
        (0, ["0"]),
    ],
)
def test_a_size(size, spellings):
    assert {typed: parse_size(typed, "--memory") for typed in spellings} == dict.fromkeys(spellings, size)


@pytest.mark.parametrize(
    ("seconds", "spellings"),
    [
        (5400, ["90m", "1:30:00", "01:30:00", "1h30m", "1h 30min", "1.5H", "90 minutes", "5400", "'90m'\r\n"]),
        (216_000, ["2-12:00:00", "60:00:00", "2d12h", "2.5 days"]),
        (0.5, ["0.5", ".5s", "500ms", "5e-1", "0:00:00.5"]),
        (0, ["0", "0s"]),
    ],
)
def test_a_duration(seconds, spellings):
    assert {typed: parse_duration(typed, "--lifetime") for typed in spellings} == dict.fromkeys(spellings, seconds)


@pytest.mark.parametrize(
    ("parse", "spellings"),
    [
        (parse_size, ["", "g", "-1g", "4x", "4gg", "1,5g", "4 096", "0.5", "50%", "nan", "1e99", "1g512m", "9" * 99]),
        (parse_duration, ["", "m", "-5", "-5m", "inf", "nan", "1e999", "1h30", "1m30m", "30m1h", "1,5h", "1.2.3s"]),
        (parse_duration, ["5 weeks", "1:60:00", "1:30:00:00", "1:3:0", "2-12", "1h and 30m", "9" * 99 + "s"]),
    ],
)
def test_a_wrong_size_or_duration_is_quoted_with_its_source(parse, spellings):
    for typed in spellings:
        with pytest.raises(ValueError, match="MY_SETTING") as caught:
            parse(typed, "MY_SETTING")
        assert repr(typed) in str(caught.value)
    with pytest.raises(TypeError, match="MY_SETTING must be text"):
        parse(None, "MY_SETTING")


def test_a_clock_with_two_fields_is_not_guessed_at():
    with pytest.raises(ValueError, match="'1:30' is ambiguous: write 1h30m or 1m30s"):
        parse_duration("1:30", "--lifetime")


@pytest.fixture
def token_file(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAINFLOW_TOKEN_FILE", str(tmp_path / "token"))
    return tmp_path / "token"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("form", ["{}", "{}\n", "{}\r\n", "\n  {} \r\n\r\n", "{}\r\n\x1a", "{}\u200b\xa0"])
def test_a_token_file_as_editors_save_it(token_file, encoding, form):
    token_file.write_bytes(form.format(TOKEN).encode(encoding))
    assert find_token() == TOKEN


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (b"", "has 0 characters"),
        (b"x" * 40 + b"\ny", "several lines"),
        (TOKEN.encode("cp1252"), "not UTF-8"),
        (None, "cannot read"),
    ],
)
def test_a_bad_token_file_is_named(token_file, data, text):
    if data is not None:
        token_file.write_bytes(data)
    with pytest.raises(AuthError, match=text) as caught:
        find_token()
    assert str(token_file) in str(caught.value)


def test_the_argument_comes_before_the_variable_and_that_before_the_file(token_file, monkeypatch):
    token_file.write_text("f" * 32)
    monkeypatch.setenv("GRAINFLOW_TOKEN_FILE", f"{token_file}\r")
    monkeypatch.setenv("GRAINFLOW_TOKEN", "\r")
    assert find_token() == "f" * 32
    monkeypatch.setenv("GRAINFLOW_TOKEN", "v" * 32 + "\r\n")
    assert (find_token(), find_token("a" * 32)) == ("v" * 32, "a" * 32)
    with pytest.raises(TypeError, match="token must be text"):
        find_token(b"a" * 32)


def test_quotes_that_an_env_file_kept_are_not_part_of_a_value(token_file, monkeypatch):
    token_file.write_text(f"'{TOKEN}'\n", encoding="utf-8")
    monkeypatch.setenv("GRAINFLOW_TOKEN_FILE", f'"{token_file}"')
    assert find_token() == TOKEN
    monkeypatch.setenv("GRAINFLOW_TOKEN", f'"{"v" * 32}"\r')
    assert find_token() == "v" * 32
    assert find_token('"' + "a" * 32) == '"' + "a" * 32
    monkeypatch.setenv("GRAINFLOW_INSECURE", '"Yes"')
    assert switch_from_environment("GRAINFLOW_INSECURE")
