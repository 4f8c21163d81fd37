"""Compiles a kernel to machine code that depends on neither Python nor Numba."""

import importlib
from typing import Any

import llvmlite.binding as llvm
import numba
from numba import types
from numba.extending import intrinsic

from pluton.kernels.cpu.source.vectors import BFLOAT16, Pointer
from pluton.kernels.cpu.target import get_cpu_target

_NUMBA_TYPES = {
    "int": types.int64,
    "bool": types.int64,
    "float": types.float64,
    "float32": Pointer(types.float32),
    "bfloat16": Pointer(BFLOAT16),
    "int32": Pointer(types.int32),
    "int64": Pointer(types.int64),
}

# Numba raises an exception through this call. Only a `range` with a step of 0 could reach it.
_NO_EXCEPTIONS = """
declare void @llvm.trap()
define void @numba_gil_ensure(ptr %state) { call void @llvm.trap() unreachable }
"""


@intrinsic
def _claim_tasks(_: Any, work: Any, count: Any) -> Any:
    """Atomically claims `count` tasks from the counter at `work[0]`, and returns the first."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        counter = builder.bitcast(arguments[0], arguments[1].type.as_pointer())
        return builder.atomic_rmw("add", counter, arguments[1], "monotonic")

    return types.int64(work, types.int64), emit


def compile_kernel(name: str, argument_types: tuple[str, ...], entry: str) -> bytes:
    """Compiles `name`, a `module.function`. `entry` is the callback for torch_parallel_for."""
    module, function = name.split(".")
    kernel = getattr(importlib.import_module(f"{__package__}.{module}"), function)

    def run_tasks(_: int, __: int, work: Any) -> None:
        tasks, grain_size, arguments = work[0][1], work[0][2], work[0][3:]
        first = _claim_tasks(work, grain_size)
        while first < tasks:
            kernel(first, min(first + grain_size, tasks), *arguments)
            first = _claim_tasks(work, grain_size)

    work = types.Tuple(
        [types.int64] * 3 + [_NUMBA_TYPES[type_name] for type_name in argument_types]
    )
    signature = types.void(types.int64, types.int64, types.CPointer(work))
    compiled = numba.cfunc(signature, error_model="numpy", forceinline=True)(run_tasks)
    code, machine = (
        llvm.parse_assembly(compiled.inspect_llvm()),
        get_cpu_target().create_target_machine(),
    )
    code.link_in(llvm.parse_assembly(_NO_EXCEPTIONS))
    for llvm_function in code.functions:
        if llvm_function.name == compiled.native_name:
            llvm_function.name = entry
        elif not llvm_function.is_declaration:
            llvm_function.linkage = "internal"
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
    passes.getModulePassManager().run(code, passes)
    # LLVM silently loads a kernel with an unresolved symbol, and the kernel then crashes.
    if runtime_symbols := [
        symbol.name for symbol in code.functions if symbol.name.startswith(("numba", "NRT", "Py"))
    ]:
        raise RuntimeError(
            f"The kernel {name} depends on the Numba runtime symbols {runtime_symbols}."
        )
    return machine.emit_object(code)
