"""`gf.File` brings a file of the client to the grain that needs it."""

import gc
import multiprocessing
import os
import pathlib
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import grainflow as gf
from clusters import eventually, in_background, worker_processes
from file_clusters import ODD_NAMES, start_far_host, write
from logbook import Logbook

MIB = 1 << 20


def look(file):
    path = pathlib.Path(str(file))
    return file.name, path.name, path.read_bytes()


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def cached(host):
    return list(host.tmp.glob("grainflow-cache-*/*.file"))


def test_a_pattern_gives_sorted_files_and_no_match_is_an_error(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(dict.fromkeys(["p/b.jpg", "p/a.jpg", "p/deep/c.jpg", "p/d.png", "p/x.jpg/e", "q[1]/f[2].jpg"], ""))
    assert list(map(str, gf.files("p/**/*.jpg"))) == ["p/a.jpg", "p/b.jpg", "p/deep/c.jpg"]
    assert gf.files("q[1]") == gf.files(pathlib.Path("q[1]/f[2].jpg")) == [gf.File(tmp_path / "q[1]/f[2].jpg")]
    assert [file.name for file in gf.files("p/*/")] == ["deep", "x.jpg"]
    with pytest.raises(FileNotFoundError, match=rf"no file matches 'p/\*\.gif' in {tmp_path}"):
        gf.files("p/*.gif")
    with pytest.raises(FileNotFoundError, match="only folders do"):
        gf.files("p/de*")


def test_it_keeps_its_name_and_content_whatever_the_name(either):
    write({name: ascii(name) for name in ODD_NAMES} | {"empty.txt": "", "large.txt": noise(9 * MIB)}, "in")
    files = gf.files("in/*.txt") + gf.files("in/.*")
    assert len(files) == len(ODD_NAMES) + 2
    assert either.map(look, files) == list(map(look, files))


def test_it_may_stand_anywhere(either):
    write({name: name for name in "abcde"})
    captured, shared = gf.File("a"), either.broadcast({"file": gf.File("b")})

    def grain(item, argument):
        files = captured, shared.value["file"], item["deep"][0], argument, gf.device().state
        return "".join(each if isinstance(each, str) else each.read_text() for each in files)

    in_setup = gf.File("e")
    with either.job(grain, iter([{"deep": [gf.File("c")]}]), setup=lambda _: in_setup.read_text()) as job:
        assert job.run(gf.File("d")).results == ["abcde"]
        write({"c": "C", "d": "D"})
        assert job.run(gf.File("d")).results == ["abCDe"]


def test_every_kind_of_call_takes_it(either):
    write({f"{number}.txt": str(number) for number in range(10)})

    def number(file):
        return int(file.read_text())

    class Reader(gf.Grain):
        def init(self):
            self.path = str(self.item)

        def result(self):
            return int(pathlib.Path(self.path).read_text())

    expected = list(range(10))
    assert list(either.imap(number, (gf.File(f"{at}.txt") for at in expected))) == expected
    assert either.map(lambda files: list(map(number, files)), gf.files("*.txt"), vectorize=4) == expected
    assert either.map_reduce(number, gf.files("*.txt"), gf.add) == 45
    assert either.flow(gf.files("*.txt")).map(number).to_list() == expected
    assert either.gang(lambda comm, file: number(file), 2, gf.File("7.txt")) == [7, 7]
    with either.executor() as executor:
        assert list(executor.map(number, gf.files("*.txt"))) == expected
    with either.job(Reader, gf.files("3.txt")) as job:
        assert job.run().results == job.run().results == [3]


def test_a_folder_arrives_whole_and_a_program_can_be_run(far):
    write({"tool/run": "#!/bin/sh\necho ran", "tool/deep/data": "x"})
    os.mkdir("tool/empty")
    os.chmod("tool/run", 0o755)

    def grain(folder):
        return sorted(os.listdir(folder)), os.popen(f"{folder}/run").read(), open(f"{folder}/deep/data").read()

    assert far.map(grain, [gf.File("tool/")]) == [(["deep", "empty", "run"], "ran\n", "x")]


def test_a_slash_leads_into_a_folder_and_other_methods_of_a_path_say_what_to_use(either):
    write({"set/inner": "x"})
    folder = gf.File("set")
    assert either.map(lambda file: (file.read_text(), (folder / "inner").read_text()), [folder / "inner"]) == [
        ("x", "x")
    ]
    with pytest.raises(AttributeError, match=r"Path\(file\).with_suffix"):
        either.map(lambda file: file.with_suffix(".png"), [folder])


def test_it_returns_as_the_clients_own_and_a_workers_own_is_refused(far):
    write({"a": "a"})
    (back,) = far.map(lambda file: file.read_text() and file, [gf.File("a")])
    assert (back, str(back), back.read_text()) == (gf.File("a"), "a", "a")
    with pytest.raises(gf.PickleError, match=r"write it to gf\.output"):
        far.map(gf.File, ["a"])


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_grains_child_can_read_it(far, method):
    write({"a": "a"})

    def grain(file):
        with multiprocessing.get_context(method).Pool(1) as pool:
            return pool.map(gf.File.read_text, [file])

    assert far.map(grain, [gf.File("a")]) == [["a"]]


def test_on_the_clients_machine_nothing_is_copied(tcp, client, tmp_path):
    tcp.start_broker()
    tcp.start_worker("near")
    write({"a": "a"}, tmp_path)
    for each in client, tcp.client():
        assert each.map(str, [gf.File(tmp_path / "a")]) == [str(tmp_path / "a")]


def test_a_file_that_cannot_be_read_fails_its_grain_alone(either):
    write({"a": "a", "c": "c"})
    first, missing, last = either.map(gf.File.read_text, map(gf.File, "abc"), errors="return")
    assert (first, last, type(missing), missing.filename) == ("a", "c", FileNotFoundError, os.path.abspath("b"))


def test_what_is_no_file_is_refused(far):
    os.mkfifo("pipe")
    with pytest.raises(OSError, match="neither a file nor a folder"):
        far.map(gf.File.read_text, [gf.File("pipe")])


def test_a_worker_gets_no_file_that_was_not_named(far):
    write({"secret": "x"})

    def grain(path):
        from grainflow_protocol.files.inputs import load

        return load(path, path).read_text()

    gc.collect()
    with pytest.raises(PermissionError):
        far.map(grain, [os.path.abspath("secret")])


def test_files_are_read_only_near_their_turn_so_later_changes_show(far, tmp_path):
    book = Logbook(tmp_path)
    write({f"in/{number:03}": "old" for number in range(300)})
    answer = in_background(far.map, lambda f: book.hold(0) or f.read_text(), gf.files("in"), errors="return")
    eventually(lambda: len(book.holders()) == 2)
    write({"in/140": "new"})
    os.unlink("in/141")
    book.release()
    results = answer.result(60)
    assert isinstance(results.pop(141), FileNotFoundError)
    assert results == ["old"] * 140 + ["new"] + ["old"] * 158


@pytest.mark.slow
def test_a_file_that_is_being_rewritten_arrives_whole_or_not_at_all(far):
    def rewrite():
        while not answer.done():
            write({"next": bytes([random.randrange(256)]) * 9 * MIB})
            os.replace("next", "file")

    write({"file": bytes(9 * MIB)})
    answer = in_background(
        lambda: [
            far.map(lambda f: len(set(f.read_bytes()[::999])), [gf.File("file")], errors="return") for _ in range(10)
        ]
    )
    rewrite()
    assert all(each == [1] or "keeps changing" in str(each[0]) for each in answer.result())


def test_the_next_file_arrives_while_a_grain_runs(tcp, tmp_path):
    tcp.start_broker()
    host, book = start_far_host(tcp, "w"), Logbook(tmp_path)
    write({f"{number:02}": str(number) for number in range(20)}, tmp_path / "in")

    def grain(file):
        time.sleep(0.02)
        if file.name == "10":
            book.hold(0)
        return file.read_text()

    answer = in_background(tcp.client().map, grain, gf.files(tmp_path / "in"))
    eventually(book.holders)
    eventually(lambda: {"10", "11"} <= {path.read_text() for path in cached(host)})
    book.release()
    assert answer.result(60) == list(map(str, range(20)))


@pytest.mark.slow
def test_content_crosses_to_a_host_once(tcp, tmp_path):
    tcp.start_broker()
    relay = tcp.relay()
    start_far_host(tcp, "w", procs=2, address=relay.address)
    write(
        {f"{number}": noise(200_000, number % 20) for number in range(40)} | {"model": noise(6 * MIB)}, tmp_path / "in"
    )
    items = [(gf.File(tmp_path / "in/model"), file) for file in gf.files(tmp_path / "in/[0-9]*")]
    size = 6 * MIB + 20 * 200_000
    for _ in range(2):
        with tcp.client() as client:
            client.wait_for_workers(2)
            assert set(client.map(lambda pair: sum(map(os.path.getsize, pair)), items)) == {6 * MIB + 200_000}
        assert size < len(relay.recorded) < 1.05 * size
        for file in gf.files(tmp_path / "in"):
            os.utime(file)


@pytest.mark.slow
def test_the_cache_keeps_its_bound_and_a_larger_file_still_passes(tcp, tmp_path):
    tcp.start_broker()
    host = start_far_host(tcp, "w", "--cache", "16MiB")
    write({f"{number}": noise(MIB, number) for number in range(50)} | {"25": noise(40 * MIB)}, tmp_path / "in")
    files = gf.files(tmp_path / "in")
    assert tcp.client().map(lambda file: len(file.read_bytes()), files) == list(map(os.path.getsize, files))
    assert 0 < sum(path.stat().st_size for path in host.tmp.rglob("*") if path.is_file()) <= 16 * MIB


def test_a_grain_that_writes_to_its_copy_spoils_no_other(far):
    write({"a": "a"})

    def spoil():
        os.chmod(file, 0o644)
        pathlib.Path(file).write_text("b")

    file = gf.File("a")
    far.on_each_worker(spoil)
    assert far.on_each_worker(file.read_text) == {"a": "a", "b": "a"}
    assert file.read_text() == "a"


@pytest.mark.slow
def test_waiting_for_a_file_does_not_count_against_the_timeout(tcp, tmp_path):
    tcp.start_broker()
    start_far_host(tcp, "w", address=tcp.relay(bytes_per_s=2 * MIB).address)
    write({"a": noise(4 * MIB)}, tmp_path)
    assert tcp.client().map(os.path.getsize, [gf.File(tmp_path / "a")], timeout=1) == [4 * MIB]


@pytest.mark.slow
def test_each_job_sees_a_broadcast_file_as_it_is_then(far, far_cluster):
    shared = far.broadcast({"settings": gf.File("a")})
    for text in "old", "new":
        write({"a": text})
        assert far.on_each_worker(lambda: shared.value["settings"].read_text()) == {"a": text, "b": text}
    eventually(lambda: not [path for host in far_cluster.hosts for path in host.tmp.glob("*/scratch/*/*/a")])


@pytest.mark.slow
@pytest.mark.parametrize("is_item", [True, False])
def test_threads_that_ask_at_once_all_get_a_path_that_lasts(far, is_item):
    write({"a": noise(5 * MIB, is_item)})

    def grain(item):
        with ThreadPoolExecutor(4) as pool:
            return list(map(os.path.getsize, list(pool.map(str, [item or captured] * 4))))

    captured = gf.File("a")
    assert far.map(grain, [captured if is_item else None]) == [[5 * MIB] * 4]


@pytest.mark.slow
def test_the_timeout_runs_again_after_threads_have_waited_for_files(tcp, tmp_path):
    tcp.start_broker()
    start_far_host(tcp, "w")
    write({str(number): noise(MIB, number) for number in range(8)}, tmp_path / "in")

    def grain(_):
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(str, files))
        time.sleep(10)

    files = gf.files(tmp_path / "in")
    with pytest.raises(gf.GrainTimeout):
        tcp.client().map(grain, [0], timeout=0.5)


