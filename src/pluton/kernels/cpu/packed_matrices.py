"""Weight matrices packed for decoding, where a BLAS call costs more than reading the matrix.

A matrix is stored in panels of rows. A panel holds the first 32-bit word of each of its rows,
then the second, and so on. T tokens, D inputs, O outputs.
"""

import torch
from torch import Tensor

from pluton.kernels.cpu.launch import launch

INT8_BLOCK_SIZE = 32  # inputs per int8 scale
TOKENS_PER_PASS = 32  # tokens per pass over the matrix


class PanelMatrix:
    _kernel: str
    _tensors: tuple[Tensor, ...]

    def __init__(self, outputs: int) -> None:
        from pluton.kernels.cpu.target import get_cpu_target

        self._outputs, self._panel_height = outputs, get_cpu_target().lanes
        self._panel_count = -(-outputs // self._panel_height)

    def linear(self, inputs_TD: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Returns `inputs @ matrix.T`, by default in the dtype of the inputs."""
        rows, size = inputs_TD.shape
        out_TO = torch.empty(rows, self._outputs, dtype=dtype or inputs_TD.dtype)
        partition_count = min(self._panel_count, torch.get_num_threads())
        arguments = out_TO, inputs_TD.contiguous(), rows, size, self._outputs, partition_count
        launch(
            self._kernel,
            -(-rows // TOKENS_PER_PASS) * partition_count,
            1,
            *arguments,
            *self._tensors,
        )
        return out_TO


class FloatMatrix(PanelMatrix):
    """A bf16 matrix requires an even row length, and also accepts fp32 inputs."""

    _kernel = "panel_matmul.multiply"

    def __init__(self, weight_OD: Tensor) -> None:
        outputs, size = weight_OD.shape
        super().__init__(outputs)
        self._tensors = (weight_OD.new_zeros(self._panel_count * self._panel_height * size),)
        arguments = weight_OD.contiguous(), size, *self._tensors
        launch("panel_matmul.pack_weights", outputs, self._panel_height, *arguments)


class Int8Matrix(PanelMatrix):
    """An int8 matrix, whose matmul also quantizes the inputs to int8."""

    _kernel = "int8_matmul.multiply"

    def __init__(self, weight_OD: Tensor) -> None:
        outputs, size = weight_OD.shape
        super().__init__(outputs)
        blocks = self._panel_count * self._panel_height * -(-size // INT8_BLOCK_SIZE)
        codes = torch.zeros(blocks * INT8_BLOCK_SIZE // 4, dtype=torch.int32)
        self._tensors = codes, torch.zeros(blocks, dtype=torch.bfloat16)
        launch(
            "int8_matmul.quantize_weights",
            outputs,
            self._panel_height,
            weight_OD.contiguous(),
            size,
            *self._tensors,
        )
