"""Pickles PyTorch's tensors as raw buffers. Nothing here imports PyTorch until a tensor arrives.

PyTorch's own pickle copies a view's whole storage into the stream, and loads a GPU's tensor only on a GPU.
"""

from __future__ import annotations

import importlib
import pickle
import sys
from collections.abc import Callable
from typing import Any

from grainflow_protocol.grain import Device
from grainflow_protocol.wire.link import check_size


def is_tensor(value: Any) -> bool:
    return issubclass(type(value), getattr(sys.modules.get("torch"), "Tensor", ()))


def is_device_tensor(value: Any) -> bool:
    return is_tensor(value) and not (value.is_cpu or value.is_meta)


def is_bare_device_tensor(value: Any) -> bool:
    """Whether `value` is a GPU tensor that `clone` copies whole: it has no subclass, gradient or attribute."""
    if not is_device_tensor(value) or type(value) is not (torch := sys.modules["torch"]).Tensor:
        return False
    return _is_plain(torch, value) and not value.__dict__ and not (value.is_leaf and value.grad is not None)


def clone(tensor: Any) -> Any:
    """A copy on the same device, outside the autograd graph."""
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def reduce_tensor(value: Any, load: Callable[..., Any]) -> Any:
    """Reduce a tensor for `reducer_override`. `load` must call `load_tensor` with a device and its own arguments.

    A host tensor's memory is not copied if it has no gaps. A GPU's is fetched on the calling thread's stream.
    """
    torch = sys.modules["torch"]
    if not _is_plain(torch, value):
        return NotImplemented  # PyTorch pickles a sparse or nested tensor as plain ones, which come back here
    check_size(size := value.numel() * value.element_size())
    host = value.detach().as_subclass(torch.Tensor).cpu().resolve_conj().resolve_neg()
    if not _has_no_gaps(host):
        host = host.contiguous()
    raw = pickle.PickleBuffer(_bytes_of(host)) if size else b""
    layout = str(host.dtype).removeprefix("torch."), tuple(host.shape), host.stride()
    arguments = raw, *layout, type(value), value.requires_grad, is_device_tensor(value)
    gradient = value.grad if value.is_leaf else None
    if gradient is None and not value.__dict__:
        return load, arguments
    return load, arguments, (gradient, value.__dict__), None, None, _set_state


def load_tensor(
    device: Device | None,
    raw: Any,
    dtype: str,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    kind: type,
    requires_grad: bool,
    was_on_device: bool,
) -> Any:
    torch: Any = importlib.import_module("torch")
    # The bytes are always copied: a tensor cannot be read-only, and the frame may be loaded again next round.
    tensor = torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device="cpu")
    if tensor.numel():
        memoryview(_bytes_of(tensor))[:] = memoryview(raw).cast("B")
    if was_on_device and device is not None and device.kind == "cuda" and torch.cuda.is_available():
        tensor = tensor.cuda()
    if kind is torch.nn.Parameter:
        return kind(tensor, requires_grad)
    return (tensor if kind is torch.Tensor else tensor.as_subclass(kind)).requires_grad_(requires_grad)


def _set_state(tensor: Any, state: tuple[Any, dict[str, Any]]) -> None:
    tensor.grad = state[0]
    tensor.__dict__.update(state[1])


def _is_plain(torch: Any, value: Any) -> bool:
    """Whether the tensor is fully described by its elements, shape and attributes."""
    if value.layout is not torch.strided or value.is_quantized or value.is_nested or value.is_meta:
        return False
    own_ways = {"__reduce_ex__", "__reduce__", "__getstate__", "__setstate__", "__torch_dispatch__", "__slots__"}
    ancestry = type(value).__mro__
    subclasses = ancestry[: ancestry.index(torch.Tensor)]
    return all(kind is torch.nn.Parameter or own_ways.isdisjoint(vars(kind)) for kind in subclasses)


def _has_no_gaps(tensor: Any) -> bool:
    """Whether the tensor's elements fill one contiguous block of memory, in any order of the axes."""
    expected = 1
    for stride, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if length > 1 and stride != expected:
            return False
        expected *= length
    return True


class _Memory:
    """Exposes a tensor's bytes to NumPy, and keeps the tensor alive for as long as the array."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor
        size = tensor.numel() * tensor.element_size()
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (tensor.data_ptr(), False),
        }


def _bytes_of(tensor: Any) -> Any:
    # `Tensor.numpy` is avoided, since it lacks some dtypes and leaves the storage unable to grow.
    import numpy

    return numpy.asarray(_Memory(tensor))