@pytest.mark.slow
def test_the_part_of_a_file_that_a_killed_worker_had_fetched_is_removed(tcp, tmp_path):
    tcp.start_broker()
    host, client = start_far_host(tcp, "w", address=tcp.relay(bytes_per_s=4 * MIB).address), tcp.client()
    write({"large": noise(40 * MIB), "small": "s"}, tmp_path)

    def drafts():
        return list(host.tmp.glob("grainflow-cache-*/*.draft"))

    with client.job(look, [gf.File(tmp_path / "large")]) as job:
        job.start()
        eventually(drafts)
        host.send_signal(signal.SIGSTOP)  # or its next worker would begin the same file
        worker_processes(host)[0].kill()
    host.send_signal(signal.SIGCONT)
    assert client.map(look, [gf.File(tmp_path / "small")]) == [("small", "small", b"s")]
    assert not drafts()


def test_numpy_can_map_it(client, tmp_path):
    np.save(tmp_path / "a.npy", [7])
    assert client.map(lambda file: np.load(file, mmap_mode="r")[0], gf.files(tmp_path)) == [7]


@pytest.mark.slow
def test_a_grain_does_not_wait_behind_files_that_it_has_not_used(tcp, tmp_path):
    tcp.start_broker()
    patient = "from grainflow_gpuworker.files import prefetch; prefetch._PATIENCE_S, prefetch._MOST_AHEAD = 600, 1"
    start_far_host(tcp, "w", **tcp.patched(patient + "; prefetch.Wish.is_wanted = True"))
    write({f"{number:02}": str(number) for number in range(80)}, tmp_path / "in")
    answer = in_background(
        tcp.client().map, lambda files: [int(file.read_text()) for file in files[::-1]], [gf.files(tmp_path / "in")]
    )
    assert answer.result(30) == [list(range(80))[::-1]]


@pytest.mark.slow
def test_a_large_file_crosses_a_slow_link_once_while_another_client_has_a_job(tcp, tmp_path):
    tcp.start_broker(**tcp.patched("from grainflow_broker.core.control import assets; assets._SLOW_S = 2.5"))
    start_far_host(tcp, "w", procs=2)
    relay, other, book = tcp.relay(bytes_per_s=4 * MIB), tcp.client(), Logbook(tmp_path)
    write({"a": noise(20 * MIB)}, tmp_path)
    with other.job(book.hold, [0]) as job:
        job.start()
        eventually(book.holders)
        answer = in_background(tcp.client(relay.address).map, os.path.getsize, [gf.File(tmp_path / "a")])
        assert answer.result(40) == [20 * MIB]
    assert len(relay.recorded) < 21 * MIB
