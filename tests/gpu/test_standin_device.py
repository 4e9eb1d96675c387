"""The stand-in device is only of use if it is strict, so these tests make the mistakes it must catch."""

import inspect
import json
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

import standin_device
from standin_device import Card, MigSlice, build

UNAVAILABLE = standin_device.unavailable_reason()
pytestmark = pytest.mark.skipif(UNAVAILABLE is not None, reason=str(UNAVAILABLE))

MIB = 1 << 20


def raised(error_type, function, *args):
    """The error that `function(*args)` raises. Scenarios use this in place of pytest, which loads slowly."""
    try:
        function(*args)
    except error_type as error:
        return error
    raise AssertionError(f"{function} did not raise {error_type.__name__}")


@pytest.fixture
def run(tmp_path):
    """Run self-contained functions, in order, in one new process on the stand-in. Gives the last result."""

    def run_scenarios(*scenarios, **machine):
        sources = [textwrap.dedent(inspect.getsource(function)) for function in (raised, *scenarios)]
        calls = [f"result = {scenario.__name__}()" for scenario in scenarios]
        script = tmp_path / "scenario.py"
        script.write_text("\n".join([*sources, *calls, "import json; print(json.dumps(result))"]))
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("CUDA_")}
        variables = inherited | standin_device.environment(tmp_path, **machine)
        process = subprocess.run([sys.executable, script], env=variables, capture_output=True, text=True)
        assert (process.returncode, process.stderr) == (0, ""), process.stderr
        return json.loads(process.stdout)

    return run_scenarios


def test_a_missing_wait_gives_wrong_data(run):
    def between_streams():
        import cupy

        from standin_device import kernels

        producer, consumer = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
        with producer:
            values = kernels.fill(cupy.empty(4, "float32"), 7)
        assert (values.get(stream=consumer) != 7).all()
        consumer.wait_event(producer.record())
        assert (values.get(stream=consumer) == 7).all()

        # Waiting for everything afterwards does not put the two in order.
        with producer:
            kernels.fill(values, 8)
        with consumer:
            copied = values.copy()
        cupy.cuda.Device().synchronize()
        assert (copied.get() == 7).all()

    def against_the_null_stream():
        import cupy

        from standin_device import kernels

        values = kernels.fill(cupy.empty(4, "float32"), 1)
        assert (values.get(stream=cupy.cuda.Stream(non_blocking=True)) != 1).all()
        blocking = cupy.cuda.Stream()
        assert (values.get(stream=blocking) == 1).all()
        with blocking:
            kernels.fill(values, 2)
        assert [cupy.cuda.Stream.null.done for _ in range(4)][::3] == [False, True]
        with blocking:
            kernels.fill(values, 3)
        assert (values.get() == 3).all()

    def on_the_host():
        import cupy
        import cupyx

        host = cupyx.zeros_pinned(4, "float32")
        with cupy.cuda.Stream(non_blocking=True) as stream:
            cupy.ones(4, "float32").get(out=host, blocking=False)
        assert (host == 0).all()
        stream.synchronize()
        assert (host == 1).all()

    run(between_streams, against_the_null_stream, on_the_host)


def test_a_pinned_source_dropped_early_gives_wrong_data(run):
    def scenario():
        import cupy
        import cupyx
        import numpy

        def upload_then_reuse(allocate):
            source = allocate(4, "float32")
            source[:] = 1
            target = cupy.empty(4, "float32")
            target.set(source)
            del source
            allocate(4, "float32")[:] = 2
            return target.tolist()

        return {"pinned": upload_then_reuse(cupyx.empty_pinned), "pageable": upload_then_reuse(numpy.empty)}

    assert run(scenario) == {"pinned": [2] * 4, "pageable": [1] * 4}


