"""Every message is standard MessagePack, which another library can read and write, and keeps its form of 0.1.0."""

import itertools
import json

import msgpack
import msgspec
import pytest
from list_messages import KINDS, RELEASED, listing
from msgspec import inspect as types

from grainflow_protocol.wire.link import GREETING, Link
from grainflow_protocol.wire.messages import ANY_MESSAGE, Abort, Chunk, ChunksRead

RELEASED_FORMS = json.loads(RELEASED.read_text())
PLAIN_TYPES = {bool, int, float, str, bytes, list, dict}
UNKNOWN = ["from a newer peer", {"nested": [1, None]}]

every_kind = pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)


def sample(info, numbers, default=None):
    """A value of this type that is not `default`. `numbers` makes neighbouring fields differ."""
    match info:
        case types.StructType():
            values = {field.name: sample(field.type, numbers, default_of(field)) for field in info.fields}
            assert [field.name for field in info.fields if values[field.name] == default_of(field)] == []
            return info.cls(**values)
        case types.BoolType():
            return not default
        case types.IntType():
            return min(1000 + next(numbers), info.le or 1 << 62)
        case types.FloatType():
            return min(next(numbers) + 0.1, (info.le or 1e9) / 3)
        case types.StrType():
            return f"größe-{next(numbers)}"
        case types.BytesType():
            return bytes([255, next(numbers) % 256]).ljust(info.min_length or 0, b"\0")
        case types.EnumType():
            return [member for member in info.cls if member != default][-1]
        case types.LiteralType():
            return [value for value in info.values if value != default][-1]
        case types.UnionType():
            return sample(next(each for each in info.types if not isinstance(each, types.NoneType)), numbers, default)
        case types.TupleType():
            return tuple(sample(each, numbers) for each in info.item_types)
        case types.ListType():
            return [sample(info.item_type, numbers) for _ in range(2)]
        case types.VarTupleType():
            return tuple(sample(info.item_type, numbers) for _ in range(2))
        case types.DictType():
            return {sample(info.key_type, numbers): sample(info.value_type, numbers) for _ in range(2)}
    raise NotImplementedError(f"there is no sample of {info}")


def default_of(field):
    return field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()


def filled(kind):
    return sample(types.type_info(kind), itertools.count(1))


def spelled_out(value, extra=()):
    """The value as the protocol describes it, built without msgspec's encoder. Each struct also gets `extra` fields."""
    if isinstance(value, msgspec.Struct):
        config, fields = value.__struct_config__, [spelled_out(each, extra) for each in msgspec.structs.astuple(value)]
        if config.array_like:
            return [*[type(value).__name__] * (config.tag is not None), *fields, *extra]
        unknown = {f"unknown_{at}": each for at, each in enumerate(extra)}
        return dict(zip(value.__struct_encode_fields__, fields, strict=True)) | unknown
    if isinstance(value, dict):
        return {key: spelled_out(each, extra) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [spelled_out(each, extra) for each in value]
    return getattr(value, "value", value)


def types_in(value):
    inner = [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, list) else []
    return {type(value)}.union(*map(types_in, inner))


def sent(message):
    """The header that a link sends, as the plain library reads it."""
    link = Link()
    link.send(message)
    _, frame = link.take_frames()
    [[header, _]] = msgpack.unpackb(frame)
    return header


def received(header):
    """The message that a link makes of a header that the plain library wrote."""
    link = Link()
    link.receive(GREETING)
    arrivals = link.receive(msgpack.packb([[header, []]]))
    if header[0] in (Abort.__name__, Chunk.__name__, ChunksRead.__name__):
        # A link acts on these itself, and passes nothing on.
        return msgspec.msgpack.decode(msgpack.packb(header), type=ANY_MESSAGE)
    [(message, _)] = arrivals
    return message


@every_kind
def test_a_message_is_plain_msgpack_under_its_class_name(kind):
    header = sent(filled(kind))
    assert header[0] == kind.__name__
    assert types_in(header) <= PLAIN_TYPES
    assert header == spelled_out(filled(kind))


@every_kind
def test_a_message_survives_being_rewritten_by_the_plain_library(kind):
    assert received(sent(filled(kind))) == filled(kind)


@every_kind
def test_a_peer_ignores_fields_that_it_does_not_know_at_any_depth(kind):
    header = spelled_out(filled(kind), UNKNOWN)
    assert header[-2:] == UNKNOWN
    assert received(header) == filled(kind)


def breaks(old, new, where):
    """The changes from one form to the other that a peer of the old version would not survive."""
    if isinstance(old, str) or isinstance(new, str) or old[0] != new[0]:
        if old != new:
            yield f"{where} was {old}, and is {new}"
    elif old[0].startswith("fields"):
        yield from breaks_of_fields(old[1], new[1], where, by_position=old[0] == "fields by position")
    elif old[0] == "one of":
        yield from (f"{where} has lost {value!r}" for value in old[1] if value not in new[1])
    elif len(old[1]) != len(new[1]):
        yield f"{where} was {old}, and is {new}"
    else:
        for was, now in zip(old[1], new[1], strict=True):
            yield from breaks(was, now, where)


def breaks_of_fields(old, new, where, by_position):
    names = [name for name, _, _ in new]
    unmatched = dict(enumerate(new))
    for at, (name, was_required, was) in enumerate(old):
        named_at = names.index(name) if name in names else None
        if by_position and named_at not in (at, None):
            yield f"{where}.{name} has moved"
        if (field := unmatched.pop(at if by_position else named_at, None)) is None:
            yield f"{where}.{name} is gone"
            continue
        _, is_required, now = field
        if is_required and not was_required:
            yield f"{where}.{name} has lost its default"
        yield from breaks(was, now, f"{where}.{name}")
    yield from (f"{where}.{name} is new, and has no default" for name, required, _ in unmatched.values() if required)


@pytest.fixture(scope="module")
def forms():
    return listing()


@pytest.mark.parametrize("tag", RELEASED_FORMS)
def test_a_released_message_keeps_its_tag_and_its_fields(tag, forms):
    assert tag in forms
    assert list(breaks(RELEASED_FORMS[tag], forms[tag], tag)) == []


A, B, C = ["a", True, "int"], ["b", True, "int"], ["c", False, "str"]


@pytest.mark.parametrize(
    ("layout", "fields", "expected"),
    [
        ("position", [["renamed", True, "int"], B, C, ["appended", False, "int"]], []),
        ("position", [A, B], ["M.c is gone"]),
        ("position", [B, A, C], ["M.a has moved", "M.b has moved"]),
        ("position", [A, ["b", True, "float"], C], ["M.b was int, and is float"]),
        ("position", [A, B, ["c", True, "str"]], ["M.c has lost its default"]),
        ("position", [A, B, C, ["d", True, "int"]], ["M.d is new, and has no default"]),
        ("name", [C, ["inserted", False, "int"], B, A], []),
        ("name", [A, B, ["renamed", False, "str"]], ["M.c is gone"]),
    ],
)
def test_a_changed_form_is_a_break_only_if_an_older_peer_would_notice(layout, fields, expected):
    kind = f"fields by {layout}"
    assert list(breaks([kind, [A, B, C]], [kind, fields], "M")) == expected
