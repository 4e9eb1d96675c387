"""`gf.command` on real workers."""

import itertools
import os
import subprocess
from pathlib import Path

import psutil
import pytest

import grainflow as gf
from clusters import TOKEN, eventually
from cuda_clusters import standin_cluster
from file_clusters import ODD_NAMES, tree_of, write

SPAN = "date +%s%N; sleep 0.05; date +%s%N; : {}"


def overlap(results):
    spans = sorted(tuple(map(int, done.stdout.split()[:2])) for done in results)
    return any(later[0] < earlier[1] for earlier, later in itertools.pairwise(spans))


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def here(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return client


def test_files_with_odd_names_go_in_and_come_back(either):
    write({name: ascii(name) for name in ODD_NAMES})
    copy = gf.command("cp {} '{.}.copy'", inputs=["{}"], outputs=["{.}.copy"])
    either.map(copy, ODD_NAMES, outputs="out")
    assert tree_of("out") == {name.removesuffix("txt") + "copy": ascii(name) for name in ODD_NAMES}


def test_a_command_changes_only_its_own_copies(either):
    write({"a": "a", "b": "b", "c": "c", "common/deep/x": "x"})
    change = "cat common/deep/x >> {}; echo spoiled >> common/deep/x; ls -A; touch litter"
    for _ in range(2):
        results = either.map(gf.command(change, inputs=["common"], outputs=["{}"]), gf.files("?"), outputs="out")
        assert [sorted(done.stdout.split()) for done in results] == [[name, "common"] for name in "abc"]
    assert tree_of("out") == {"a": "ax", "b": "bx", "c": "cx"}
    assert (Path("a").read_text(), tree_of("common")) == ("a", {"deep/x": "x"})


def test_inputs_from_outside_the_folder_get_names_inside_it(either, tmp_path, monkeypatch):
    write({"model": "M", "lib/x": "X", "far.txt": "F", "work/near.txt": "N"})
    monkeypatch.chdir("work")
    template = f"cat {tmp_path}/model ../lib/x {{}} > {{.}}.out"
    join = gf.command(template, inputs=[tmp_path / "model", "../lib", "{}"], outputs=["{.}.out"])
    either.map(join, ["../far.txt", tmp_path / "work/near.txt"])
    assert tree_of(".") == {"near.txt": "N", "far.out": "MXF", "near.out": "MXN"}


def test_each_failure_is_its_own_and_leaves_nothing(either):
    write(dict.fromkeys(["good", "exits", "forgets", "killed", "forgets.out"], "old"))
    script = """case {} in
        exits) echo half > {}.out; seq 100 >&2; (exit 3) | cat;; killed) kill -9 $$;; good) echo new > {}.out;; esac"""
    items = ["good", "exits", "forgets", "killed", "absent"]
    good, exits, forgets, killed, absent = either.map(
        gf.command(script, inputs="{}", outputs="{}.out"), items, errors="return"
    )
    assert (type(good), good.returncode) == (subprocess.CompletedProcess, 0)
    assert (type(exits), exits.returncode, killed.returncode) == (subprocess.CalledProcessError, 3, -9)
    assert exits.stderr.endswith("99\n100\n") and exits.__notes__[0].endswith("99\n    100")
    assert (type(forgets), forgets.filename) == (FileNotFoundError, "forgets.out")
    assert "upload" not in " ".join(forgets.__notes__)
    assert type(absent) is FileNotFoundError and "absent" in str(absent)
    assert {name: text for name, text in tree_of(".").items() if ".out" in name} == {
        "good.out": "new\n",
        "forgets.out": "old",
    }


def test_it_is_a_function_like_any_other(here):
    write({"a": "A", "b": "B"})
    show = gf.command("mkdir {1}.d; cp {1} {1}.d/x; ln -s x {1}.d/link; echo {}", inputs=["{1}"], outputs=["{1}.d"])
    assert show("a").stdout == "a\n"
    assert tree_of("a.d") == {"x": "A", "link": "A"}
    assert here.flow(["a", "b"]).map(show).map(lambda done: done.stdout).to_list() == ["a\n", "b\n"]
    with here.executor() as executor:
        assert executor.submit(show, "b", 2).result().stdout == "b 2\n"
    with here.job(show, ["a"]) as job:
        assert [job.run(number).results[0].stdout for number in (1, 2)] == ["a 1\n", "a 2\n"]
    assert tree_of("b.d") == {"x": "B", "link": "B"}
    slots = here.on_each_worker(gf.command("echo {%}", text=False))
    assert sorted(done.stdout for done in slots.values()) == [b"1\n", b"2\n"]
    assert [done.stdout for done in here.map(gf.command("echo {#}"), "abc")] == ["1\n", "2\n", "3\n"]
    with pytest.raises(ValueError, match="vectorize cannot be used with a command"):
        here.map(show, ["a"], vectorize=2)


def test_plain_words_mean_what_they_do_in_a_shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write({"script": "echo no first line"})
    os.chmod("script", 0o755)
    assert gf.command("./script", inputs=["script"])().stdout == "no first line\n"
    assert gf.command("echo")("--version").stdout == "--version\n"
    assert "grainflow-command-" in gf.command("printenv PWD")().stdout
    for words, status in ("exit 3", 3), ("no-such-program", 127):
        with pytest.raises(subprocess.CalledProcessError, match=f"status {status}"):
            gf.command(words)()


def test_bad_declarations_are_refused_at_once():
    with pytest.raises(FileNotFoundError, match="an input of the command"):
        gf.command("true", inputs=["no such file"])
    with pytest.raises(ValueError, match="inside the folder"):
        gf.command("true", outputs=["../{}"])
    with pytest.raises(TypeError, match="inputs must be a list of paths"):
        gf.command("true", inputs=[1])


def test_it_sees_neither_the_token_nor_a_gpu_of_another_worker(far):
    [done] = far.map(gf.command("env; : {}"), [0])
    assert TOKEN not in done.stdout and "\nCUDA_VISIBLE_DEVICES=\n" in "\n" + done.stdout


def test_its_children_end_with_it(here):
    template = "sleep 1000 & echo $!; setsid sleep 1000 >/dev/null 2>&1 & echo $!; : {}"
    [done] = here.map(gf.command(template), [0])
    pids = list(map(int, done.stdout.split()))
    assert len(pids) == 2 and eventually(lambda: all(map(has_ended, pids)))


def test_streams_behave_as_in_a_terminal(here, caplog):
    template = "cat; yes | head -1; echo a >/dev/stderr; echo b >/dev/stderr; touch {}"
    [done] = here.map(gf.command(template), ["undeclared"])
    assert (done.stdout, done.stderr) == ("y\n", "a\nb\n")
    assert "wrote 'undeclared', which is lost" in caplog.text


@pytest.mark.slow
def test_lanes_take_turns(here):
    timed = gf.command(SPAN + "; echo {%}")
    results = here.flow(range(6), lanes=3).map(timed).to_list()
    for slot in "12":
        assert not overlap([done for done in results if done.stdout.split()[2] == slot])


@pytest.mark.slow
def test_output_is_bounded():
    assert len(gf.command("head -c 5000000 /dev/zero >&2")().stderr) == 1 << 20
    with pytest.raises(gf.LimitExceeded, match="write that to a file"):
        gf.command("yes")()


@pytest.mark.slow
def test_a_timeout_ends_the_command(tmp_path):
    with gf.LocalCluster(1, device="cpu") as cluster, gf.Client(cluster) as client, pytest.raises(gf.GrainTimeout):
        client.map(gf.command("echo $$ > {}; exec sleep 1000"), [tmp_path / "pid"], timeout=2)
    assert eventually(lambda: has_ended(int((tmp_path / "pid").read_text())))


@pytest.mark.slow
def test_the_workers_of_one_gpu_take_turns_unless_it_is_oversubscribed(tmp_path):
    with standin_cluster(tmp_path, 2) as cluster, gf.Client(cluster) as client:
        results = client.map(gf.command(SPAN + "; echo $CUDA_VISIBLE_DEVICES"), range(12))
        assert not overlap(results) and {done.stdout.split()[2] for done in results} == {"0"}
        os.mkdir(met := tmp_path / "met")
        meet = f"cd {met}; touch {{%}}; until [ -e 1 -a -e 2 ]; do sleep 0.01; done"
        assert len(client.on_each_worker(gf.command(meet, oversubscribe=True), timeout=60)) == 2
