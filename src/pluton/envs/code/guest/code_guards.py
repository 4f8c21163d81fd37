"""Prevents a solution's objects from spoofing test results. It runs in the tests' sandbox.

An operand that may be a test's expected value is never sent to an operator whose result would
decide the test. So an object whose `==`, `<`, `in` or `-` always succeeds cannot pass.
"""

from __future__ import annotations

import _operator
import posix

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from pluton.envs.code.guest import code_peer
else:
    import code_peer

# Attributes such as `__globals__` and `gi_frame` expose the tests' variables.
_HIDDEN_PREFIXES = ("__", "gi_", "cr_", "ag_", "tb_")
_VISIBLE_ATTRIBUTES = ("__name__", "__qualname__", "__doc__")
_SCALING_OPERATORS = ("mul", "matmul", "pow")
_DIFFERENCE_OPERATORS = ("sub", "xor", "and", "or")


class GuardedPeer(code_peer.Peer):
    is_trusted = True

    def __init__(self, namespace: dict[str, Any], solution_names: list[str]) -> None:
        super().__init__(namespace)
        self._is_class_task = any(name[0].isupper() and "_" not in name for name in solution_names)
        self._tainted_ids: set[int] = set()  # of proxies that may derive from an expected value

    def run_action(self, action: str, target: Any, *arguments: Any) -> Any:
        """The solution may use only the objects that a test has passed to it."""
        if id(target) not in self.export_indices:
            raise TypeError("the tests did not pass this object")
        if action in ("getattr", "setattr", "delattr"):
            name = arguments[0]
            is_hidden = name.startswith(_HIDDEN_PREFIXES) or isinstance(target, type)
            if action == "getattr":
                is_hidden &= name not in _VISIBLE_ATTRIBUTES
            else:
                is_hidden |= callable(getattr(type(target), name, None))
                is_hidden |= isinstance(target, type(posix))
            if is_hidden or type(name) is not str:
                raise AttributeError(f"`{name}` of a test's object is not accessible")
        result = super().run_action(action, target, *arguments)
        if action in ("getattr", "__getitem__") and type(result) in (list, dict, set):
            return code_peer.Reference(result)  # so that `node.children.append` has an effect
        return result

    def invoke(self, proxy: Any, method: str, *arguments: Any) -> Any:
        if method in code_peer.COMPARISONS:
            return self._compare(proxy, method, *arguments)
        if method == "__await__":
            return self._await_result(proxy)
        if method == "__contains__":
            return self._test_membership(proxy, *arguments)
        if method in code_peer.CONVERSIONS and id(proxy) in self._tainted_ids:
            raise TypeError(f"`{method}` is not supported on the result of this operator")
        result = self.request(method, proxy, *arguments)
        is_operator = method in code_peer.BINARY_OPERATORS or method in code_peer.UNARY_OPERATORS
        if (
            is_operator
            and result is not NotImplemented
            and self._is_result_tainted(proxy, method, arguments)
        ):
            if not isinstance(result, code_peer.Proxy):
                raise TypeError(f"`{method}` of the solution's object must return an object here")
            self._tainted_ids.add(id(result))
        return result

    def _await_result(self, proxy: Any) -> Any:
        yield from ()
        return self.request("await", proxy)

    def _is_result_tainted(self, proxy: Any, method: str, operands: tuple[Any, ...]) -> bool:
        if any(id(operand) in self._tainted_ids for operand in (proxy, *operands)):
            return True
        if method in code_peer.UNARY_OPERATORS:
            return False
        if not self._is_class_task:
            return True
        name = method.strip("_")
        if isinstance(operands[0], code_peer.Proxy) or name.endswith(_SCALING_OPERATORS):
            return False
        is_number = isinstance(operands[0], int | float | complex) and not name.startswith("i")
        return is_number or name.endswith(_DIFFERENCE_OPERATORS)

    def _compare(self, proxy: Any, method: str, other: Any) -> Any:
        if not isinstance(other, code_peer.Proxy):
            # Only the type of `other` is sent, and the comparison is made here.
            is_guessable = not self._is_class_task or other in (0, 1) or not other
            is_tainted = id(proxy) in self._tainted_ids and (is_guessable or method != "__eq__")
            values = () if is_tainted else self.request("convert", proxy, _get_plain_type(other))
            for value in values[:1]:
                if not isinstance(value, code_peer.Proxy):
                    return getattr(_operator, method.strip("_"))(value, other)
            return NotImplemented
        if method in ("__eq__", "__ne__"):
            return self._are_equal(proxy, other) == (method == "__eq__")
        if (result := self.request(method, proxy, other)) is NotImplemented:
            return result
        if method in ("__lt__", "__gt__"):
            return bool(result) and not self._is_remote_true("compare", other, proxy, method)
        return bool(result) and not self._equals_decoy(proxy, other)

    def _is_remote_true(self, action: str, *arguments: Any) -> bool:
        try:
            return self.request(action, *arguments) is True
        except Exception:
            return False

    def _are_equal(self, proxy: Any, other: Any) -> bool:
        is_equal = self.request("compare", proxy, other, "__eq__") is True
        return is_equal and not self._equals_decoy(proxy, other)

    def _equals_decoy(self, proxy: Any, other: Any) -> bool:
        """Returns whether `proxy` also equals a copy of `other` with dummy attributes."""
        return self._is_remote_true("compare", proxy, self.request("build_decoy", other), "__eq__")

    def _test_membership(self, proxy: Any, item: Any) -> bool:
        if hasattr(type(proxy), "__iter__"):
            return item in iter(proxy)
        if not self._is_class_task:
            raise TypeError("`in` needs an iterable result")
        decoy = posix.urandom(8).hex() if isinstance(item, str) else float("nan")
        is_member = bool(self.request("__contains__", proxy, item))
        return is_member and not self._is_remote_true("__contains__", proxy, decoy)


def _get_plain_type(value: Any) -> type | None:
    kinds = (int, float, complex, str, bytes, list, tuple, set, frozenset, dict)
    return next((kind for kind in kinds if isinstance(value, kind)), None)