def test_memory_is_finite_counted_and_starts_as_rubbish(run):
    def scenario():
        import cupy
        import cupyx

        from standin_device import control

        mib = 1 << 20
        held = cupy.empty(3 * mib, "uint8")
        pinned = cupyx.empty_pinned(mib + 1, "uint8")
        assert held.get().all()
        assert cupy.cuda.runtime.memGetInfo() == (mib, 4 * mib)
        raised(cupy.cuda.memory.OutOfMemoryError, cupy.empty, 2 * mib, "uint8")
        with cupy.cuda.Device(1):
            cupy.empty(6 * mib, "uint8")
        cupy.cuda.Device().synchronize()
        assert control.counters() == control.Counters(1, device_bytes=3 * mib, pinned_bytes=2 * mib)

        del held, pinned
        cupy.empty(4 * mib, "uint8")  # running out was not sticky
        cupy.get_default_memory_pool().free_all_blocks()
        cupy.get_default_pinned_memory_pool().free_all_blocks()
        assert control.counters() == control.Counters(1, device_bytes=0, pinned_bytes=0)

    run(scenario, cards=[Card(memory=4 * MIB), Card(memory=8 * MIB)])


def test_a_fault_comes_late_and_sticks_to_every_stream(run):
    def scenario():
        import cupy
        from cupy.cuda import driver, runtime

        from standin_device import control, kernels

        guilty, innocent = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
        values = kernels.fill(cupy.empty(4, "float32"), 1)
        called = []
        with guilty:
            control.inject_fault(710)
        event = guilty.record()
        innocent.synchronize()

        guilty.launch_host_func(called.append, "skipped")
        assert str(raised(runtime.CUDARuntimeError, guilty.synchronize)).startswith("cudaErrorAssert: device-side")
        assert raised(runtime.CUDARuntimeError, innocent.synchronize).status == 710
        assert raised(runtime.CUDARuntimeError, cupy.empty, 1 << 20).status == 710
        error = raised(driver.CUDADriverError, kernels.scale, values, 2)
        assert (error.status, str(error)) == (710, "CUDA_ERROR_ASSERT: device-side assert triggered")
        assert runtime.eventQuery(event.ptr) == 710
        assert not any(event.done for _ in range(10))
        assert called == []

    run(scenario)


def test_work_advances_without_a_synchronise(run):
    def host_functions_wake_a_sleeper():
        import threading

        import cupy

        woken = threading.Event()
        cupy.cuda.Stream(non_blocking=True).launch_host_func(threading.Event.set, woken)
        assert woken.wait(60)

    def queries_follow_the_seed():
        import cupy

        stream = cupy.cuda.Stream(non_blocking=True)
        events = [stream.record() for _ in range(20)]
        return [[event.done for _ in range(4)].index(True) for event in events]

    refusals = run(host_functions_wake_a_sleeper, queries_follow_the_seed, seed=1)
    assert set(refusals) == {1, 2, 3}
    assert run(queries_follow_the_seed, seed=1) == refusals


def test_engines_overlap_only_where_a_card_would(run):
    def scenario():
        import time

        import cupy
        import cupyx

        from standin_device import control, kernels

        first, second = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
        values, target = cupy.empty((2, 1000), "float32")
        source = cupyx.zeros_pinned(1000, "float32")
        kernels.fill(values, 0).get()  # compile first
        control.clear_timeline()

        with first:
            start = first.record()
            kernels.fill(values, 1, seconds=0.25)
            end = first.record()
            values.set(source)
        with second:
            target.set(source)
            kernels.fill(target, 2, seconds=0.01)
        kernel, copy_behind, copy_beside, other_kernel = control.timeline()

        assert (kernel.kind, kernel.name, kernel.stream) == ("kernel", "standin_fill", first.ptr)
        assert (copy_beside.kind, copy_beside.bytes, copy_beside.pinned) == ("h2d", 4000, True)
        assert abs(copy_beside.end_s - copy_beside.start_s - 0.01) < 1e-6
        assert copy_beside.overlaps(kernel)
        assert copy_behind.start_s >= kernel.end_s
        assert other_kernel.start_s >= kernel.end_s

        assert raised(cupy.cuda.runtime.CUDARuntimeError, cupy.cuda.get_elapsed_time, start, end).status == 600
        end.synchronize()
        assert time.monotonic() >= kernel.end_s
        assert cupy.cuda.get_elapsed_time(start, end) > 499.9  # the card runs at half speed

    run(scenario, cards=[Card(speed=0.5, copy_bytes_per_s=400_000)])


