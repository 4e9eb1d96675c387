"""Encodes values as a label and bytes, and back. An array's bytes are its own memory, and the rest is pickled."""

from __future__ import annotations

import pickle
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from grainflow_gpuworker.backends.base import Backend, Staging, order_of
from grainflow_gpuworker.gang.frames import INLINE_BYTES, Bytes
from grainflow_protocol import payloads, values
from grainflow_protocol.errors import PickleError
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.link import check_size

# The labels of pickled values. Any longer label is an array's pickled layout.
ATOM, PICKLE, PARTS = b"", b"1", b"n"

_ALIGNMENT = 64
_LABEL_BYTES = 2 * limits.KIB
_REMEMBERED_LAYOUTS = 1024

# A value in one contiguous block of host memory: its label, bytes and size. A large one may be the caller's memory.
Flat = tuple[bytes, Bytes, int]
Pieces = Sequence[tuple[int, Bytes]]  # each with its offset


class Layout(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    order: Any
    on_device: bool


class EncodedValue:
    """A value that is sent in chunks. Until `Packer.keep` is called, it may be the caller's own memory."""

    __slots__ = ("array", "label", "parts", "size")

    def __init__(self, label: bytes, size: int, parts: Pieces, array: Any = None) -> None:
        self.label, self.size, self.parts, self.array = label, size, parts, array  # `array` is on the device


class Packer:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.staging = backend.staging()
        self._plans: dict[object, tuple[bytes, Any, int, bool]] = {}
        self._layouts: dict[bytes, Layout] = {}

    def pack(self, value: Any) -> Flat | EncodedValue:
        if type(value) is np.ndarray:
            key = value.dtype, value.shape, value.strides, False
            label, order, size, is_plain = self._plans.get(key) or self._plan(value, False)
            if label and size <= INLINE_BYTES:
                return label, value.tobytes(order), size
            if label:
                return label, value.data.cast("B") if is_plain else value.ravel(order).view(np.uint8), size
        elif values.is_device_array(value) and self.staging is not None:
            label = (self._plans.get((value.dtype, value.shape, value.strides, True)) or self._plan(value, True))[0]
            if label and value.nbytes > INLINE_BYTES:
                return EncodedValue(label, value.nbytes, (), value)
            if label:
                return label, b"".join(piece for _, piece in self.staging.read(value, INLINE_BYTES)), value.nbytes
        elif values.is_atom(value):
            data = pickle.dumps(value, 5)
            check_size(len(data))
            return ATOM, data, len(data)
        return self._pickle(value)

    def _plan(self, array: Any, on_device: bool) -> tuple[bytes, Any, int, bool]:
        """Return the label (empty if it needs pickling), order, size, and whether its buffer can be sent as it is."""
        check_size(array.nbytes)
        dtype, order = array.dtype, order_of(array)
        label = pickle.dumps((dtype.str if dtype.isbuiltin == 1 else dtype, array.shape, order, on_device), 5)
        if dtype.hasobject or dtype.kind == "T" or not dtype.itemsize or len(label) > _LABEL_BYTES:
            label = b""
        if len(self._plans) >= _REMEMBERED_LAYOUTS:
            self._plans.clear()
        plan = label, order, array.nbytes, array.flags.c_contiguous and dtype.kind in "biufc" and dtype.isnative
        self._plans[dtype, array.shape, array.strides, on_device] = plan
        return plan

    def _pickle(self, value: Any) -> Flat | EncodedValue:
        try:
            dump = payloads.Dump(value, device=self.backend)
        except (TypeError, AttributeError, pickle.PicklingError) as error:
            raise PickleError(f"a {type(value).__qualname__} cannot be sent to another rank: {error}") from error
        if dump.has_device_arrays:
            self.backend.lane().await_downloads()
        parts = dump.parts
        if len(parts) == 1:
            return PICKLE, parts[0], len(parts[0])
        sizes = list(map(len, parts))
        placed = [(0, struct.pack(f"<{len(sizes) + 1}q", len(sizes), *sizes))]
        placed += [(start, part) for start, part in zip(_starts(sizes), parts, strict=True) if len(part)]  # type: ignore[misc]
        size = placed[-1][0] + len(placed[-1][1])
        if size > INLINE_BYTES:
            return EncodedValue(PARTS, size, placed)
        data = bytearray(size)
        for start, part in placed:
            data[start : start + len(part)] = part
        return PARTS, data, size

    def pieces(self, encoded: EncodedValue, step: int) -> Iterator[tuple[int, Bytes]]:
        if encoded.array is not None:
            assert self.staging is not None
            yield from self.staging.read(encoded.array, step)
        for start, part in encoded.parts:
            view = memoryview(part)
            for at in range(0, len(view), step):
                yield start + at, view[at : at + step]

    def keep(self, encoded: EncodedValue, step: int) -> None:
        """Replace the value's data with a host copy, so that the caller may change the original."""
        encoded.parts = [(start, bytes(piece)) for start, piece in self.pieces(encoded, step)]
        encoded.array = None

    def layout(self, label: bytes) -> Layout:
        if (layout := self._layouts.get(label)) is None:
            if len(self._layouts) >= _REMEMBERED_LAYOUTS:
                self._layouts.clear()
            dtype, *rest = pickle.loads(label)
            layout = self._layouts[label] = Layout(np.dtype(dtype), *rest)
        return layout

    def unpack(self, label: bytes, data: Bytes, start: int, out: Any, stream: Any) -> Any:
        """The value of a message that came in one frame, as `data[start:]`."""
        if len(label) > 1:
            dtype, shape, order, on_device = self._layouts.get(label) or self.layout(label)
            if type(out) is np.ndarray and out.shape == shape and out.dtype == dtype:
                out[...] = np.ndarray(shape, dtype, data, start, None, order)
                return out
            if out is None and not on_device:
                array = np.ndarray(shape, dtype, data, start, None, order)
                return array if array.flags.behaved else array.copy(order)
        elif not label and start and out is None:
            return pickle.loads(data[start:])
        sink = Sink(self, label, len(data) - start, out, stream)
        sink.write(0, memoryview(data)[start:])
        return sink.value()


class Sink:
    """Assembles the chunks of one message as they arrive. Creating it raises if `out` does not fit."""

    def __init__(self, packer: Packer, label: bytes, size: int, out: Any, stream: Any) -> None:
        self._backend, self._label, self._size, self._out, self._stream = packer.backend, label, size, out, stream
        self._layout = layout = packer.layout(label) if len(label) > 1 else None
        self._staging: Staging | None = None
        self._bytes: Any = None
        self.target: Any = None  # the array that the bytes go to
        if layout is None:
            return
        if out is not None:
            _check_fit(layout, out)
            if out.flags.c_contiguous if layout.order == "C" else out.flags.f_contiguous:
                self.target = out
        if packer.staging is not None and (layout.on_device if out is None else values.is_device_array(out)):
            self._staging = packer.staging
            if self.target is None:
                self.target = packer.staging.empty(layout.shape, layout.dtype, layout.order, stream)
        elif self.target is not None:
            self._bytes = np.asarray(out).ravel(layout.order).view(np.uint8)

    @property
    def is_on_device(self) -> bool:
        return self._staging is not None

    def write(self, offset: int, chunk: Bytes) -> None:
        data = np.frombuffer(chunk, np.uint8)
        if self._staging is not None:
            self._staging.write(self.target, offset, data, self._stream)
            return
        if self._bytes is None:
            if len(data) == self._size and data.flags.writeable and self._is_aligned(data):
                self._bytes = data  # nothing else refers to the frame, so it is used without a copy
                return
            self._bytes = np.empty(self._size, np.uint8)
        self._bytes[offset : offset + len(data)] = data

    def _is_aligned(self, data: Any) -> bool:
        return self._layout is None or bool(data.view(self._layout.dtype).flags.aligned)

    def value(self) -> Any:
        layout, out, target = self._layout, self._out, self.target
        if layout is None:
            return self._unpickle()
        if target is None:
            target = np.ndarray(layout.shape, layout.dtype, self._bytes, order=layout.order)
        if out is None:
            # A reduction on a GPU gives a 0-d array where NumPy gives a scalar.
            return target[()] if layout.on_device and not layout.shape and self._staging is None else target
        if target is not out and self._staging is not None:
            self._staging.assign(out, target, self._stream)
        elif target is not out:
            out[...] = target
        return out

    def _unpickle(self) -> Any:
        data = memoryview(self._bytes)
        parts = [data]
        if self._label == PARTS:
            sizes = struct.unpack_from(f"<{struct.unpack_from('<q', data)[0]}q", data, 8)
            parts = [data[start : start + size] for start, size in zip(_starts(sizes), sizes, strict=True)]
        value = payloads.load(parts, self._backend)
        if (out := self._out) is None:
            return value
        if not isinstance(value, np.ndarray | np.generic):
            raise TypeError(f"the message is a {type(value).__qualname__}, and only an array can fill `out`")
        _check_fit(value, out)
        out[...] = self._backend.upload(value) if values.is_device_array(out) else value
        return out


def _starts(sizes: Sequence[int]) -> Iterator[int]:
    """Yield each part's aligned offset. The count of parts and their sizes come first."""
    end = 8 * (len(sizes) + 1)
    for size in sizes:
        yield (start := end + -end % _ALIGNMENT)
        end = start + size


def _check_fit(sent: Any, out: Any) -> None:
    if out.shape != sent.shape or out.dtype != sent.dtype:
        raise ValueError(
            f"the message has shape {sent.shape} and dtype {sent.dtype}, "
            f"but `out` has shape {out.shape} and dtype {out.dtype}"
        )
