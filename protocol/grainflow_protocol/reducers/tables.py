"""Pickles a slice of an Arrow or polars table at its own size. Their own pickles can hold all the table's buffers.

Nothing here imports either library: a value of one shows that it is loaded.
"""

from __future__ import annotations

import sys
from typing import Any

MODULES = frozenset({"pyarrow.lib", "polars.dataframe.frame", "polars.series.series"})
_SPARE_BYTES = 4096  # less than this is not worth a copy


def reduce(value: Any) -> Any:
    """For a value whose class is from one of `MODULES`. `NotImplemented` leaves it to its own pickle."""
    if type(value).__module__ != "pyarrow.lib":
        return _reduce_polars(sys.modules["polars"], value)
    # Tables, record batches and chunked arrays are pickled as their arrays, which come back here.
    arrow = sys.modules["pyarrow"]
    if not isinstance(value, arrow.Array) or not value.is_cpu:
        return NotImplemented
    if (held := value.get_total_buffer_size()) <= _SPARE_BYTES:
        return NotImplemented
    try:
        compact = _compact(arrow, value, held)
    except arrow.ArrowException:  # this version of Arrow cannot copy the type
        return NotImplemented
    return compact.__reduce__() if _is_wasteful(held, compact.get_total_buffer_size()) else NotImplemented


def _is_wasteful(held: int, needed: int) -> bool:
    return held > needed + needed // 8 + _SPARE_BYTES


def _compact(arrow: Any, array: Any, held: int) -> Any:
    if (plain := _without_views(arrow, array.type)) != array.type:
        # A view points into buffers of text that only a cast leaves behind.
        return arrow.concat_arrays([array]).cast(plain).cast(array.type)
    if isinstance(array, arrow.ListViewArray | arrow.LargeListViewArray):
        return arrow.concat_arrays([array])  # its `nbytes` counts all the values that it could point to
    if not _is_wasteful(held, array.nbytes):
        return array
    return (
        array.take(arrow.array(range(len(array))))
        if isinstance(array, arrow.UnionArray)
        else arrow.concat_arrays([array])
    )


def _without_views(arrow: Any, kind: Any) -> Any:
    def field(inner: Any) -> Any:
        return inner.with_type(_without_views(arrow, inner.type))

    types = arrow.types
    if types.is_string_view(kind) or types.is_binary_view(kind):
        return arrow.large_binary()
    if types.is_struct(kind):
        return arrow.struct(map(field, kind))
    if types.is_list(kind) or types.is_fixed_size_list(kind):
        return arrow.list_(field(kind.value_field), getattr(kind, "list_size", -1))
    return arrow.large_list(field(kind.value_field)) if types.is_large_list(kind) else kind


def _reduce_polars(polars: Any, value: Any) -> Any:
    """polars trims a slice itself, except for the text inside lists and structs."""
    is_series = isinstance(value, polars.Series)
    frame = value.to_frame() if is_series else value
    if not isinstance(frame, polars.DataFrame):
        return NotImplemented
    if not (names := [name for name, kind in frame.schema.items() if kind.is_nested() and _has_text(polars, kind)]):
        return NotImplemented
    nested = polars.DataFrame([frame.get_column(name) for name in names])
    stream = nested.write_ipc_stream(None, compat_level=polars.CompatLevel.oldest())  # this format has no views
    compact = frame.clone()
    for column in polars.read_ipc_stream(stream.getvalue()):
        compact.replace_column(frame.get_column_index(column.name), column)
    return (compact.to_series() if is_series else compact).__reduce_ex__(5)


def _has_text(polars: Any, kind: Any) -> bool:
    if isinstance(kind, polars.Struct):
        return any(_has_text(polars, field.dtype) for field in kind.fields)
    return _has_text(polars, kind.inner) if kind.is_nested() else kind in (polars.String, polars.Binary)
