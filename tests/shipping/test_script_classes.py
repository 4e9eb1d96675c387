"""What the standard library's decorators and class helpers make in a script is the same on a worker."""

import pickle
import sys
import textwrap

import pytest

import grainflow as gf
from grainflow_gpuworker.run.stages import pack_snapshot, unpack_snapshot
from grainflow_protocol import broadcast, classes

HEADER = """
import abc, collections, contextlib, copy, dataclasses as dc, enum, functools, inspect, numbers, operator, reprlib
import collections.abc, datetime, struct, types, typing, warnings
"""

# Each source defines `probe`, which must return the same here and on a worker.
SOURCES = {
    "cached_property": """
        class Disc:
            def __init__(self, radius): self.radius = radius
            @functools.cached_property
            def width(self):
                "Twice the radius."
                return Disc(2 * self.radius).radius
        used = Disc(5)
        used.width, used.radius = used.width, 0
        def probe(): return Disc(1).width, used.width, Disc.width.__doc__
    """,
    "subclasses of descriptors": """
        class lazy(functools.cached_property): pass
        class checked(property):
            def __init__(self, getter, *, least):
                super().__init__(getter)
                self.least = least
        class shared(classmethod): pass
        class Box:
            one = lazy(lambda self: 1)
            two = checked(lambda self: 2, least=7)
            three = shared(lambda cls: 3)
            four = types.DynamicClassAttribute(lambda self: 4)
        def probe(): return Box().one, Box().two, Box.two.least, Box.three(), Box().four
    """,
    "singledispatch": """
        @functools.singledispatch
        def show(value): return "thing"
        @show.register
        def _(value: int | float): return "number"
        @show.register(collections.abc.Sequence)
        def _(value): return [show(each) for each in value]
        @functools.wraps(show)
        def logged(value): return show(value)
        show(each for each in ())  # its cache now holds a type that cannot be pickled
        def probe():
            show.register(bytes, len)
            return logged([1, None, b"ab"]), show.__name__
    """,
    "singledispatchmethod": """
        class Shower:
            @functools.singledispatchmethod
            def show(self, value): return "thing"
            @show.register
            def _(self, value: int): return "number"
            @functools.singledispatchmethod
            @classmethod
            def make(cls, value): return cls.__name__
        used = Shower()
        used.show(1)
        def probe(): return Shower().show(1), used.show(""), Shower.make(1)
    """,
    "the rest of functools": """
        @functools.total_ordering
        class Size:
            def __init__(self, n): self.n = n
            def __lt__(self, other): return self.n < other.n
            def add(self, more): return self.n + more
            add_two = functools.partialmethod(add, 2)
            @functools.cache
            def square(self): return self.n**2
            @staticmethod
            @functools.lru_cache(3)
            def cube(n): return n**3
            @reprlib.recursive_repr()
            def __repr__(self): return f"Size({self!r})"
        backwards = functools.cmp_to_key(lambda a, b: b - a)
        five = backwards(5)
        def probe():
            size = Size(3)
            used = size >= Size(2), size.add_two(), size.square(), Size.cube(2), repr(size)
            return used, sorted([1, 3, 2], key=backwards), five < backwards(1)
    """,
    "contextlib": """
        @contextlib.contextmanager
        def quiet():
            with contextlib.suppress(ZeroDivisionError):
                yield 1
        class noted(contextlib.ContextDecorator):
            def __enter__(self): return self
            def __exit__(self, *_): return False
        @noted()
        @quiet()
        def divide(n): return 1 / n
        def probe(): return divide(0), divide(2)
    """,
    "dataclass": """
        @dc.dataclass(order=True)
        class Config:
            name: str
            rate: float = dc.field(default=0.1, metadata={"unit": "Hz"})
            tags: list = dc.field(default_factory=list)
            scale: dc.InitVar[int] = 1
            _: dc.KW_ONLY
            deep: bool = False
            count: typing.ClassVar[int] = 3
        def probe():
            More = dc.make_dataclass("More", [("depth", int, 2)], bases=(Config,))
            marks = [(each.default is dc.MISSING, each.default_factory is dc.MISSING) for each in dc.fields(Config)]
            made = dc.astuple(More("a")), dc.replace(Config("b"), rate=1), dc.fields(Config)[1].metadata["unit"]
            factory = Config.__init__.__defaults__[1] is dc._HAS_DEFAULT_FACTORY
            return made, marks, factory, Config.__annotations__["_"] is dc.KW_ONLY
    """,
    "slots": """
        @dc.dataclass(slots=True, weakref_slot=True)
        class Point:
            x: int = 0
        @dc.dataclass(slots=True, frozen=True)
        class Fixed:
            x: int = 0
        class Secret:
            __slots__ = ["__hidden"]
            def __init__(self): self.__hidden = 1
            def __eq__(self, other): return self.__hidden == other.__hidden
        class Loose(Point):
            __slots__ = {"y": "Its height.", "__dict__": ""}
        def probe(): return Point(1), Fixed(2), Secret(), Loose(3), hasattr(Point(), "__dict__"), copy.copy(Point(4))
    """,
    "nested classes": """
        class Outer:
            @dc.dataclass
            class Inner:
                x: int = 0
        def probe(): return repr(Outer.Inner()), Outer.Inner.__qualname__
    """,
    "named tuples": """
        Pair = collections.namedtuple("Pair", "left right", defaults=[0])
        class Row(typing.NamedTuple):
            name: str
            size: int = 1
            def double(self): return self._replace(size=2 * self.size)
        def probe(): return Pair(1), Pair._make([1, 2])._asdict(), Row("a").double(), hasattr(Row("a"), "__dict__")
    """,
    "enums": """
        @enum.unique
        class Plain(enum.StrEnum):
            ONE = enum.auto()
        class Colour(enum.IntEnum):
            RED = 1
            CRIMSON = 1
            limit = enum.nonmember(5)
            @enum.property
            def loud(self): return self.name + "!"
            @classmethod
            def _missing_(cls, value): return cls.RED
        class Field(enum.Enum):
            name = 1
            value = 2
        def probe():
            colours = list(Colour.__members__), Colour["CRIMSON"], Colour(9).loud, Colour.limit, list(Colour)
            return Plain("one"), colours, Field.name.name, Field.value.value
    """,
    "flags": """
        class Access(enum.Flag):
            NONE = 0
            READ = 1
            WRITE = 2
            BOTH = 3
        class Bits(enum.IntFlag, boundary=enum.CONFORM):
            LOW = 1
            HIGH = 2
        held = Bits.LOW | Bits.HIGH
        def probe(): return Access.BOTH, Access(3).name, Access["NONE"], ~Access.READ, list(Access), Bits(7), held
    """,
    "enums whose members have state": """
        class Planet(enum.Enum):
            EARTH = 6.0, 2.0
            MARS = 1.0, 0.5
            def __init__(self, mass, radius): self.gravity = mass / radius
        Planet.EARTH.next = Planet.MARS
        class Labelled(bytes, enum.Enum):
            def __new__(cls, code, label):
                member = bytes.__new__(cls, [code])
                member._value_, member.label = code, label
                return member
        class Axis(Labelled):
            X = 3, "across"
        @dc.dataclass(frozen=True)
        class Legs:
            count: int
        class Animal(Legs, enum.Enum):
            DOG = 4
        class Day(datetime.date, enum.Enum):
            FIRST = 2000, 1, 2
        def probe():
            axis = Axis(3), Axis.X.label, bytes(Axis.X)
            return Planet.EARTH.next.gravity, Planet((6.0, 2.0)), axis, Animal.DOG.count, Day.FIRST.day
    """,
    "abstract classes": """
        class Shape(abc.ABC):
            @property
            @abc.abstractmethod
            def area(self): ...
        class Square(Shape):
            area = 4
        Shape.register(int)
        def probe(): return inspect.isabstract(Shape), Square().area, isinstance(1, Shape)
    """,
    "typing": """
        T, P, Ts = typing.TypeVar("T", bound="Box"), typing.ParamSpec("P"), typing.TypeVarTuple("Ts")
        Metres = typing.NewType("Metres", float)
        @typing.final
        class Box(typing.Generic[T, P, *Ts]):
            size: typing.Annotated[Metres, "positive"]
            others: typing.Optional["int"]
            def call(self, *args: P.args, **kwargs: P.kwargs) -> typing.Self: ...
        @typing.runtime_checkable
        class Sized(typing.Protocol[T]):
            def __len__(self) -> int: ...
        def probe():
            hints = typing.get_type_hints(Box)
            made = isinstance(Box[int, [int], str](), Box), isinstance([], Sized), isinstance(1, Sized)
            return made, Metres(2.0), repr(hints), Metres.__supertype__, repr(Box.__parameters__), Metres
    """,
    "typed dicts": """
        class Named(typing.TypedDict):
            name: str
        class Options(Named, total=False):
            size: int
        T = typing.TypeVar("T")
        class Held(typing.TypedDict, typing.Generic[T]):
            value: T
        def probe():
            made = Held[int](value=1), Options(name="a")
            return made, Options.__required_keys__, Options.__total__, typing.get_type_hints(Options)
    """,
    "hooks for subclasses": """
        PLUGINS, KINDS = [], {}
        class Plugin:
            def __init_subclass__(cls): PLUGINS.append(cls)
        class Reader(Plugin): pass
        class Keyed:
            def __init_subclass__(cls, *, key): cls.key = key
        class Writer(Keyed, key="w"): pass
        class Registered(type):
            def __init__(cls, *details): KINDS[cls.__name__] = cls
        class Kind(metaclass=Registered): pass
        def probe():
            class Late(Keyed, key="l"): pass
            return Reader, PLUGINS.copy(), Writer.key, Late.key, Kind, KINDS.copy()
    """,
    "compiled formats and getters": """
        HEAD, first, space = struct.Struct("<HH"), operator.itemgetter(0), types.SimpleNamespace(size=1)
        def probe(): return first(HEAD.unpack(HEAD.pack(1, 2))), space
    """,
}
if sys.version_info >= (3, 12):
    SOURCES["type parameters"] = """
        type Pair[T] = tuple[T, T]
        type Tree = list[Tree] | int
        class Box[T: int, *Ts, **P]:
            @typing.override
            def get(self) -> Pair[T]: ...
        def first[T](pair: Pair[T]) -> T: return pair[0]
        def probe():
            names = [each.__name__ for each in Box.__type_params__]
            return first((1, 2)), names, repr(Pair.__value__), repr(Pair[int]), repr(Tree.__value__)
    """
