"""Loads a kernel's machine code from the user's cache, compiling it on a cache miss."""

import ctypes
import hashlib
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from pluton.core.console import log_info
from pluton.core.files import atomic_write, get_cache_directory
from pluton.kernels.cpu.target import get_cpu_target

ENTRY_SYMBOL = "pluton_kernel"

_COMPILE_LOCK = threading.Lock()
_engines: list[Any] = []  # keeps the loaded machine code alive


@cache
def _get_cache_directory() -> Path:
    """Returns a cache directory specific to the kernel sources, the compiler and the CPU."""
    digest = hashlib.sha256(repr((get_cpu_target(), llvmlite.__version__)).encode())
    for file in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(file.read_bytes())
    return get_cache_directory() / "kernels" / digest.hexdigest()[:16]


@cache
def _log_compilation() -> None:
    log_info("Compiling kernels for this CPU. They are cached for later runs.")


def _get_machine_code(name: str, argument_types: tuple[str, ...]) -> bytes:
    path = (
        _get_cache_directory()
        / f"{name}-{hashlib.sha256(repr(argument_types).encode()).hexdigest()[:8]}"
    )
    with suppress(OSError):
        stored = path.read_bytes()
        # Verify the checksum: a corrupt file could crash, or silently compute wrong results.
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    from pluton.kernels.cpu.source.compiler import compile_kernel

    _log_compilation()
    code = compile_kernel(name, argument_types, ENTRY_SYMBOL)
    # If the cache is not writable, each process compiles the kernel itself.
    with suppress(OSError), atomic_write(path) as file:
        file.write(hashlib.sha256(code).digest() + code)
    return code


def load_entry_point(name: str, argument_types: tuple[str, ...]) -> ctypes.c_void_p:
    """Returns the address of the kernel, specialized for `argument_types`."""
    with _COMPILE_LOCK:
        engine = llvm.create_mcjit_compiler(
            llvm.parse_assembly(""), get_cpu_target().create_target_machine()
        )
        engine.add_object_file(
            llvm.ObjectFileRef.from_data(_get_machine_code(name, argument_types))
        )
        engine.finalize_object()
        _engines.append(engine)
        return ctypes.c_void_p(engine.get_function_address(ENTRY_SYMBOL))
