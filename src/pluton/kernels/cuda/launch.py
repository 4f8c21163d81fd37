"""Programmatic dependent launch (PDL): on Hopper and later, a kernel starts before the last ends.

A decoding step is hundreds of kernels of a few microseconds, so their launch latency matters.
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@cache
def get_pdl_options(device: torch.device) -> dict[str, Any]:
    """Returns the launch arguments of a kernel that calls `wait_for_inputs`."""
    is_nvidia = device.type == "cuda" and not torch.version.hip
    if is_nvidia and torch.cuda.get_device_capability(device) >= (9, 0):
        return {"PDL": True, "launch_pdl": True}
    return {"PDL": False}


@triton.jit
def wait_for_inputs(PDL: tl.constexpr):
    """Every program must call it before it reads an activation, writes anything or returns."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()
