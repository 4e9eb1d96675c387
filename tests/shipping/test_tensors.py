"""Real PyTorch tensors as items, arguments, state and results."""

import warnings

import pytest

import grainflow as gf
from cuda_clusters import gpu_cluster
from grainflow_protocol import payloads
from grainflow_protocol.wire.link import payload_bytes
from scripts import run_script

torch = pytest.importorskip("torch", reason="PyTorch is not installed, and grainflow does not depend on it")

DTYPES = sorted({kind for kind in vars(torch).values() if isinstance(kind, torch.dtype)}, key=str)
GRID = torch.arange(120_000.0).reshape(4, 3, 100, 100)
TENSORS = {
    "large": GRID,
    "bfloat16": GRID.bfloat16(),
    "row": GRID[2, 1, 7],
    "strided": GRID[:, :, ::3, 5],
    "transposed": GRID[1, 1].T,
    "channels last": GRID.contiguous(memory_format=torch.channels_last),
    "expanded": torch.arange(3).expand(4, 3),
    "conjugate": torch.tensor([1 + 2j, 3j]).conj(),
    "negative": torch.tensor([1 + 2j]).conj().imag,
    "empty": torch.empty(0, 3),
    "0-d": torch.tensor(True),
    "leaf": torch.ones(3, requires_grad=True),
    "in a graph": torch.ones(3, requires_grad=True) * 2,
    "parameter": torch.nn.Parameter(torch.ones(2, 2)),
    "frozen parameter": torch.nn.Parameter(torch.arange(3), requires_grad=False),
}


def same(value):
    return value


class Tagged(torch.Tensor):
    pass


class SaysItIsOnAGpu(torch.Tensor):
    is_cpu = False


@pytest.mark.parametrize("tensor", TENSORS.values(), ids=TENSORS)
def test_a_tensor_goes_out_and_back_as_it_was(client, tensor):
    for back in (*client.map(same, [tensor]), *client.imap(same, iter([tensor])), *client.map(lambda _: tensor, [0])):
        assert (type(back), back.dtype, back.requires_grad) == (type(tensor), tensor.dtype, tensor.requires_grad)
        assert torch.equal(back, tensor)
        assert back.stride() == tensor.clone().stride()


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_keeps_its_bits(client):
    kinds = [kind for kind in DTYPES if not str(kind).startswith(("torch.qint", "torch.quint"))]
    bits = torch.arange(64, dtype=torch.uint8) % 2
    for kind, back in zip(kinds, client.map(same, [bits.view(kind) for kind in kinds]), strict=True):
        assert back.dtype == kind and torch.equal(back.view(torch.uint8), bits)


def test_sparse_quantized_and_meta_tensors_and_subclasses(client):
    tagged = torch.ones(2).as_subclass(Tagged)
    tagged.unit = "m"
    with warnings.catch_warnings(action="ignore"):
        quantized = torch.quantize_per_tensor(torch.ones(4), 0.5, 0, torch.qint8)
        given = [torch.eye(3).to_sparse(), quantized, torch.empty(5, device="meta"), tagged]
        sparse, quantized, meta, tagged = client.map(same, given)
    assert sparse.is_sparse and torch.equal(sparse.to_dense(), torch.eye(3))
    assert quantized.dequantize().tolist() == [1] * 4
    assert meta.is_meta and meta.shape == (5,)
    assert (type(tagged), tagged.unit, tagged.tolist()) == (Tagged, "m", [1, 1])


def test_a_view_sends_its_own_elements_as_a_raw_frame_without_a_copy():
    storage = torch.zeros(64, 1 << 16, dtype=torch.bfloat16)
    stream, frame = payloads.dump(storage[5])
    assert len(stream) < 1000 and len(frame) == 1 << 17
    storage[5] = 1
    assert payloads.load([stream, frame]).eq(1).all()
    assert payload_bytes(payloads.dump(storage[:, 0])) < 1000


def test_a_tensor_serves_as_items(client):
    rows = torch.arange(2000.0).reshape(500, 4)
    assert torch.equal(torch.stack(client.map(lambda row: row * 2, rows)), rows * 2)


def test_a_write_to_an_item_is_not_seen_in_the_next_round(client):
    with client.job(lambda item: float(item.add_(1)[0]), [torch.zeros(100_000)]) as job:
        assert job.run().results == job.run().results == [1]


def test_a_model_keeps_its_tied_weights_and_its_gradients(client):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    model[1].weight = model[0].weight

    def step(model):
        model(torch.ones(3)).sum().backward()
        return model

    [back] = client.map(step, [model])
    assert back[0].weight is back[1].weight
    assert torch.allclose(back[0].weight.grad, step(model)[0].weight.grad)


def test_a_sum_takes_views_and_tensors_in_a_graph_and_leaves_them_alone(client):
    weights = torch.ones(100, 3, requires_grad=True)
    total = client.map_reduce(lambda item: {"view": weights[item], "loss": weights.sum() * item}, range(100), gf.add)
    assert total["view"].tolist() == [100] * 3 and total["loss"].item() == 300 * 4950
    assert not total["loss"].requires_grad


def test_a_device_tensor_lands_on_the_host_where_there_is_no_gpu(client):
    dump = payloads.Dump(torch.ones(3).as_subclass(SaysItIsOnAGpu))
    assert dump.has_device_arrays and not payloads.Dump(torch.ones(3)).has_device_arrays
    assert payloads.load(dump.parts).device.type == "cpu"
    total = client.map_reduce(lambda _: torch.ones(3).as_subclass(SaysItIsOnAGpu), range(50), gf.add, torch.ones(3))
    assert total.tolist() == [51] * 3


@pytest.mark.slow
def test_a_checkpoint_knows_tensors_by_their_values(tmp_path):
    source = """
        import os, torch, grainflow as gf
        weights = torch.full((3,), float(os.environ["WEIGHT"]))
        with gf.LocalCluster(1) as cluster, gf.Client(cluster) as client:
            try:
                print(client.map(lambda row: (float(row @ weights), os.getpid()), [torch.ones(3)], checkpoint=PATH))
            except gf.GrainflowError as error:
                print(error)
    """.replace("PATH", repr(str(tmp_path / "journal")))
    first, again, changed = (run_script(tmp_path, source, WEIGHT=weight) for weight in "112")
    assert first.startswith("[(3.0, ") and again == first and "weights" in changed


@pytest.mark.gpu
def test_tensors_on_a_real_gpu():
    if not torch.cuda.is_available():
        pytest.skip("PyTorch sees no GPU")

    def double(item):
        return item.is_cuda, torch.cuda.current_stream().cuda_stream == gf.device().stream.ptr, item * 2

    rows = GRID.bfloat16()
    with gpu_cluster(1) as cluster, gf.Client(cluster) as client:
        for row, (landed, is_on_lane, back) in zip(rows, client.map(double, list(rows.cuda())), strict=True):
            assert landed and is_on_lane and back.is_cpu and torch.equal(back, row * 2)
        total = client.map_reduce(lambda _: torch.ones(3, device="cuda"), range(100), gf.add, torch.ones(3))
        assert total.is_cpu and total.tolist() == [101] * 3
