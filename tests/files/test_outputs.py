"""What a grain writes to `gf.output` arrives whole, once, and inside the folder of outputs."""

import os
import shutil
import time

import numpy as np
import pytest

import grainflow as gf
from file_clusters import ODD_NAMES, start_far_host, tree_of, write
from logbook import Logbook

MIB = 1 << 20


def shout(file):
    gf.output(file.name).write_text(file.read_text().upper())


def note(name):
    gf.output(str(name)).write_text(str(name))
    return name


def test_outputs_arrive_under_their_names(either):
    write(dict.fromkeys(ODD_NAMES, "text") | {"empty.txt": "", "large.txt": "x" * 9 * MIB}, "in")
    either.map(shout, gf.files("in") + gf.files("in/.*"), outputs="out/new")
    assert tree_of("out/new") == {name: text.upper() for name, text in tree_of("in").items()}
    assert len(os.listdir("out/new")) == len(os.listdir("in"))


def varied(item):
    (folder := gf.output(f"runs/{item}")).mkdir()
    (folder / "empty").mkdir()
    write({"deep/a": "a", "run": "#!/bin/sh"}, folder)
    (folder / "run").chmod(0o755)
    np.savetxt(f"{gf.output(f'beside/{item}')}.csv", [item])
    gf.output(f"never/{item}")
    return folder / "run"


def test_it_gives_what_a_plain_loop_gives(either, tmp_path, monkeypatch):
    results = either.map(varied, range(3))
    arrived = tree_of(".")
    assert all(os.access(path, os.X_OK) and (path.parent / "empty").is_dir() for path in results)
    monkeypatch.chdir(tmp_path / "runs/0/empty")
    assert (list(map(varied, range(3))), tree_of(".")) == (results, arrived)


def test_every_kind_of_call_has_outputs(either):
    class Writer(gf.Grain):
        def init(self):
            note(f"init {self.item}")

        def compute(self):
            gf.output(f"step {self.item}").write_text(str(self.round))

    assert list(either.imap(note, iter("ab"), outputs="o")) == ["a", "b"]
    assert either.map_reduce(note, range(3), gf.add, outputs="o") == 3
    assert either.map(lambda names: list(map(note, names)), "cdefg", vectorize=2, outputs="o") == list("cdefg")
    assert either.flow("hi").map(note).to_list() == ["h", "i"] and os.path.exists("h")
    either.gang(lambda comm: note(f"rank {comm.rank}"), 2, outputs="o")
    with either.executor(outputs="o") as executor:
        assert executor.submit(note, "j").result() == "j" and os.path.exists("o/j")
    with either.job(Writer, [0], outputs="o") as job:
        job.run(), job.run()
    names = [*"abcdefgj012", "rank 0", "rank 1", "init 0"]
    assert tree_of("o") == {name: name for name in names} | {"step 0": "1"}


def test_outputs_of_grains_too_quick_to_be_watched_arrive(either):
    either.map(lambda item: item % 20_000 or note(item), range(100_000))
    assert sorted(map(int, tree_of("."))) == list(range(0, 100_000, 20_000))


def test_a_grain_that_fails_leaves_nothing(either):
    def grain(item):
        return 1 // int(note(item))

    assert isinstance(either.map(grain, range(3), errors="return", retries=1)[0], ZeroDivisionError)
    assert sorted(os.listdir()) == ["1", "2"]


@pytest.mark.parametrize("names", [("same", "same"), ("a", "a/b"), ("a/b", "a"), ("./a//b", "a/b")])
def test_two_grains_cannot_claim_one_name(either, names):
    results = either.map(note, [*names, "other"], errors="return")
    (clash,) = [result for result in results if isinstance(result, FileExistsError)]
    assert "both claim" in str(clash) and "give each its own name" in str(clash)
    assert sorted(tree_of(".").values()) == sorted(result for result in results if result is not clash)


@pytest.mark.parametrize("name", ["../x", "a/../../x", "/tmp/x", "", ".", "a\0b"])
def test_a_name_outside_the_folder_is_refused(client, name):
    for call in note, lambda name: client.map(note, [name]):
        with pytest.raises(ValueError, match="needs a name inside the folder of outputs"):
            call(name)


def test_the_client_checks_names_too_and_follows_no_link_outwards(either, tmp_path):
    write({"outside/kept": "kept"})
    os.mkdir("out")
    os.symlink("../outside", "out/folder")
    os.symlink("../outside/kept", "out/file")
    linked, replaced = either.map(note, ["folder/kept", "file"], outputs="out", errors="return")
    assert isinstance(linked, PermissionError) and replaced == "file"
    assert tree_of("outside") == {"kept": "kept"}

    from grainflow.shipping.outputs import OutputFolder
    from grainflow_protocol.files.transfers import Commit, Deliver, Member

    folder = OutputFolder(str(tmp_path / "out"), is_durable=False, first_try_wins=False)
    (trouble,) = folder.deliver(Deliver([(1, 0)], [Commit(1, 0, 0, 1, [b"../x"], [Member(b"../x", 1, 1)])]), [b"x"])
    assert "inside the folder" in trouble.text and not os.path.exists("x")


@pytest.mark.parametrize("order", [(0, 1, 0, 2), (0, 0, 1, 1, 2), (0, 1, 2, 0, 1, 2), (0, 1, 2, 1, 2)])
def test_a_piece_that_comes_by_two_routes_changes_nothing(tmp_path, order):
    """What was sent on a direct link that stalled may arrive after its repeat by the relay, and after later pieces."""
    from grainflow.shipping.outputs import OutputFolder
    from grainflow_protocol.files.transfers import Commit, Deliver, Member

    folder = OutputFolder(str(tmp_path), is_durable=False, first_try_wins=False)
    commit = Commit(1, 0, 0, 1, [b"x"], [Member(b"x", 7, 3)])
    for at in order:
        assert not any(folder.deliver(Deliver([(7, at)], [commit] if at == 2 else []), [b"abc"[at : at + 1]]))
    assert tree_of(tmp_path) == {"x": "abc"}