def test_lanes_go_on_while_one_waits(run):
    def scenario():
        import threading
        from concurrent.futures import ThreadPoolExecutor

        import cupy
        import numpy

        def lane(number):
            with cupy.cuda.Stream(non_blocking=True):
                total = cupy.zeros(8, "float32")
                for _ in range(100):
                    total += cupy.asarray(numpy.full(8, number, "float32"))
                return total.tolist()

        gate = threading.Event()
        stalled = cupy.cuda.Stream(non_blocking=True)
        stalled.launch_host_func(threading.Event.wait, gate)
        with ThreadPoolExecutor(5) as pool:
            waiter = pool.submit(stalled.synchronize)
            totals = list(pool.map(lane, range(4)))
            waited = not waiter.done()
            gate.set()
        assert waited
        return totals

    assert run(scenario) == [[100 * number] * 8 for number in range(4)]


def test_kernels_compute_from_their_source(run):
    def ready_made():
        import cupy

        from standin_device import kernels

        left, right, out = cupy.empty((3, 300), "float32")
        kernels.scale(kernels.add(kernels.fill(left, 1), kernels.fill(right, 2), out), 3)
        assert (out.get() == 9).all()

    def every_float16():
        import cupy
        import numpy

        left = numpy.arange(2**16, dtype="uint16").view("float16")
        right = numpy.random.default_rng(0).permutation(left)
        with numpy.errstate(all="ignore"):
            assert numpy.array_equal((cupy.asarray(left) + cupy.asarray(right)).get(), left + right, equal_nan=True)

    def philoxs_known_answer():
        import cupy

        philox = cupy.random.Philox4x3210(size=256)
        cupy.random._generator_api.init_curand(philox.generator, philox.state(), 0, 256)
        words = philox.random_raw((4, 256)).get().view("uint32")
        assert words[:, 0].tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]

    def darts_counted_with_cupys_default_accelerator():
        import cupy

        from standin_device import control

        x, y = darts = cupy.random.Generator(cupy.random.Philox4x3210(1)).random((2, 1_000_000), dtype="float32")
        hits = int((x * x + y * y <= 1).sum())
        assert any(record.name.startswith("cupy_cub_sum") for record in control.timeline())
        x, y = darts.get()
        assert hits == (x * x + y * y <= 1).sum()

    run(ready_made, every_float16, philoxs_known_answer, darts_counted_with_cupys_default_accelerator)


