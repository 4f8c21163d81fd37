"""Serializes the values that pass between a solution and its tests. It runs in both sandboxes.

Decoding builds only built-in types and those of `_VALUE_TYPES`. Any other object is passed by
reference. For speed, it imports only what Python loads at startup, so `posix` and not `os`.
"""

from __future__ import annotations

import posix
import sys
from _operator import is_

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def _read_fields(names: str) -> Callable[[Any], list[Any]]:
    return lambda value: [getattr(value, name) for name in names.split()]


_TIME_FIELDS = "hour minute second microsecond tzinfo"
# For each type that is copied, a function that returns its constructor's arguments.
_VALUE_TYPES: dict[str, Callable[[Any], list[Any]]] = {
    "builtins.complex": _read_fields("real imag"),
    "builtins.range": _read_fields("start stop step"),
    "builtins.slice": _read_fields("start stop step"),
    "datetime.date": _read_fields("year month day"),
    "datetime.time": _read_fields(_TIME_FIELDS),
    "datetime.datetime": _read_fields(f"year month day {_TIME_FIELDS}"),
    "datetime.timedelta": _read_fields("days seconds microseconds"),
    "datetime.timezone": lambda value: list(value.__getinitargs__()),
    "zoneinfo.ZoneInfo": _read_fields("key"),
    "fractions.Fraction": _read_fields("numerator denominator"),
    "re.Pattern": _read_fields("pattern flags"),
    **{
        name: lambda value: [str(value)]
        for name in (
            *("decimal.Decimal", "uuid.UUID", "pathlib.PurePosixPath", "pathlib.PosixPath"),
            *(f"ipaddress.IPv{v}{kind}" for v in "46" for kind in ("Address", "Network")),
        )
    },
}
# The same for mutable containers. The arguments build an empty one, so that cycles can be decoded.
_CONTAINER_TYPES: dict[str, Callable[[Any], list[Any]]] = {
    **{f"builtins.{name}": lambda _: [] for name in ("dict", "set", "bytearray")},
    **{f"collections.{name}": lambda _: [] for name in ("Counter", "OrderedDict")},
    "collections.defaultdict": _read_fields("default_factory"),
    "collections.deque": lambda value: [(), value.maxlen],
    "array.array": _read_fields("typecode"),
    "types.SimpleNamespace": lambda _: [],
}
_VIEW_BUILDERS: dict[str, Callable[..., Any]] = {
    "keys": lambda items: dict.fromkeys(items).keys(),
    "values": lambda items: dict(enumerate(items)).values(),
    "items": lambda items: dict(items).items(),
}
_VIEW_TYPES = {f"builtins.{o}dict_{name}": name for o in ("", "o") for name in _VIEW_BUILDERS}
_CONSTANTS: tuple[Any, ...] = (
    *(None, True, False, NotImplemented, ..., type(None), bool, int, float, complex, str, bytes),
    *(bytearray, list, tuple, set, frozenset, dict, range),
)
_CONSTANT_INDICES = {id(value): index for index, value in enumerate(_CONSTANTS)}


def get_type_name(kind: type) -> str:
    return f"{kind.__module__.partition('.')[0]}.{kind.__name__}"


def _get_items(container: Any) -> list[Any]:
    """Returns a container's items. A mapping's keys and values alternate."""
    container = container if hasattr(container, "__iter__") else vars(container)  # a namespace
    if isinstance(container, dict):
        return [part for item in container.items() for part in item]
    return list(container)


def set_items(container: Any, items: Any) -> None:
    container = container if hasattr(container, "__iter__") else vars(container)
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)


class Memo:
    """The mutable containers of one request and its response, numbered alike on both sides."""

    def __init__(self) -> None:
        self.containers: list[Any] = []
        self.indices: dict[int, int] = {}

    def add(self, container: Any) -> None:
        self.indices[id(container)] = len(self.containers)
        self.containers.append(container)

    def take_snapshot(self) -> list[list[Any]]:
        return [c[:] if type(c) is list else _get_items(c) for c in self.containers]

    def find_changes(self, snapshot: list[list[Any]]) -> tuple[Any, ...]:
        """Returns the index and the items of each container that differs from `snapshot`."""
        pairs = enumerate(zip(snapshot, self.take_snapshot(), strict=True))
        return tuple(
            (index, tuple(after))
            for index, (before, after) in pairs
            if len(before) != len(after) or not all(map(is_, before, after, strict=True))
        )


