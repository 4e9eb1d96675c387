"""Lists the wire form of every message, from its types.

To write released_messages.json, run it in an environment that has grainflow 0.1.0, never the code under test:

    RELEASE/.venv/bin/python tests/protocol/list_messages.py
"""

import json
import typing
from pathlib import Path

from msgspec import inspect as types

from grainflow_protocol.wire.messages import ANY_MESSAGE

RELEASED = Path(__file__).with_name("released_messages.json")
KINDS = typing.get_args(ANY_MESSAGE)
SCALARS = {
    types.BoolType: "bool",
    types.BytesType: "bytes",
    types.FloatType: "float",
    types.IntType: "int",
    types.NoneType: "nil",
    types.StrType: "str",
}


def form(info):
    """A scalar's name, or a pair of a container's name and what it holds. Class names are left out."""
    match info:
        case types.StructType():
            fields = [[field.encode_name, field.required, form(field.type)] for field in info.fields]
            return ["fields by position" if info.array_like else "fields by name", fields]
        case types.EnumType():
            return ["one of", [member.value for member in info.cls]]
        case types.LiteralType():
            return ["one of", list(info.values)]
        case types.UnionType():
            return ["either", sorted(map(form, info.types), key=lambda each: each == "nil")]
        case types.TupleType():
            return ["tuple", list(map(form, info.item_types))]
        case types.ListType() | types.VarTupleType():
            return ["array", [form(info.item_type)]]
        case types.DictType():
            return ["map", [form(info.key_type), form(info.value_type)]]
    return SCALARS[type(info)]


def listing():
    return {info.tag: form(info) for info in types.multi_type_info(KINDS)}


if __name__ == "__main__":
    lines = [f" {json.dumps(tag)}: {json.dumps(each)}" for tag, each in sorted(listing().items())]
    RELEASED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