@pytest.mark.slow
def test_raw_kernels_have_cudas_threads_and_memory(run):
    def indices_and_atomics():
        import cupy

        source = """extern "C" __global__ void visit(int* visits, int* total) {
            const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
            const int z = blockIdx.z * blockDim.z + threadIdx.z;
            visits[(z * gridDim.y * blockDim.y + y) * gridDim.x * blockDim.x + x] += 1;
            atomicAdd(total, STEP);
        }"""
        visits, total = cupy.zeros(24 * 30, "int32"), cupy.zeros(1, "int32")
        cupy.RawKernel(source, "visit", ("-DSTEP=2",))((2, 3, 4), (5, 3, 2), (visits, total))
        assert (visits.get() == 1).all() and total.tolist() == [2 * 24 * 30]

    def barriers_and_shuffles():
        import cupy
        import numpy

        source = """extern "C" __global__ void mix(int* out) {
            extern __shared__ int staged[];
            const int own = threadIdx.x;
            staged[own] = own;
            __syncthreads();
            out[own] = staged[63 - own];
            out[64 + own] = __shfl_sync(~0u, own, 3, 8);
            out[128 + own] = __shfl_up_sync(~0u, own, 2);
            out[192 + own] = __shfl_down_sync(~0u, own, 2, 16);
            out[256 + own] = __shfl_xor_sync(~0u, own, 5);
        }"""
        out, own = cupy.empty((5, 64), "int32"), numpy.arange(64)
        cupy.RawKernel(source, "mix")((1,), (64,), (out,), shared_mem=256)
        expected = 63 - own, own // 8 * 8 + 3, own - 2 * (own % 32 >= 2), own + 2 * (own % 16 < 14), own ^ 5
        assert numpy.array_equal(out.get(), expected)

    def templates_and_a_modules_variable():
        import cupy
        import numpy

        source = """__device__ double kept;
            template <class T> __global__ void keep(T value) { kept = value; }
            template <class T> __global__ void recall(T* out) { *out = kept; }"""
        module = cupy.RawModule(code=source, name_expressions=["keep<short>", "recall<double>"])
        module.get_function("keep<short>")((1,), (1,), (numpy.int16(-7),))
        module.get_function("recall<double>")((1,), (1,), (out := cupy.empty(1),))
        assert out.tolist() == [-7]

    run(indices_and_atomics, barriers_and_shuffles, templates_and_a_modules_variable)


@pytest.mark.slow
@pytest.mark.parametrize("accelerators", ["cub", ""])
def test_cupys_routines_agree_with_numpy(run, monkeypatch, accelerators):
    def scenario():
        import cupy
        import numpy

        rng = numpy.random.default_rng(0)
        table = rng.random((7, 600))
        on_host = table, rng.integers(50, size=5000), rng.normal(size=700).astype("float16"), table + 1j * table[::-1]
        on_device = [cupy.asarray(array) for array in on_host]

        def results(xp, reals, counts, halves, complexes):
            return {
                "sums": [reals.sum(), reals.sum(0), reals.sum(1), complexes.sum(), (1 + reals / 99).prod(1)],
                "extremes": [reals.min(), reals.max(1), reals.argmax(), reals.argmin(), reals.argmin(1), halves.max()],
                "scans": [reals.cumsum(), reals.cumsum(0), reals.cumsum(1), (1 + reals / 99).cumprod(1)],
                "histograms": [xp.bincount(counts), xp.histogram(reals, xp.asarray([0.1, 0.5, 0.6]))[0]],
                "sorts": [xp.sort(reals), xp.argsort(counts, kind="stable"), xp.lexsort(counts.reshape(2, -1))],
                "products": [reals @ reals.T, reals[:, :3].T @ reals[:, 3:8], complexes @ complexes.T],
                "others": [reals[reals > 0.5], xp.exp(complexes), xp.sqrt(halves * halves)],
            }

        expected = results(numpy, *on_host)
        for group, arrays in results(cupy, *on_device).items():
            for number, (array, wanted) in enumerate(zip(arrays, expected[group], strict=True)):
                numpy.testing.assert_allclose(array.get(), wanted, err_msg=f"{group} {number}", strict=True)

    monkeypatch.setenv("CUPY_ACCELERATORS", accelerators)
    run(scenario)


