"""The forward and backward matmuls of a linear layer, with FP8 operands.

Each tensor has one scale, from its current amax. Only per-tensor scaling runs on every GPU with
FP8, and current scaling has no state to checkpoint. T tokens, D inputs, O outputs.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pluton.model.config import FP8_MULTIPLE
from pluton.model.fusion import fuse_ops

# Gradient magnitudes vary more between tokens, so they use E5M2 for its range.
_FORWARD_DTYPE, _GRADIENT_DTYPE = torch.float8_e4m3fn, torch.float8_e5m2
_MIN_AMAX = 1e-30  # gives an all-zero matrix a nonzero scale


class _ScaledTensor(NamedTuple):
    """Represents `values * scale`."""

    values: Tensor
    scale: Tensor


def _quantize_tensor(matrix: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    amax = matrix.abs().amax(1).amax().float().clamp(min=_MIN_AMAX)
    # A power-of-two scale changes only the exponent, so barring underflow a value's rounding is
    # independent of its micro-batch and rank. A non-finite amax propagates to the result.
    scale = (amax / torch.finfo(dtype).max).log2().ceil().exp2()
    return (matrix.float() * scale.reciprocal()).to(dtype), scale


@fuse_ops()
def _quantize_row_major(matrix: Tensor) -> _ScaledTensor:
    return _ScaledTensor(*_quantize_tensor(matrix, _FORWARD_DTYPE))


@fuse_ops()
def _quantize_transposed(matrix: Tensor) -> _ScaledTensor:
    values, scale = _quantize_tensor(matrix, _FORWARD_DTYPE)
    return _ScaledTensor(values.T.contiguous(), scale)


@fuse_ops()
def _quantize_gradient(grad: Tensor) -> tuple[_ScaledTensor, _ScaledTensor]:
    values, scale = _quantize_tensor(grad, _GRADIENT_DTYPE)
    return _ScaledTensor(values, scale), _ScaledTensor(values.T.contiguous(), scale)


def _scaled_matmul(left: _ScaledTensor, right: _ScaledTensor, dtype: torch.dtype) -> Tensor:
    """Returns `left @ right.T`. cuBLAS requires both to be contiguous along the reduction axis."""
    return torch._scaled_mm(left.values, right.values.T, left.scale, right.scale, out_dtype=dtype)


def _pad_rows(matrix: Tensor) -> Tensor:
    """Zero-pads the rows. On CUDA this is rare, as batches are padded to FlexAttention blocks."""
    missing = -len(matrix) % FP8_MULTIPLE
    return (functional.pad(matrix, (0, 0, 0, missing)) if missing else matrix).contiguous()


def linear(inputs_TD: Tensor, weight_OD: Tensor) -> Tensor:
    """Returns `inputs @ weight.T`, in the dtype of the inputs."""
    return _scaled_matmul(
        _quantize_row_major(inputs_TD.contiguous()), _quantize_row_major(weight_OD), inputs_TD.dtype
    )


class Fp8Backward:
    """The output gradient of `linear`, quantized once for both backward matmuls."""

    def __init__(self, grad_TO: Tensor) -> None:
        self._token_count = len(grad_TO)
        self._grad_TO, self._grad_OT = _quantize_gradient(_pad_rows(grad_TO))

    def compute_input_grad(self, weight_OD: Tensor) -> Tensor:
        return _scaled_matmul(self._grad_TO, _quantize_transposed(weight_OD), weight_OD.dtype)[
            : self._token_count
        ]

    def compute_weight_grad(self, inputs_TD: Tensor, dtype: torch.dtype) -> Tensor:
        return _scaled_matmul(self._grad_OT, _quantize_transposed(_pad_rows(inputs_TD)), dtype)
