"""The CPU's counterpart of a CUDA graph: it records a function's kernels, and replays them.

Each matmul of a decoding step evicts the interpreter from the processor's caches, so the Python
between the kernels takes up to a third of the step.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pluton.kernels.cpu.launch import record_launches

_ALLOCATIONS = {torch.ops.aten.empty, torch.ops.aten.new_empty, torch.ops.aten.empty_like}


class CpuGraph(TorchDispatchMode):
    """The function's control flow and shapes must not depend on the values of tensors."""

    def __init__(self, function: Callable[[], tuple[Tensor, ...]]) -> None:
        """Calls `function` once. All its tensors stay allocated, at the same addresses."""
        super().__init__()
        self._calls: list[Callable[[], object]] = []
        with record_launches(self._calls), self:
            self.outputs = function()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import torch._dynamo, which takes over a second

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs := kwargs or {}))
        if op._schema.is_mutable:
            self._calls.append(partial(op, *args, **kwargs))
        elif op.overloadpacket not in _ALLOCATIONS and not _is_view(result, args):
            self._calls.append(
                partial(_recompute, tree_leaves(result), partial(op, *args, **kwargs))
            )
        return result

    def replay(self) -> None:
        for call in self._calls:
            call()


def _recompute(outputs: list[Tensor], call: Callable[[], Any]) -> None:
    result = call()
    for output, value in zip(
        outputs, [result] if isinstance(result, Tensor) else result, strict=True
    ):
        output.copy_(value)


def _is_view(result: Any, args: Any) -> bool:
    """Operators such as `to` and `contiguous` return a view only for some inputs."""
    source, is_alias = args[0], torch._C._is_alias_of  # type: ignore[attr-defined]
    return isinstance(source, Tensor) and is_alias(tree_leaves(result)[0], source)