@pytest.mark.slow
def test_precompiled_routines_run_late_and_take_their_time(run):
    def scenario():
        import cupy
        import numpy

        from standin_device import control

        values = cupy.asarray([[3.0, 1.0], [2.0, 4.0]])
        rng = cupy.random.Generator(cupy.random.Philox4x3210(1, size=256))
        cupy.cuda.Device().synchronize()
        for name, routine in {
            "execute_dist": lambda: rng.random(4),
            "cub_device_reduce": values.sum,
            "thrust_argsort": values.argsort,
            "cublas_gemm": lambda: values @ values,
        }.items():
            control.set_kernel_seconds(name, 0.01)
            with cupy.cuda.Stream(non_blocking=True) as stream:
                result = routine()
            record = control.timeline()[-1]
            assert (record.name, record.stream) == (name, stream.ptr)
            assert abs(record.end_s - record.start_s - 0.01) < 1e-6
            assert not numpy.array_equal(result.get(), result.get(stream=stream)), name

    run(scenario)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mistake", "status"),
    [
        ("a wild pointer", 700),
        ("a pageable pointer", 700),
        ("an overrun", 700),
        ("endless recursion", 700),
        ("a failed assertion", 710),
        ("a trap", 719),
        ("a draw into a wild pointer", 700),
        ("a sum of a wild pointer", 700),
    ],
)
def test_a_kernel_that_crashes_is_a_late_and_sticky_fault(run, monkeypatch, mistake, status):
    def scenario():
        import os

        import cupy
        import numpy
        from cupy.cuda import runtime

        source = """
            __device__ __noinline__ int descend(volatile int* above) {
                volatile int here = *above;
                return here ? descend(&here) + here : 0;
            }
            extern "C" __global__ void wild() { *(volatile int*)8 = 1; }
            extern "C" __global__ void store(char* bytes, int at) { bytes[at] = 1; }
            extern "C" __global__ void recurse(int* one) { *one = descend(one); }
            extern "C" __global__ void check(int* one) { assert(*one == 0); }
            extern "C" __global__ void trap() { __trap(); }"""

        def launch(name, *arguments):
            cupy.RawKernel(source, name)((1,), (1,), arguments)

        pageable, page, one = numpy.zeros(8), cupy.empty(4096, "uint8"), cupy.asarray([1], "int32")
        wild = cupy.ndarray(8, "float64", cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(8, 64, None, 0), 0))
        rng = cupy.random.Generator(cupy.random.Philox4x3210(1, size=256))
        launch("store", page, numpy.int32(4095))
        cupy.cuda.Device().synchronize()
        {
            "a wild pointer": lambda: launch("wild"),
            "a pageable pointer": lambda: launch("store", numpy.uint64(pageable.ctypes.data), numpy.int32(0)),
            "an overrun": lambda: launch("store", page, numpy.int32(4096)),
            "endless recursion": lambda: launch("recurse", one),
            "a failed assertion": lambda: launch("check", one),
            "a trap": lambda: launch("trap"),
            "a draw into a wild pointer": lambda: rng.standard_normal(8, out=wild),
            "a sum of a wild pointer": wild.sum,
        }[os.environ["MISTAKE"]]()
        runtime.memGetInfo()  # the kernel has not run yet
        return [raised(runtime.CUDARuntimeError, call).status for call in (one.get, runtime.memGetInfo)]

    monkeypatch.setenv("MISTAKE", mistake)
    assert run(scenario) == [status, status]


@pytest.mark.slow
def test_what_cannot_run_says_so_and_does_no_harm(run):
    def scenario():
        import cupy

        def launch(body, name="odd"):
            cupy.RawKernel(f'extern "C" __global__ void odd(int* out) {{ {body} }}', name)((1,), (1,), (values,))

        values = cupy.asarray([[[1.0, 2.0]]] * 2)
        message = str(raised(NotImplementedError, launch, "*out = __brev(*out);"))
        assert "cannot run odd" in message and "__brev" in message
        ptx = 'asm("mov.u32 %0, %%smid;" : "=r"(*out));'
        assert "cannot run odd" in str(raised(NotImplementedError, launch, ptx))
        raised(cupy.cuda.compiler.CompileException, launch, "try { throw 1; } catch (int) {}")  # g++ would take it
        assert "CUDA_ERROR_NOT_FOUND" in str(raised(cupy.cuda.driver.CUDADriverError, launch, "", "absent"))
        for generator in (cupy.random.XORWOW, cupy.random.MRG32k3a):
            assert "use cupy.random.Philox4x3210" in str(raised(NotImplementedError, generator))
        batched = raised(NotImplementedError, cupy.matmul, values, values.transpose(0, 2, 1))
        assert "has no cupy_backends.cuda.libs.cublas.gemmStridedBatchedEx" in str(batched)
        return float(values.sum())

    assert run(scenario) == 6


