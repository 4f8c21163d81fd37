"""Dequantizes the FP8 and FP4 weights of a compressed-tensors checkpoint, using that library.

`load_input_quantizers` rounds activations with the function that the export's check runs.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from pluton.core.errors import UserError
from pluton.core.files import read_json

_VALUES_PER_ELEMENT = {"float-quantized": 1, "nvfp4-pack-quantized": 2, "mxfp4-pack-quantized": 2}
_INPUT_SCALES = {"tensor_group": "input_global_scale", "tensor": "input_scale"}

InputQuantizer = Callable[[Tensor], Tensor]  # quantizes and dequantizes the inputs of a matmul


def wrap_dequantizing_reader(
    settings: dict[str, Any],
    stored_tensor_shapes: dict[str, list[int]],
    read: Callable[[str], Tensor],
) -> tuple[dict[str, list[int]], Callable[[str], Tensor]]:
    """Returns the shapes and a reader of the dequantized weights. Unused tensors stay listed."""
    config = _parse_quantization_config(settings)
    from compressed_tensors.compressors import BaseCompressor

    shapes, packed = dict(stored_tensor_shapes), {}
    for module in sorted({name.rpartition(".")[0] for name in stored_tensor_shapes}):
        if not (scheme := _find_scheme(config, module)) or not scheme.weights:
            continue
        format = str(getattr(scheme.format, "value", scheme.format) or config.format)
        if format not in _VALUES_PER_ELEMENT:
            raise UserError(
                f"`{format}` weights are not supported, only {', '.join(_VALUES_PER_ELEMENT)}."
            )
        compressor: Any = BaseCompressor.get_value_from_registry(format)
        parts = [p for p in compressor.compression_param_names(scheme) if p.startswith("weight")]
        if f"{module}.{parts[0]}" not in stored_tensor_shapes:
            continue  # not a layer, or a missing one that the caller reports
        if missing := [part for part in parts if f"{module}.{part}" not in stored_tensor_shapes]:
            raise UserError(f"{module} is quantized, but its {missing[0]} is missing.")
        *rows, columns = stored_tensor_shapes[f"{module}.{parts[0]}"]
        inputs = scheme.input_activations
        for part in (*parts, inputs and _INPUT_SCALES.get(inputs.strategy)):
            shapes.pop(f"{module}.{part}", None)
        shapes[f"{module}.weight"] = [*rows, columns * _VALUES_PER_ELEMENT[format]]
        packed[f"{module}.weight"] = (module, parts, compressor, scheme)

    def read_dequantized(name: str) -> Tensor:
        if name in packed:
            module, parts, compressor, scheme = packed[name]
            tensors = {part: read(f"{module}.{part}") for part in parts}
            return compressor.decompress(tensors, scheme)["weight"]
        if (tensor := read(name)).itemsize == 1:
            raise UserError(f"{name} is quantized, but has no scheme in `quantization_config`.")
        return tensor

    return shapes, read_dequantized


def load_input_quantizers(
    directory: Path, fused_modules: dict[str, list[str]], device: torch.device
) -> dict[str, InputQuantizer]:
    """Returns a quantizer for each key of `fused_modules` whose inputs the checkpoint quantizes.

    The values of `fused_modules` are the stored modules that share one matmul, such as q, k and v.
    """
    if not (settings := read_json(directory / "config.json").get("quantization_config")):
        return {}
    config, quantizers = _parse_quantization_config(settings), dict[str, InputQuantizer]()
    tensors: dict[str, Tensor] = {}
    from compressed_tensors.quantization import QuantizationStatus
    from compressed_tensors.quantization.lifecycle.forward import forward_quantize

    for path in directory.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            names = file.keys()
            tensors |= {
                name: file.get_tensor(name)
                for name in names
                if ".input_" in name and name.endswith("scale")
            }
    for key, modules in fused_modules.items():
        schemes = [_find_scheme(config, module) for module in modules]
        args, *others = (scheme and scheme.input_activations for scheme in schemes)
        if any(other != args for other in others):
            raise UserError(
                f"{directory}: {', '.join(modules)} share one matmul, so `quantization_config` "
                "must give them the same `input_activations`."
            )
        if not args:
            continue
        state: Any = SimpleNamespace(quantization_status=QuantizationStatus.COMPRESSED)
        if args.dynamic is not True and (scale_name := _INPUT_SCALES.get(args.strategy)):
            names = [f"{module}.{scale_name}" for module in modules]
            if missing := [name for name in names if name not in tensors]:
                raise UserError(f"{directory} quantizes activations, but lacks {missing[0]}.")
            # As in vLLM, fused modules use the largest of their scales.
            setattr(state, scale_name, torch.stack([tensors[n] for n in names]).amax(0).to(device))
        quantizers[key] = partial(forward_quantize, state, base_name="input", args=args)
    return quantizers


def _find_scheme(config: Any, module: str) -> Any:
    from compressed_tensors.utils.match import match_name

    module_type = "Embedding" if module.endswith("embed_tokens") else "Linear"
    if module.endswith("norm") or any(match_name(module, i) for i in config.ignore or ()):
        return None
    groups = config.config_groups.values()
    matching_schemes = [
        s for s in groups if any(match_name(module, target) for target in s.targets)
    ]
    return next(iter(matching_schemes or [s for s in groups if module_type in s.targets]), None)


def _parse_quantization_config(settings: dict[str, Any]) -> Any:
    try:
        from compressed_tensors.quantization import QuantizationConfig
    except ImportError:
        raise UserError(
            "its weights need compressed-tensors. In Pluton's clone, run `pip install '.[export]'`."
        ) from None
    if extras := [key for key in ("transform_config", "sparsity_config") if settings.get(key)]:
        raise UserError(f"`{extras[0]}` in `quantization_config` is not supported.")
    try:
        return QuantizationConfig.model_validate(settings)
    except ValueError as error:
        raise UserError(f"`quantization_config` cannot be read: {error}") from None
