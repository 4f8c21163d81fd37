"""Remote calls in both directions between a solution and its tests. It runs in both sandboxes."""

from __future__ import annotations

import builtins
import sys
from _thread import RLock

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

    from pluton.envs.code.guest.code_channel import Channel, Memo, set_items
else:
    from code_channel import Channel, Memo, set_items


def _list_methods(names: str, prefixes: tuple[str, ...] = ("",)) -> list[str]:
    return [f"__{prefix}{name}__" for name in names.split() for prefix in prefixes]


COMPARISONS = _list_methods("eq ne lt le gt ge")
BINARY_OPERATORS = _list_methods(
    "add sub mul matmul truediv floordiv mod divmod pow and or xor lshift rshift", ("", "r", "i")
)
UNARY_OPERATORS = _list_methods("neg pos invert abs round floor ceil trunc")
CONVERSIONS = _list_methods("bool int float complex index len iter reversed")
_SPECIAL_METHODS = (
    *(*COMPARISONS, *BINARY_OPERATORS, *UNARY_OPERATORS, *CONVERSIONS),
    *_list_methods("call next getitem setitem delitem contains hash str repr format"),
    *_list_methods("enter exit await instancecheck subclasscheck"),
)
_IMMUTABLE_BASES = (tuple, int, float, str, bytes, frozenset)
_MUTABLE_BASES = (list, dict, set)


class Proxy:
    """An object of the other process. Each subclass has the special methods of one remote type."""

    __slots__ = ()


class Reference:
    """Wraps a container that is to be passed by reference instead of copied."""

    def __init__(self, target: Any) -> None:
        self.target = target