def test_what_is_there_already_is_written_over_and_nothing_else_is_lost(either):
    write({"runs/0/deep/a": "old", "runs/0/mine": "mine", "taken/kept": "kept"})
    either.map(varied, [0])
    assert (tree_of("runs/0")["deep/a"], tree_of("runs/0")["mine"]) == ("a", "mine")
    with pytest.raises(FileExistsError, match="A folder has that name already"):
        either.map(note, ["taken"])
    with pytest.raises(NotADirectoryError, match="outputs must be a folder"):
        either.map(note, ["a"], outputs="taken/kept")


def test_an_input_may_be_linked_or_copied_to_an_output(either):
    write({"in/a": "a"})

    def grain(file):
        os.symlink(file, gf.output("link"))
        shutil.copy(file, gf.output("copy"))

    either.map(grain, gf.files("in"))
    assert tree_of(".") == {"in/a": "a", "link": "a", "copy": "a"} and not os.path.islink("link")


def test_setup_has_no_outputs(client):
    with pytest.raises(gf.GrainflowError, match="setup runs on every worker"):
        client.map(abs, [1], setup=lambda _: gf.output("x"))


@pytest.mark.slow
def test_after_a_death_the_file_is_that_of_the_try_whose_result_arrived(far, tmp_path):
    book = Logbook(tmp_path)

    class Fatal(str):
        def __reduce__(self):
            book.note(0)
            return os._exit(1) if book.counts()[0] == 1 else (str, (str(self),))

    def grain(_):
        gf.output("pid").write_text(pid := str(os.getpid()))
        return Fatal(note(pid))

    (pid,) = far.map(grain, [0], outputs="out")
    assert tree_of("out") == {"pid": pid, pid: pid}


@pytest.mark.slow
def test_speculation_is_no_clash(far):
    def grain(item):
        time.sleep(0.5 if item == 19 else 0.01)
        return note(item)

    assert far.map(grain, range(20), speculate=True) == list(range(20))
    assert len(tree_of(".")) == 20


@pytest.mark.slow
def test_no_room_at_the_client_fails_that_grain_alone(tcp, tmp_path):
    source = """if True:
        import resource, sys, grainflow as gf
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        grain = lambda size: gf.output(str(size)).write_text("x" * size)
        print(gf.Client().map(grain, [1, 9_000_000, 2], errors="return", outputs=sys.argv[1]))
    """
    tcp.start_broker()
    start_far_host(tcp, "w")
    script = tcp.run_script(source, tmp_path / "out")
    assert script.wait(60) == 0
    assert "File too large: the client could not put the output '9000000' in" in script.log.read_text()
    assert tree_of(tmp_path / "out") == {"1": "x", "2": "xx"}


@pytest.fixture
def small_disk(tmp_path):
    """Mounts a disk of 8 MiB at a path."""
    mounted = []

    def mount(path):
        path.mkdir()
        if os.system(f"mount -t tmpfs -o size=8m tmpfs {path} 2>/dev/null"):
            pytest.skip("it cannot mount a tmpfs")
        mounted.append(path)
        return path

    yield mount
    for path in mounted:
        os.system(f"umount -l {path}")


@pytest.mark.slow
def test_a_full_disk_at_either_end_fails_that_grain_alone(small_disk, tcp, tmp_path):
    def copy(file):
        shutil.copyfile(file, gf.output(file.name))

    tcp.start_broker()
    small_disk(tmp_path / "tmp-small")
    start_far_host(tcp, "small")
    write({"1": "a", "2": "b" * 12 * MIB, "3": "c"}, tmp_path / "in")
    client, files = tcp.client(), gf.files(tmp_path / "in")
    _, error, _ = client.map(copy, files, errors="return", outputs=tmp_path / "out")
    assert "No space left on device (in this worker's cache" in str(error)
    assert tree_of(tmp_path / "out") == {"1": "a", "3": "c"}

    start_far_host(tcp, "large")
    client.wait_for_workers(2)
    for order in files, files[::-1], files[1:2]:
        client.map(copy, order, outputs=tmp_path / "out")
    assert tree_of(tmp_path / "out") == tree_of(tmp_path / "in")

    _, error, _ = client.map(copy, files, errors="return", outputs=small_disk(tmp_path / "full"))
    assert "No space left on device: the client could not put the output '2'" in str(error)
    assert tree_of(tmp_path / "full") == {"1": "a", "3": "c"}


@pytest.mark.slow
@pytest.mark.parametrize(("kept", "words"), [(lambda path: path, "Call gf.output"), (str, "No such file")])
def test_a_path_of_an_earlier_round_cannot_be_written_to(either, kept, words):
    class Writer(gf.Grain):
        def init(self):
            self.path = kept(gf.output("a"))

        def compute(self):
            with open(self.path, "w") as file:
                file.write(str(self.round))

    with either.job(Writer, [0]) as job:
        job.run()
        with pytest.raises(FileNotFoundError, match=words):
            job.run()
    assert tree_of(".") == {"a": "0"}


def test_an_executor_s_later_call_writes_over_a_file(client, tmp_path):
    with client.executor(outputs=tmp_path) as executor:
        for text in "old", "new":
            executor.submit(lambda text: gf.output("a").write_text(text), text).result()
    assert tree_of(tmp_path) == {"a": "new"}