def test_racing_processes_build_once_and_see_the_whole_file(tmp_path):
    script = """
import pathlib, sys
from standin_device import build
build.CACHE = pathlib.Path(sys.argv[1])
# This compiler notes each run, and leaves half its output in place for a while.
compiler = 'echo run >> "$0/runs"; echo -n half > "$3"; sleep 0.3; echo -n " and half" >> "$3"'
print(build.built("out.txt", "source", ["sh", "-c", compiler, sys.argv[1]]).read_text())
"""
    command = [sys.executable, "-c", script, tmp_path]
    with ThreadPoolExecutor(3) as threads:
        outputs = list(threads.map(lambda _: subprocess.check_output(command, cwd=build.PACKAGE.parent), range(3)))
    assert outputs == [b"half and half\n"] * 3
    assert (tmp_path / "runs").read_text() == "run\n"


def test_without_a_cpp_compiler_there_is_a_reason_to_skip(tmp_path, monkeypatch):
    (tmp_path / "gcc").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert standin_device.unavailable_reason() == "the stand-in device needs g++"


def test_the_runner_gives_a_command_a_gpu_and_passes_on_its_status():
    script = """
import importlib.util, pynvml
pynvml.nvmlInit()
print(pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByIndex(0)), importlib.util.find_spec("clusters"))
raise SystemExit(7)
"""
    command = [sys.executable, "-m", "standin_device", sys.executable, "-Pc", script]
    environment = os.environ | {"PYTHONPATH": str(build.PACKAGE.parent)}
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (7, "Stand-in GPU None\n"), process.stderr


def test_cuda_sees_the_cards_that_its_variables_allow(run):
    def scenario():
        import os
        import warnings

        from cupy.cuda import runtime

        def expect(names, **variables):
            # CUDA has not started yet, so each child reads the variables afresh.
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                child = os.fork()
            if child:
                assert os.waitpid(child, 0)[1] == 0, variables
                return
            os.environ.update(variables)
            if names:
                seen = [runtime.getDeviceProperties(n)["name"] for n in range(runtime.getDeviceCount())]
                assert seen == [name.encode() for name in names], seen
            else:
                assert raised(runtime.CUDARuntimeError, runtime.getDeviceCount).status == 100
            os._exit(0)

        expect(["B", "A"], CUDA_VISIBLE_DEVICES="0,1")
        expect(["A", "B"], CUDA_VISIBLE_DEVICES="0,1", CUDA_DEVICE_ORDER="PCI_BUS_ID")
        expect(["A", "B"], CUDA_VISIBLE_DEVICES="GPU-aa1,GPU-aa2")
        expect(["A"], CUDA_VISIBLE_DEVICES="1,7,0")
        expect(["C MIG 2g.20gb"], CUDA_VISIBLE_DEVICES="MIG-two")
        expect([], CUDA_VISIBLE_DEVICES="GPU-aa")
        expect([], CUDA_VISIBLE_DEVICES="")

        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        properties = runtime.getDeviceProperties(0)
        assert (properties["major"], properties["minor"], properties["totalGlobalMem"]) == (8, 6, 1 << 20)
        assert properties["uuid"].hex() == "aa2" + "0" * 29
        assert runtime.deviceGetPCIBusId(0) == "0000:02:00.0"

    cards = [
        Card(name="A", uuid="GPU-aa100000-0000-0000-0000-000000000000"),
        Card(name="B", uuid="GPU-aa200000-0000-0000-0000-000000000000", compute_capability=(8, 6), memory=MIB),
        Card(name="C", mig_slices=[MigSlice(), MigSlice(uuid="MIG-two", profile="2g.20gb")]),
    ]
    run(scenario, cards=cards, cuda_order=[1, 0, 2])


