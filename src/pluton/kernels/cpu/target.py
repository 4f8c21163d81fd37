"""The CPU that kernels are compiled for."""

import os
from functools import cache
from typing import NamedTuple

import llvmlite.binding as llvm


class CpuTarget(NamedTuple):
    name: str
    features: str

    def has_feature(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def lanes(self) -> int:
        """The widest lane count at which four accumulators and their operands fit in registers."""
        return 64 if self.has_feature("avx512f") else 16

    def create_target_machine(self) -> llvm.TargetMachine:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        llvm_target = llvm.Target.from_triple(llvm.get_process_triple())
        return llvm_target.create_target_machine(self.name, self.features, opt=3, jit=True)


@cache
def get_cpu_target() -> CpuTarget:
    """Returns the host CPU, unless `NUMBA_CPU_NAME` overrides it."""
    if name := os.environ.get("NUMBA_CPU_NAME"):
        return CpuTarget(name, os.environ.get("NUMBA_CPU_FEATURES", ""))
    return CpuTarget(llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())
