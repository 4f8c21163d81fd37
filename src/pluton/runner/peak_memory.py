"""Measures the peak memory of this process since a reset."""

import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any


def read_rss_bytes(key: str = "VmRSS") -> int | None:
    """Returns the `key` field of /proc/self/status in bytes, or None if it is unavailable."""
    with suppress(OSError):
        if match := re.search(rf"{key}:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return int(match[1]) * 1024
    return None


def _get_cuda_module() -> Any:
    torch = sys.modules.get("torch")  # curation runs without it
    return torch.cuda if torch and torch.cuda.is_initialized() else None


class PeakMemory:
    def __init__(self) -> None:
        self._is_reset = False
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM on Linux
            self._is_reset = True
        if cuda := _get_cuda_module():
            cuda.reset_peak_memory_stats()

    def read_bytes(self) -> int | None:
        """Returns the peak GPU memory if CUDA is initialized, and the peak RSS otherwise."""
        if cuda := _get_cuda_module():
            return int(cuda.max_memory_allocated())
        return read_rss_bytes("VmHWM") if self._is_reset else None