def test_nvml_reports_fields_refusals_and_slices(run):
    def scenario():
        import pynvml as nvml

        raised(nvml.NVMLError_Uninitialized, nvml.nvmlDeviceGetCount)
        nvml.nvmlInit()
        assert nvml.nvmlSystemGetDriverVersion().startswith("580.")
        assert nvml.nvmlSystemGetCudaDriverVersion() == 13000
        plain, shy, sliced = map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))
        raised(nvml.NVMLError_InvalidArgument, nvml.nvmlDeviceGetHandleByIndex, 3)

        assert nvml.nvmlDeviceGetName(nvml.nvmlDeviceGetHandleByUUID("GPU-plain")) == "Plain card"
        assert nvml.nvmlDeviceGetMemoryInfo(plain).free == 70
        assert nvml.nvmlDeviceGetCudaComputeCapability(plain) == (9, 0)
        assert nvml.nvmlDeviceGetUtilizationRates(plain).gpu == 55
        assert nvml.nvmlDeviceGetTemperature(plain, 0) == nvml.nvmlDeviceGetTemperatureV(plain, 0) == 81
        assert nvml.nvmlDeviceGetPowerUsage(plain) == 70_000
        assert nvml.nvmlDeviceGetCurrentClocksEventReasons(plain) == 0x20
        assert nvml.nvmlDeviceGetMigMode(plain) == [0, 0]

        assert nvml.nvmlDeviceGetVirtualizationMode(shy) == 2
        assert nvml.nvmlDeviceGetPciInfo(shy).busId == "00000000:02:00.0"
        raised(nvml.NVMLError_NotSupported, nvml.nvmlDeviceGetPowerUsage, shy)

        assert nvml.nvmlDeviceGetMigMode(sliced) == [1, 1]
        raised(nvml.NVMLError_NoPermission, nvml.nvmlDeviceGetMemoryInfo, sliced)
        part = nvml.nvmlDeviceGetMigDeviceHandleByIndex(sliced, 0)
        assert nvml.nvmlDeviceGetUUID(part).startswith("MIG-")
        assert nvml.nvmlDeviceGetMemoryInfo(part).total == 10
        raised(nvml.NVMLError_NotSupported, nvml.nvmlDeviceGetUtilizationRates, part)
        raised(nvml.NVMLError_NotFound, nvml.nvmlDeviceGetMigDeviceHandleByIndex, sliced, 1)
        nvml.nvmlShutdown()

    readings = {"memory_used": 30, "utilization": 55, "temperature": 81, "clock_event_reasons": 0x20}
    cards = [
        Card(name="Plain card", uuid="GPU-plain", memory=100, **readings),
        Card(virtualization_mode=2, refuses=["power"]),
        Card(mig_slices=[MigSlice(memory=10)], refuses={"memory": 4}),
    ]
    run(scenario, cards=cards)


def test_nothing_loads_until_cupy_is_imported(run):
    def scenario():
        import importlib.util
        import sys

        assert importlib.util.find_spec("cupy") is not None
        return [name for name in sys.modules if name.startswith(("cupy", "numpy", "standin_device"))]

    assert run(scenario) == []


def test_cupy_can_be_broken_while_nvml_lists_cards(run):
    def scenario():
        import pynvml

        pynvml.nvmlInit()
        return pynvml.nvmlDeviceGetCount(), str(raised(ImportError, __import__, "cupy"))

    count, message = run(scenario, broken_cupy=True)
    assert count == 1
    assert "cannot open shared object file" in message


def test_kernels_compile_without_a_driver():
    script = """
from standin_device import kernels, nvrtc
assert nvrtc.compile_cubin("#include <cupy/complex.cuh>\\n" + kernels.SOURCE).startswith(b"\\x7fELF")
nvrtc.compile_cubin("__global__ void broken() { undeclared; }", arch="sm_80")
"""
    tests = os.path.dirname(os.path.dirname(__file__))
    process = subprocess.run([sys.executable, "-c", script], cwd=tests, capture_output=True, text=True)
    assert 'CompileError: kernel.cu(1): error: identifier "undeclared" is undefined' in process.stderr
