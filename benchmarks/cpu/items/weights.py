"""Loading, saving, merging and exporting a model. Its files are in the page cache."""

import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.common.processes import Metrics, time_call
from benchmarks.cpu.runner import GRANITE, SMOL, SUFFIX, BenchmarkTrial, Item, Run, RunSkipped

_CHECK_TOKENS = 256


def _build_part_metrics(**seconds: float) -> Metrics:
    return {"parts": {part: {"seconds": part_seconds} for part, part_seconds in seconds.items()}}


def time_pluton(model: str, out: str) -> Metrics:
    """Loads in fp32, as for training. Imports are not timed."""
    from pluton.distributed.hardware import Hardware
    from pluton.model.handle import ModelHandle
    from pluton.model.weights import make_weight_reader

    device = Hardware().select_device()
    open_seconds, handle = time_call(lambda: ModelHandle.open(model))
    load_seconds, decoder = time_call(lambda: handle.load(device))
    save_seconds, _ = time_call(lambda: handle.save_weights(make_weight_reader(decoder), Path(out)))
    return _build_part_metrics(load=open_seconds + load_seconds, save=save_seconds)


def time_transformers(model: str, out: str) -> Metrics:
    import transformers

    from benchmarks.cpu.peers.hf_transformers import load_hf_model

    transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(transformers.AutoConfig.from_pretrained(model))]
    open_tokenizer = transformers.AutoTokenizer.from_pretrained
    load_seconds, loaded = time_call(
        lambda: (load_hf_model(model, "float32"), open_tokenizer(model))
    )
    save_seconds, _ = time_call(lambda: [part.save_pretrained(out) for part in loaded])
    return _build_part_metrics(load=load_seconds, save=save_seconds)


def merge_with_transformers(model: str, out: str) -> Metrics:
    from benchmarks.cpu.peers.hf_transformers import load_hf_model

    first, second = (load_hf_model(model, "float32").requires_grad_(False) for _ in range(2))
    for weight, other_weight in zip(first.parameters(), second.parameters(), strict=True):
        weight.lerp_(other_weight, 0.5)
    first.save_pretrained(out)
    return {}


def _measure_and_delete(
    function: Callable[..., Metrics], model: str, trial: BenchmarkTrial
) -> Metrics:
    metrics = trial.call(function, model=trial.get_model_path(model), out=trial.directory / "model")
    shutil.rmtree(trial.directory / "model")
    return metrics


def _measure_merge(trial: BenchmarkTrial) -> Metrics:
    """Merges a model with itself, which costs as much as merging two different ones."""
    return trial.run_pluton(
        "merge", *[trial.get_model_path(SMOL)] * 2, "--out", trial.directory / "model"
    )


def _measure_export(model: str, format_name: str, trial: BenchmarkTrial) -> Metrics:
    if format_name == "gguf:Q8_0" and not shutil.which("llama-quantize"):
        raise RunSkipped("it needs llama-quantize in the directory of --llama-server")
    out = trial.directory / ("model.gguf" if format_name.startswith("gguf") else "model")
    cli_arguments = [
        "--format",
        format_name,
        "--out",
        out,
        "--check-tokens",
        trial.select_size(_CHECK_TOKENS, 16),
    ]
    return trial.run_pluton("export", trial.get_model_path(model), *cli_arguments) | {
        "file": str(out)
    }


def build_export_run(model: str, format_name: str) -> Run:
    name = f"export-{format_name.removeprefix('gguf:').lower()}{SUFFIX[model]}"
    return Run(name, partial(_measure_export, model, format_name), 11 if model == SMOL else 20)


def list_items() -> Iterator[Item]:
    for model, seconds in ((SMOL, 5), (GRANITE, 7)):
        name = f"files{SUFFIX[model]}"
        pluton_run = Run(name, partial(_measure_and_delete, time_pluton, model), seconds)
        peer = Run(
            f"{name}-hf",
            partial(_measure_and_delete, time_transformers, model),
            seconds,
            "transformers",
        )
        for part, title in (("load", "Loading in fp32"), ("save", "Saving in fp32")):
            yield Item(
                f"{part}{SUFFIX[model]}", title, "Python", model, pluton_run, peer, part=part
            )
    measure_peer = partial(_measure_and_delete, merge_with_transformers, SMOL)
    peer = Run("merge-hf", measure_peer, 6, "transformers, averaging")
    yield Item("merge", "`pluton merge`", "CLI", SMOL, Run("merge", _measure_merge, 4), peer)
    for model, form in (
        *((model, f"gguf:{kind}") for model in SUFFIX for kind in ("F16", "Q8_0")),
        (SMOL, "fp8"),
    ):
        pluton_run, title = (
            build_export_run(model, form),
            f"`pluton export` as `{form}`, checked on 256 tokens",
        )
        yield Item(pluton_run.name, title, "CLI", model, pluton_run, is_extra=form == "fp8")
