"""Shared by the GPU checks and timings: random models at real shapes, and the command line."""

import argparse
import asyncio
import gc
import json
import random
import re
import time
import traceback
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from pluton.core.samples import Sample
from pluton.core.settings import Precision
from pluton.device import Device, choose_device
from pluton.model.config import ModelConfig
from pluton.model.decoder import Decoder
from pluton.model.weights import get_storage_layout

GpuMetrics = dict[str, float]

SMALL, LARGE, TINY = "granite-350m", "granite-3b", "tiny"
WEIGHT_STD = 0.04
DIMENSIONS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
SHAPES = {
    TINY: (512, 64, 96, 2, 4, 2),
    SMALL: (100352, 1024, 2048, 28, 16, 4),
    LARGE: (100352, 2560, 8192, 40, 40, 8),
}


class GpuItem(NamedTuple):
    name: str
    measure: Callable[[str, Device], GpuMetrics]
    shape: str
    precision: Precision = "auto"


def build_config(shape: str) -> ModelConfig:
    hf: dict[str, Any] = dict(zip(DIMENSIONS, SHAPES[shape], strict=True)) | {
        "model_type": "granite",
        "max_position_embeddings": 32768,
        "tie_word_embeddings": True,
        "rope_theta": 1e7,
        "embedding_multiplier": 12.0,
        "attention_multiplier": 1 / 64,
        "residual_multiplier": 0.25,
        "logits_scaling": 4.0,
    }
    return ModelConfig.from_hf(hf)


def build_random_model(shape: str, device: Device) -> Decoder:
    torch.manual_seed(0)
    model = Decoder(build_config(shape), device).to_empty(device=device.torch_device)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, mean=1.0 if weight.ndim == 1 else 0.0, std=WEIGHT_STD)
    return model


@torch.no_grad()
def convert_to_transformers(model: Decoder, dtype: torch.dtype = torch.float32) -> Any:
    config = transformers.AutoConfig.for_model(**model.config.hf)
    with model.device.torch_device:
        peer = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for name, [parameter_name] in get_storage_layout(model.config).items():
        peer.get_parameter(name).copy_(model.get_parameter(parameter_name))
    return peer.eval()


def autocast(device: Device) -> torch.autocast:
    return torch.autocast(device.torch_device.type, torch.bfloat16, device.dtype == torch.bfloat16)


def sample_random_tokens(rng: random.Random, count: int) -> list[int]:
    return rng.choices(range(512), k=count)


def build_unmasked_sample(tokens: list[int]) -> Sample:
    return Sample(tokens, [0] + [1] * (len(tokens) - 1))


def run_concurrently[Result](calls: Iterable[Awaitable[Result]]) -> list[Result]:
    async def gather_all() -> list[Result]:
        return await asyncio.gather(*calls)

    return asyncio.run(gather_all())


def get_synchronized_time(device: Device) -> float:
    if device.is_cuda:
        torch.cuda.synchronize()
    return time.perf_counter()


def build_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tiny", action="store_true", help="test the script on a tiny model")
    parser.add_argument("--only", default="", help="a regular expression for the items' labels")
    parser.add_argument("--out", type=Path)
    return parser


def main(
    arguments: argparse.Namespace,
    items: list[GpuItem],
    summarize: Callable[[str, dict[str, GpuMetrics]], None] | None = None,
) -> None:
    """Calls `summarize` with each shape and its metrics by item. Exits with 1 if an item fails."""
    start_time, results, by_shape = time.monotonic(), {}, defaultdict(dict)
    for item in items:
        device = choose_device(arguments.device, item.precision)
        shape = TINY if arguments.tiny else item.shape
        label = f"{item.name}, {shape}, {device}"
        if label in results or not re.search(arguments.only, label):
            continue
        gc.collect()
        try:
            if device.is_cuda:
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats()
            metrics = item.measure(shape, device)
            if device.is_cuda:
                metrics["peak_gib"] = torch.cuda.max_memory_allocated() / 2**30
            by_shape[shape][item.name] = metrics
            results[label] = {name: float(f"{value:.4g}") for name, value in metrics.items()}
        except Exception as error:  # one failure must not hide the other results
            traceback.print_exc()
            results[label] = {"failed": repr(error)[:300]}
        print(f"{time.monotonic() - start_time:4.0f} s  {label}: {results[label]}", flush=True)
        if arguments.out:
            arguments.out.write_text(json.dumps(results, indent=2))
    for shape, item_metrics in by_shape.items() if summarize else ():
        summarize(shape, item_metrics)
    raise SystemExit(any("failed" in metrics for metrics in results.values()))
