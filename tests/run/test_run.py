"""`grainflow run`. Most cases call the command in this process, against real workers."""

import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner

from clusters import COMMAND, eventually
from file_clusters import ODD_NAMES, tree_of, write
from grainflow.cli.main import main


@pytest.fixture
def run(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GRAINFLOW_ADDRESS", client.address)
    return lambda *words, input=None: CliRunner().invoke(main, ["run", *words], input, catch_exceptions=False)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("echo ::: a b ::: 1 2", ["echo a 1", "echo a 2", "echo b 1", "echo b 2"]),
        ("echo {2} -x {1} ::: a b :::+ 1 2", ["echo 1 -x a", "echo 2 -x b"]),
        ("echo :::: list ::::+ -", ["echo one x", "echo 'two words' y"]),
        ("echo {#}:{}", ["echo 1:x", "echo 2:y"]),
        ("--csv table echo {lr} {-1} ::: s", ["echo 0.1 s"]),
        (":::: list", ["one", "two words"]),
    ],
)
def test_sources_of_items(run, words, expected):
    write({"list": "one\r\n\r\ntwo words \r\n".encode("utf-16"), "table": "lr\n0.1"})
    assert run("--dry-run", *words.split(), input="x\ny\n").stdout.splitlines() == expected


@pytest.mark.parametrize(
    "table",
    [
        'lr,note\n0.1,"a, b"\n2,é\n',
        "\ufefflr;note\r\n0.1;a, b\r\n;\r\n2;é".encode(),
        "lr\tnote\r0.1\ta, b\r2\té\r".encode("utf-16"),
        'My trials, again\n\n,lr , note,\n,0.1, "a, b",\n,lr,note,\n,2,é,\n',
        "sep=|\nLR|Note\n0.1|a, b\n2|é\n",
    ],
)
def test_tables_as_people_save_them(run, table):
    write({"t.csv": table})
    assert run("--dry-run", "--csv", "t.csv", "x {lr} {note}").stdout == "x 0.1 'a, b'\nx 2 'é'\n"


@pytest.mark.parametrize(
    ("words", "table", "message"),
    [
        ("--csv t x {lr}", "lr,seed\n0,1,2\n", "line 2 of t has 3 of 2 cells"),
        ("--csv t x {lr}", b"lr\n1\n\xe9\n", "t is not UTF-8 text, at line 3"),
        ("--csv t x {lr}", 'lr\n"1\n2\n3\n', "never closed"),
        ("--csv t x {lr}", "lr,lr\n1,2\n", "two columns called 'lr'"),
        ("--csv t x {lr}", "rate\n1\n", "the item's names are ['rate']"),
        ("--csv t x", "", "t is empty"),
        ("x :::: t", "abc\0def\0", "--null"),
        ("x :::: absent", "", "absent"),
        ("x ::: a b :::+ c", "", "have 2 and 1 items"),
        ("x :::", "", "nothing follows :::"),
        ("x ::: a --dry-run", "", "--dry-run goes before the command"),
        ("--retries no x ::: a", "", "--retries"),
        ("--out {/} x ::: a/x b/x", "", "commands 1 and 2 would both write 'x'"),
        ("--variable NOT_SET_AT_ALL x ::: a", "", "is not set"),
    ],
)
def test_its_own_errors_name_their_cause(run, words, table, message):
    write({"t": table})
    done = run(*words.split())
    assert done.exit_code == 255 and message in done.stderr


def test_files_that_the_template_names_are_inputs(run):
    write({"train.sh": "mkdir $2; echo $1 $WHO > $2/log", "trials.csv": "lr\n0.1\n0.01\n0.1\n"})
    done = run("--csv", "trials.csv", "--variable", "WHO=me", "--out", "runs/{lr}", "sh train.sh {lr} runs/{lr}")
    assert (done.exit_code, tree_of("runs")) == (0, {"0.1/log": "0.1 me\n", "0.01/log": "0.01 me\n"})


def test_output_is_kept_whole_and_in_order(run):
    names = b"\0".join(name.encode(errors="surrogateescape") for name in ODD_NAMES)
    assert run("-0", "-k", "printf %s {}; printf '\\0'", input=names).stdout_bytes == names + b"\0"
    assert run("--tag", "seq", ":::", "2").stdout == "2\t1\n2\t2\n"


def test_failures_are_counted_and_listed(run):
    write({"undeclared": ""})
    done = run("echo ran; cat {}", ":::", "/dev/null", "undeclared", "\x1b[2J")
    assert (done.exit_code, done.stdout) == (2, "ran\n" * 3)
    table = done.stderr.partition("last words")[2]
    assert "echo ran; cat undeclared" in table and "2 of 3 commands failed" in table and "--in" in table
    assert "\x1b" not in table
    stopped = run("--max-errors", "1", "false", input="1\n" * 1000)
    assert stopped.exit_code == 2 and "998 did not finish" in stopped.stderr


def test_a_checkpoint_runs_only_what_is_new_changed_or_failed(run, tmp_path):
    def ran(*items, word="first"):
        write({"log": ""})
        template = f"echo {{}} >> {tmp_path}/log; grep good {{}} > {{}}.out; test -s {{}}.out && echo {word}"
        done = run("--checkpoint", "db", "--in", "{}", "--out", "{}.out", template, ":::", *items)
        assert done.stdout.split() == [word] * (len(items) - done.exit_code)
        return "".join(sorted(Path("log").read_text().split()))

    write({"a": "good", "b": "good", "c": "bad", "d": "good"})
    assert ran(*"abc") == "abc"
    assert ran(*"dcba") == "cd"
    write({"a": "good again"})
    Path("b.out").unlink()
    assert ran(*"abd") == "ab"
    assert ran(*"ab", word="second") == "ab"


def test_a_checkpoint_takes_duplicates_and_keeps_numbers(run):
    words = "-k", "--checkpoint", "db", "echo {#} {} $GRAINFLOW_SEED $$"
    first = run(*words, input="a\na\n").stdout.splitlines()
    *same, new = run(*words, input="a\na\nb\n").stdout.splitlines()
    assert same == first and new.startswith("3 b ") and len({line.split()[2] for line in first}) == 2


@pytest.mark.slow
def test_the_count_of_failures_stops_at_101(run):
    assert run("false", input="1\n" * 300).exit_code == 101


@pytest.mark.slow
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_run_with_no_cluster_leaves_no_process_when_it_is_stopped(tmp_path, number, status):
    pid = tmp_path / "pid"
    with subprocess.Popen([*COMMAND, "run", "-j1", "echo $$ > {}; sleep 1000", ":::", pid], cwd=tmp_path) as process:
        eventually(lambda: pid.exists() and pid.read_text())
        started = psutil.Process(process.pid).children(recursive=True)
        assert int(pid.read_text()) in [each.pid for each in started]
        process.send_signal(number)
    assert process.returncode == status
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(started, 10)[1])


@pytest.mark.slow
def test_a_closed_pipe_ends_it_quietly(run):
    Path("list").write_text("100000\n" * 1000)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, "run", "seq", "::::", "list"], **pipes) as process:
        assert process.stdout.readline() == b"1\n"
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)