class Channel:
    """Takes over standard input, which is a socket, and silences standard output."""

    is_trusted = False  # True in the tester, which must not rely on anything that it receives

    def __init__(self) -> None:
        self._input = open(posix.dup(0), "rb")  # noqa: PTH123, SIM115
        self._output = open(posix.dup(0), "wb")  # noqa: PTH123, SIM115
        for stream in (0, 1):
            posix.dup2(posix.open("/dev/null", posix.O_RDWR), stream)

    def encode_reference(self, value: Any) -> tuple[Any, ...]:
        raise NotImplementedError

    def decode_reference(self, *fields: Any) -> Any:
        raise NotImplementedError

    def send(self, header: str, value: Any, memo: Memo) -> None:
        """Sends nothing if `value` cannot be encoded."""
        parts = [f"{header}\n".encode()]
        self._encode(value, parts, memo)
        self._output.write(b"".join(parts))
        self._output.flush()

    def receive_header(self) -> str:
        if not (line := self._input.readline(100)):
            raise EOFError
        return line[:-1].decode()

    def _encode(self, value: Any, parts: list[bytes], memo: Memo) -> None:
        kind = type(value)
        items: Any = ()
        if kind is int:
            parts.append(b"i%x\n" % value)
        elif kind is str:
            text = value.encode(errors="surrogatepass")
            parts += [b"u%x\n" % len(text), text]
        elif kind is float:
            parts.append(b"f%r\n" % value)
        elif kind is bytes:
            parts += [b"b%x\n" % len(value), value]
        elif kind is tuple or kind is frozenset:
            parts.append(b"%b%x\n" % (b"t" if kind is tuple else b"z", len(items := value)))
        elif id(value) in _CONSTANT_INDICES:
            parts.append(b"k%x\n" % _CONSTANT_INDICES[id(value)])
        elif id(value) in memo.indices:
            parts.append(b"m%x\n" % memo.indices[id(value)])
        elif kind is list:
            memo.add(value)
            parts.append(b"l%x\n" % len(items := value))
        else:
            items = self._encode_object(value, parts, memo)
        for item in items:
            self._encode(item, parts, memo)

    def _encode_object(self, value: Any, parts: list[bytes], memo: Memo) -> list[Any]:
        """Appends the header of `value`, and returns the values that must follow it."""
        name = get_type_name(type(value))
        if name in _CONTAINER_TYPES:
            parts.append(b"c%b\n" % name.encode())
            self._encode(tuple(_CONTAINER_TYPES[name](value)), parts, memo)
            memo.add(value)
            return [tuple(_get_items(value))]
        if name in _VALUE_TYPES:
            parts.append(b"v%b\n" % name.encode())
            return [tuple(_VALUE_TYPES[name](value))]
        if name in _VIEW_TYPES:
            parts.append(b"w%b\n" % _VIEW_TYPES[name].encode())
            return [tuple(value)]
        parts.append(b"o\n")
        return [self.encode_reference(value)]

    def receive_value(self, memo: Memo) -> Any:
        line = self._input.readline()
        tag, text = line[:1], line[1:-1]
        match tag:
            case b"i":
                return int(text, 16)
            case b"u":
                return self._input.read(int(text, 16)).decode(errors="surrogatepass")
            case b"l":
                values: list[Any] = []
                memo.add(values)
                values += [self.receive_value(memo) for _ in range(int(text, 16))]
                return values
            case b"t" | b"z":
                values = [self.receive_value(memo) for _ in range(int(text, 16))]
                return tuple(values) if tag == b"t" else frozenset(values)
            case b"k":
                return _CONSTANTS[int(text, 16)]
            case b"f":
                return float(text)
            case b"b":
                return self._input.read(int(text, 16))
            case b"m":
                return memo.containers[int(text, 16)]
            case b"c" if text.decode() in _CONTAINER_TYPES:
                container = self._get_constructor(text.decode())(*self.receive_value(memo))
                memo.add(container)
                set_items(container, self.receive_value(memo))
                return container
            case b"v" if text.decode() in _VALUE_TYPES:
                return self._get_constructor(text.decode())(*self.receive_value(memo))
            case b"w":
                return _VIEW_BUILDERS[text.decode()](self.receive_value(memo))
            case b"o":
                return self.decode_reference(*self.receive_value(memo))
        raise EOFError

    def _get_constructor(self, type_name: str) -> Any:
        module, _, name = type_name.partition(".")
        if name == "PosixPath" and self.is_trusted:
            name = "PurePosixPath"  # a solution's path must not open the tester's files
        name = "compile" if name == "Pattern" else name
        return getattr(sys.modules.get(module) or __import__(module), name)