class Peer(Channel):
    """One end of the channel. It serves the other end's requests while it waits for a response."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        super().__init__()
        self.namespace = namespace
        self.exports: list[Any] = []
        self.export_indices: dict[int, int] = {}
        self.import_indices: dict[int, int] = {}
        self._imports: dict[int, Any] = {}
        self._type_descriptions: dict[type, tuple[str, str, int]] = {}
        self._proxy_types: dict[tuple[str, str, int], Any] = {}
        self._lock = RLock()

    def abort(self, error: BaseException | str) -> NoReturn:
        """Ends the process after a failure that no test may catch."""
        raise NotImplementedError

    def run_action(self, action: str, target: Any, *arguments: Any) -> Any:
        """Serves one request of the other process."""
        if action == "call":
            return target(*arguments[0], **dict(arguments[1]))
        if action in ("getattr", "setattr", "delattr"):
            return getattr(builtins, action)(target, *arguments)
        if action not in _SPECIAL_METHODS:
            raise TypeError(f"unknown action {action!r}")
        return getattr(type(target), action)(target, *arguments)

    def invoke(self, proxy: Any, method: str, *arguments: Any) -> Any:
        """Calls a special method of a remote object."""
        return self.request(method, proxy, *arguments)

    def call(self, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        return self.request("call", function, arguments, tuple(keywords.items()))

    def request(self, action: str, *arguments: Any, updates_arguments: bool = True) -> Any:
        """Without `updates_arguments`, in-place changes are applied only if the result is None."""
        memo = Memo()
        try:
            with self._lock:
                self.send(action, (updates_arguments, arguments), memo)
                while (header := self.receive_header()) not in ("return", "raise", "abort"):
                    self.serve_request(header)
                result, changes = self.receive_value(memo)
            if header == "abort":
                self.abort(str(result))
            for index, items in changes if updates_arguments or result is None else ():
                set_items(memo.containers[index], items)
            error = self._decode_error(*result) if header == "raise" else None
        except Exception as failure:
            self.abort(failure)
        if isinstance(error, StopIteration) and action != "__next__" and self.is_trusted:
            raise RuntimeError("StopIteration")  # or it could end a test's loop early
        if error is not None:
            raise error
        return result

    def serve_request(self, action: str) -> None:
        memo = Memo()
        updates_arguments, arguments = self.receive_value(memo)
        snapshot = memo.take_snapshot()
        try:
            header, result = "return", self.run_action(action, *arguments)
        except Exception as error:
            attributes = tuple(vars(error).items())
            header, result = "raise", (type(error), error.args, str(error), attributes)
        changes: tuple[Any, ...] = ()
        if updates_arguments or result is None:
            changes = memo.find_changes(snapshot)
        else:
            memo.indices.clear()  # the result must not alias arguments that are not updated
        self.send(header, (result, changes), memo)

    def _decode_error(self, kind: Any, arguments: Any, message: str, attributes: Any) -> Exception:
        if not issubclass(kind, Exception):
            raise TypeError(f"{kind!r} is not an exception")
        if kind.__module__ == "builtins":
            error: Exception = kind(*arguments)
        else:  # its constructor may take other arguments than `args`
            error = kind.__new__(kind)
            error.args = arguments
        vars(error).update(attributes, _remote_message=message)
        return error

    def encode_reference(self, value: Any) -> tuple[Any, ...]:
        value = value.target if type(value) is Reference else value
        if id(value) in self.import_indices:
            return "back", self.import_indices[id(value)]
        index = self.export_indices.setdefault(id(value), len(self.exports))
        if index == len(self.exports):
            self.exports.append(value)
        if isinstance(value, type) and issubclass(value, Exception):
            parent = next((b for b in value.__bases__ if issubclass(b, Exception)), None)
            return "exception", index, value.__module__, value.__name__, parent
        kind = type(value)
        if kind not in self._type_descriptions:
            self._type_descriptions[kind] = _describe_type(kind)
        description = self._type_descriptions[kind]
        base: Any = getattr(builtins, description[1], None)
        plain_value = None
        if base in _IMMUTABLE_BASES:
            plain_value = base(value) if base is frozenset else base.__getnewargs__(value)[0]
        return "object", index, description, plain_value

    def decode_reference(self, tag: str, index: int, *fields: Any) -> Any:
        if tag == "back":
            return self.exports[index]
        if index not in self._imports:
            build: Any = self._build_exception_type if tag == "exception" else self._build_proxy
            value = self._imports[index] = build(*fields)
            self.import_indices[id(value)] = index
        return self._imports[index]

    def _build_exception_type(self, module: str, name: str, parent: Any) -> type:
        """Returns this process's class of that name, or else a new subclass of `parent`."""
        is_standard = module.partition(".")[0] in sys.stdlib_module_names
        names = vars(sys.modules[module]) if is_standard and module in sys.modules else {}
        kind = names.get(name) or self.namespace.get(name)
        if isinstance(kind, type) and issubclass(kind, Exception):
            return kind
        if not issubclass(parent, Exception):
            raise TypeError(f"{parent!r} is not an exception")

        def format_message(error: Exception) -> str:
            return str(vars(error).get("_remote_message") or parent.__str__(error))

        return type(name, (parent,), {"__str__": format_message})

    def _build_proxy(self, description: tuple[str, str, int], plain_value: Any) -> Any:
        if description not in self._proxy_types:
            self._proxy_types[description] = self._build_proxy_type(*description)
        kind = self._proxy_types[description]
        return kind() if issubclass(kind, Proxy) else kind(plain_value)

    def _build_proxy_type(self, name: str, base_name: str, method_mask: int) -> type:
        def build_forwarder(method: str) -> Any:
            if method == "__call__":
                return lambda proxy, /, *arguments, **keywords: self.call(
                    proxy, arguments, keywords
                )
            return lambda proxy, *arguments: self.invoke(proxy, method, *arguments)

        def get_class(proxy: Any) -> type:
            """Lets `isinstance` accept a class that both processes define, such as ListNode."""
            local_class = self.namespace.get(name) or vars(builtins).get(name)
            is_shared = isinstance(local_class, type) and local_class.__module__ != "builtins"
            return local_class if is_shared else base or type(proxy)  # type: ignore[return-value]

        bases = (*_IMMUTABLE_BASES, *_MUTABLE_BASES)
        base = next((kind for kind in bases if kind.__name__ == base_name), None)
        members: dict[str, Any] = {
            "__slots__": (),
            "__module__": __name__,
            "__class__": property(get_class),
            "__doc__": property(lambda proxy: self.request("getattr", proxy, "__doc__")),
            "__getattr__": lambda *arguments: self.request("getattr", *arguments),
            "__setattr__": lambda *arguments: self.request("setattr", *arguments),
            "__delattr__": lambda *arguments: self.request("delattr", *arguments),
        }
        if (
            base and base in _IMMUTABLE_BASES
        ):  # such as a namedtuple: a copy, with remote attributes
            members |= {method: build_forwarder(method) for method in ("__str__", "__repr__")}
            return type(name, (base,), members)
        methods = [m for bit, m in enumerate(_SPECIAL_METHODS) if method_mask >> bit & 1]
        members |= {"__hash__": None} | {m: build_forwarder(m) for m in (*methods, *COMPARISONS)}
        return type(name, (Proxy,), members)


def _describe_type(kind: type) -> tuple[str, str, int]:
    """Returns its name, its built-in base's name, and a bit for each special method that it has."""
    members = {name: value for owner in kind.__mro__[::-1] for name, value in vars(owner).items()}
    mask = sum(1 << bit for bit, method in enumerate(_SPECIAL_METHODS) if members.get(method))
    base = next((b for b in (*_IMMUTABLE_BASES, *_MUTABLE_BASES) if issubclass(kind, b)), None)
    if base in _IMMUTABLE_BASES and any(
        members.get(method) is not vars(base).get(method) for method in BINARY_OPERATORS
    ):
        base = None  # a copy would lose its operators
    return kind.__name__, base.__name__ if base else "", mask
