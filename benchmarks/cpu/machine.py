"""Describes the hardware and package versions, and measures peak FLOP/s."""

import platform
import re
import subprocess
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import psutil

from benchmarks.common.processes import Metrics, time_call
from pluton.envs.hosting.workers import get_core_count
from pluton.model.config import ModelConfig

_PACKAGES = ("pluton", "torch", "transformers", "trl", "peft", "datasets", "lm-eval", "math-verify")
_FLAGS = {"avx2": "AVX2", "avx512f": "AVX-512", "avx512_bf16": "bf16", "amx_bf16": "AMX"}
_MATRIX_SIZES, _REPEAT_COUNT = (512, 1024, 2048), 20

_CPU_INFO = Path("/proc/cpuinfo").read_text()

# Without such instructions bf16 is emulated, and every peer is fastest in fp32.
HAS_BF16 = "_bf16" in _CPU_INFO
DTYPE, PRECISION = ("bfloat16", "bf16") if HAS_BF16 else ("float32", "fp32")


def describe_machine(llama_server: str | None) -> str:
    name = (
        match[1] if (match := re.search(r"model name\s*: (.*)", _CPU_INFO)) else platform.machine()
    )
    flags = ", ".join(label for flag, label in _FLAGS.items() if flag in _CPU_INFO.split())
    versions = [f"Python {platform.python_version()}"]
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions.append(f"{package} {version(package)}")
    if llama_server:
        process = subprocess.run([llama_server, "--version"], capture_output=True, text=True)
        if match := re.search(r"version: (.*)", process.stdout + process.stderr):
            versions.append(f"llama.cpp {match[1]}")
    memory = psutil.virtual_memory().total / 2**30
    return f"{get_core_count()} cores of {name} ({flags}), {memory:.0f} GiB. {', '.join(versions)}."


def is_generic_llama_build(server_log: str) -> bool:
    """Returns whether llama-server reports a build without AVX2 on a CPU that has it."""
    features = re.search(r"system_info:.*\| CPU :(.*)", server_log)
    return bool(features and "AVX2 = 1" not in features[1] and "avx2" in _CPU_INFO.split())


def measure_peak_throughput(tiny: bool) -> Metrics:
    """Returns the best FLOP/s of Pluton's measurement and PyTorch matmuls of several sizes."""
    import torch

    from pluton.device import choose_device
    from pluton.model.flops import measure_peak_flops

    device = choose_device()
    rates = [measure_peak_flops(device)]
    for size in _MATRIX_SIZES[: 1 if tiny else None]:
        square = torch.randn(size, size, device=device.torch_device).to(device.dtype)
        durations = (
            time_call(lambda x=square: float((x @ x.T)[0, 0]))[0] for _ in range(_REPEAT_COUNT)
        )
        rates.append(2 * size**3 / min(durations))
    return {"limit": max(rates)}


def count_forward_flops(config: ModelConfig, tokens: int, predicted_tokens: int) -> int:
    """Counts the blocks' matmuls for each token, and the LM head's for each predicted token.

    Attention is excluded, as a run's metrics do not record each token's context length.
    """
    attention = config.head_size * 2 * (config.num_heads + config.num_kv_heads)
    columns = config.num_layers * (attention + 3 * config.mlp_size)
    return 2 * config.hidden_size * (columns * tokens + config.vocab_size * predicted_tokens)