if sys.version_info >= (3, 13):
    SOURCES["deprecated"] = """
        @warnings.deprecated("old", category=None)
        class Old: pass
        @warnings.deprecated("old")
        def old(): return 1
        T = typing.TypeVar("T", default=int)
        def probe(): return Old.__deprecated__, old.__deprecated__, T.__default__
    """


def script(source):
    names = {"__name__": "__main__"}
    exec(HEADER + textwrap.dedent(source), names)
    return names


@pytest.mark.parametrize("name", SOURCES)
def test_it_is_the_same_on_a_worker_and_unchanged_here(client, name):
    probe = script(SOURCES[name])["probe"]
    first = client.map(lambda _: probe(), [0])
    here = probe()
    assert first == [here]
    assert client.map(lambda item: item(), [probe]) == [here]  # as an item, and now that its caches are warm
    assert probe() == here


def test_a_snapshot_of_0_1_0_loads_though_its_slotted_instances_had_a_dict():
    class Point:
        __slots__ = ("x",)

        def __reduce__(self):
            return Point, (), ({"x": 1}, {"x": 1})

    _, (point,) = unpack_snapshot(pack_snapshot([Point()], gf.device()), gf.device())
    assert point.x == 1 and not hasattr(point, "__dict__")


def test_code_that_catches_the_standard_error_catches_ours(client):
    with pytest.raises(pickle.PicklingError) as refusal:
        client.map(id, [(each for each in ())])
    assert type(refusal.value) is gf.PickleError


def test_a_broadcast_value_is_found_by_the_digest_that_a_journal_of_0_1_0_has_for_it():
    settings = type("Settings", (), {"__module__": "__main__", "rate": 2})
    classes.keep_id(settings, "0" * 32)  # as resuming does
    handle = broadcast.make(settings())
    assert broadcast.finder("6bbc8caee2695eea16c47fd6893d3e1f34050f0e9e6337cdef6fb90997bcf745") is handle
