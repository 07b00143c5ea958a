"""Records: sets of arrays whose possible names, types and axes are declared once, as a class."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar, overload

import jax

T = TypeVar("T")


class Kind(enum.Enum):
    """What an array holds, and so which dtypes it may have."""

    FLOATS = enum.auto()  # Of any width, and read as they are stored.
    WIDE_FLOATS = enum.auto()  # float32 or float64.
    REALS = enum.auto()  # Any real numbers, made float32.
    INTEGERS = enum.auto()  # Of any type.
    COUNTERS = enum.auto()  # Integers that keep their value and sign, so that a back end can flag a bad one.
    IDS = enum.auto()  # Tokens, as integers of any type. An id outside the vocabulary is padding.
    INDICES = enum.auto()  # Places in another operand, as integers of any type.
    INT32 = enum.auto()
    FLAGS = enum.auto()  # A bool for each token, or int32 bits.
    KEYS = enum.auto()  # Two uint32 words each, or int64 seeds.
    INTERNAL = enum.auto()  # No caller gives or gets it.


class Axis(enum.Enum):
    """An axis that follows the batch's."""

    ROWS = "T"  # Of a request: S + 1 in a verification, the nodes of a tree, or else 1, which the caller leaves out.
    DRAFTS = "S"  # Likewise left out, and 1, outside a verification.
    TOKENS = "V"
    WORDS = "ceil(V / 32)"
    ENTRIES = "n"  # Of a sparse bias.
    WINDOW = "window"
    STOPS = "stop ids"
    CHOSEN = "c"  # The tokens that are scored in a row. The caller may leave it out.
    LOGPROBS = "num_logprobs + 1"
    KEPT = "max_kept"
    LISTED = "N"  # Of `SparseProbs`.
    NORMALISER = "4"


class Range(NamedTuple):
    least: float
    greatest: float
    in_words: str


@dataclasses.dataclass(eq=False)
class Entry:
    """One line of a record's table.

    Attributes:
      broadcasts: whether the rows of a batch may share it.
      optional: whether a caller may pass None for it.
      legal: outside this range, a host value is refused and a device value flags its row.
      neutral: for a penalty, the value that turns it off. For a result, that of a row that emitted no token.
      picked_by: if the call has this operand, the array is a *table*: it has no batch, and that indexes its first axis.
      argument: its name in messages, if the caller knows it by another.
    """

    kind: Kind = Kind.INTERNAL
    axes: tuple[Axis, ...] = ()
    broadcasts: bool = True
    optional: bool = False
    legal: Range | None = None
    neutral: float | None = None
    picked_by: str = ""
    argument: str = ""
    name: str = ""

    def __set_name__(self, _: type, name: str) -> None:
        self.name, self.argument = name, self.argument or name

    @property
    def is_integer(self) -> bool:
        return self.kind in (Kind.INTEGERS, Kind.COUNTERS, Kind.IDS, Kind.INDICES)

    def last_axis(self, dtype: Any) -> Axis | None:
        if self.kind is Kind.FLAGS and dtype != "bool":
            return Axis.WORDS
        return self.axes[-1] if self.axes else None

    def is_by_token(self, dtype: Any) -> bool:
        """Whether it has an element for each token, and so is split like the vocabulary."""
        return self.last_axis(dtype) is Axis.TOKENS


class Maybe(Entry):
    """An entry that reads as None when it is absent."""

    @overload
    def __get__(self, record: None, owner: type) -> Self: ...
    @overload
    def __get__(self, record: Record[T], owner: type) -> T | None: ...
    def __get__(self, record: Any, owner: type) -> Any:
        if record is None:
            return self
        record.read.add(self.name)
        return record.named.get(self.name)


class Given(Entry):
    """An entry that whoever reads it can count on. Reading an absent one raises."""

    @overload
    def __get__(self, record: None, owner: type) -> Self: ...
    @overload
    def __get__(self, record: Record[T], owner: type) -> T: ...
    def __get__(self, record: Any, owner: type) -> Any:
        if record is None:
            return self
        record.read.add(self.name)
        return record.named[self.name]


class Record(Generic[T]):
    """A pytree with a T, such as an array or its description, for some of the entries of a subclass.

    Attributes:
      named: the values by name, for code that treats all entries alike.
      read: the entries that have been read as attributes, of this record or of any that was derived from it.
    """

    TABLE: ClassVar[dict[str, Entry]]

    def __init_subclass__(cls) -> None:
        cls.TABLE = {name: entry for name, entry in vars(cls).items() if isinstance(entry, Entry)}
        jax.tree_util.register_pytree_node(cls, lambda x: ([x.named], None), lambda _, parts: cls.of(*parts))

    def __init__(self, **named: T | None) -> None:
        """None stands for an absent value."""
        self.named = {name: value for name, value in named.items() if value is not None}
        self.read: set[str] = set()
        for name in named:
            if name not in self.TABLE:
                raise TypeError(f"{type(self).__name__} has no entry {name!r}")

    @classmethod
    def of(cls, named: dict[str, T]) -> Self:
        """From values whose names are known to be right. It copies nothing, since an eager call would feel that."""
        record = object.__new__(cls)
        record.named, record.read = named, set()
        return record

    def _derive(self, named: dict[str, Any]) -> Self:
        record = type(self)(**named)
        record.read = self.read
        return record

    def has(self, entry: Entry) -> bool:
        return entry.name in self.named

    def items(self) -> Iterator[tuple[Entry, T]]:
        return ((self.TABLE[name], value) for name, value in self.named.items())

    def replace(self, **changes: T | None) -> Self:
        return self._derive({**self.named, **changes})

    def only(self, *entries: Entry) -> Self:
        return self._derive({entry.name: value for entry, value in self.items() if entry in entries})

    def map(self, function: Callable[[Entry, T], Any]) -> Any:
        """A record of the same class, with `function(entry, value)` for each value."""
        return self._derive({entry.name: function(entry, value) for entry, value in self.items()})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self.named == other.named

    def __hash__(self) -> int:
        return hash(frozenset(self.named.items()))
