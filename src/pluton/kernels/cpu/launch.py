"""Runs kernels on PyTorch's thread pool, since a second pool would oversubscribe the cores."""

import ctypes
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

_ELEMENTS_PER_TASK = 2**14
_SCALAR_TYPES = frozenset([int, float])
_recorded_calls: ContextVar[list[Callable[[], object]] | None] = ContextVar("calls", default=None)


@cache
def _load_parallel_for() -> Any:
    """Returns `torch_parallel_for` from PyTorch's stable C ABI."""
    function = ctypes.CDLL(torch._C.__file__).torch_parallel_for
    function.argtypes = [*[ctypes.c_int64] * 3, ctypes.c_void_p, ctypes.c_void_p]
    return function


@cache
def _prepare_kernel(name: str, *argument_types: Any) -> tuple[Any, Callable[..., bytes], Any]:
    from pluton.kernels.cpu.loading import load_entry_point

    names = tuple(
        getattr(argument_type, "__name__", str(argument_type).removeprefix("torch."))
        for argument_type in argument_types
    )
    layout = struct.Struct(
        "qqq" + "".join("d" if argument_type is float else "q" for argument_type in argument_types)
    )
    return (
        load_entry_point(name, names),
        layout.pack,
        (ctypes.c_char * layout.size).from_buffer_copy,
    )


def launch(name: str, task_count: int, grain_size: int, *arguments: Tensor | int | float) -> None:
    """Runs the kernel `name`. Threads claim `grain_size` tasks at a time until none is left.

    The kernel receives raw pointers, so the caller is responsible for sizes and strides.
    """
    untyped_arguments: Any = arguments
    argument_types: list[Any] = [
        type(argument) if type(argument) in _SCALAR_TYPES else argument.dtype
        for argument in untyped_arguments
    ]
    values = [
        argument if type(argument) in _SCALAR_TYPES else argument.data_ptr()
        for argument in untyped_arguments
    ]
    entry, pack, copy_to_buffer = _prepare_kernel(name, *argument_types)
    argument_buffer, parallel_for = (
        copy_to_buffer(pack(0, task_count, grain_size, *values)),
        _load_parallel_for(),
    )
    parallel_for(0, task_count, grain_size, entry, argument_buffer)
    if (calls := _recorded_calls.get()) is not None:
        call = partial(
            parallel_for, *map(ctypes.c_int64, (0, task_count, grain_size)), entry, argument_buffer
        )
        calls.append(
            partial(_relaunch, call, ctypes.c_int64.from_buffer(argument_buffer), arguments)
        )


def _relaunch(call: Callable[[], object], claimed_count: ctypes.c_int64, _: object) -> None:
    """The last argument keeps the kernel's tensors allocated."""
    claimed_count.value = 0
    call()


@contextmanager
def record_launches(calls: list[Callable[[], object]]) -> Iterator[None]:
    """Appends to `calls` a function that repeats each launch of this thread."""
    token = _recorded_calls.set(calls)
    try:
        yield
    finally:
        _recorded_calls.reset(token)


def get_grain_size(size: int) -> int:
    """Returns how many rows of `size` elements amortize the cost of claiming a task."""
    return _ELEMENTS_PER_TASK // size + 1
