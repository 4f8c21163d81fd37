"""The export formats, with their dependencies and validation tolerances."""

import shutil
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Literal

from pluton.core.errors import UserError, format_suggestion

QUANTIZER = "llama-quantize"


@dataclass(frozen=True)
class ExportFormat:
    name: str
    family: Literal["plain", "compressed", "gguf"]
    scheme: str  # as named by the tool that writes it
    block_size: int  # the number of values in a row that use one scale
    # Validation limits. The relative weight error is independent of the model, so its limit is
    # tight. The KL depends on the model, so its limit is well above what small models reach.
    max_weight_error: float
    max_kl: float

    @property
    def needs_calibration(self) -> bool:
        return self.family == "compressed" and self.block_size > 1

    @property
    def needs_quantizer(self) -> bool:
        return self.family == "gguf" and self.block_size > 1

    def check_installed(self) -> None:
        if self.family == "compressed" and not find_spec("llmcompressor"):
            raise UserError(
                f"{self.name} needs LLM Compressor. "
                "In Pluton's clone, run `pip install '.[export]'`."
            )
        if self.needs_quantizer and not shutil.which(QUANTIZER):
            raise UserError(
                f"{self.name} needs llama.cpp's `{QUANTIZER}` on the PATH. conda-forge and "
                "Homebrew have it, as `llama.cpp`."
            )


def _build_gguf_formats(types: str, max_weight_error: float, max_kl: float) -> list[ExportFormat]:
    return [
        ExportFormat(f"gguf:{name}", "gguf", name, block, max_weight_error, max_kl)
        for name in types.split()
        for block in [256 if "_K" in name else 32 if "Q" in name else 1]
    ]


FORMATS = {
    format.name: format
    for format in (
        ExportFormat("bf16", "plain", "bf16", 1, 0.005, 0.1),
        ExportFormat("fp8", "compressed", "FP8_DYNAMIC", 1, 0.07, 1.0),
        ExportFormat("nvfp4", "compressed", "NVFP4", 16, 0.7, 4.0),
        ExportFormat("mxfp4", "compressed", "MXFP4", 32, 0.7, 5.0),
        *_build_gguf_formats("F32", 0.0, 0.01),
        *_build_gguf_formats("F16 BF16", 0.005, 0.1),
        *_build_gguf_formats("Q8_0", 0.03, 0.3),
        *_build_gguf_formats("Q6_K", 0.07, 1.0),
        *_build_gguf_formats("Q5_K_M Q5_K_S Q5_1 Q5_0", 0.15, 2.0),
        *_build_gguf_formats("Q4_K_M Q4_K_S Q4_1 Q4_0", 0.25, 3.0),
        *_build_gguf_formats("Q3_K_L Q3_K_M Q3_K_S", 0.4, 8.0),
        *_build_gguf_formats("Q2_K", 0.6, 16.0),
    )
}


def parse_export_format(format_name: str) -> ExportFormat:
    by_lower_case = {name.lower(): format for name, format in FORMATS.items()}
    if format := by_lower_case.get(format_name.strip().lower()):
        return format
    candidate = "gguf:Q4_K_M" if format_name.lower() == "gguf" else f"gguf:{format_name.upper()}"
    hint = format_suggestion(candidate if candidate in FORMATS else format_name, FORMATS)
    raise UserError(f"`{format_name}` is not a format. {hint}")
