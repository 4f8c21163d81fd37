"""Compares `pluton eval` with lm-eval's transformers backend, on 8-shot GSM8K.

Both get the same prompts, which is verified, and the same stop strings and token limit. The time
is the process's wall time.
"""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.common.processes import Metrics
from benchmarks.common.workloads import read_public_rows, read_rows_file, slice_rows, write_jsonl
from benchmarks.cpu.machine import DTYPE
from benchmarks.cpu.runner import GRANITE, SMOL, SUFFIX, BenchmarkTrial, Item, Run, build_grid
from pluton.core.messages import Conversation, Message

TASK, SHOTS, PROMPT_COUNT = "gsm8k_here", 8, 8
STOP, MAX_NEW_TOKENS = ["Question:", "</s>", "<|im_end|>"], 256  # as in lm-eval's `gsm8k`


def _write_task(trial: BenchmarkTrial, scale: int = 1) -> int:
    """Returns the number of prompts."""
    directory, count, shots = (
        trial.directory,
        scale * trial.scale_count(PROMPT_COUNT, 1),
        trial.select_size(SHOTS, 1),
    )
    tests = slice_rows(read_public_rows("math/gsm8k_test.jsonl.gz"), trial.options.offset, count)
    rows = {"train": read_public_rows("math/gsm8k_train.jsonl.gz")[:shots], "test": tests}
    files = {
        split: str(write_jsonl(directory / f"{split}.jsonl", split_rows))
        for split, split_rows in rows.items()
    }
    last_number = {"function": "regex", "regex_pattern": r"(-?\d[\d,]*)", "group_select": -1}
    max_new_tokens = trial.select_size(MAX_NEW_TOKENS, 8)
    task = {
        "task": TASK,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": files, "cache_dir": str(directory / "cache")},
        "test_split": "test",
        "fewshot_split": "train",
        "fewshot_config": {"sampler": "first_n"},
        "num_fewshot": shots,
        "output_type": "generate_until",
        "doc_to_text": "{{question}}",
        "doc_to_target": "{{answer}}",
        "generation_kwargs": {"until": STOP, "max_gen_toks": max_new_tokens, "do_sample": False},
        "filter_list": [{"name": "last", "filter": [last_number, {"function": "take_first"}]}],
        "metric_list": [{"metric": "exact_match", "regexes_to_ignore": [",", "(?s).*#### "]}],
    }
    (directory / "task.yaml").write_text(json.dumps(task))
    return count


def _measure_pluton(model: str, scale: int, trial: BenchmarkTrial) -> Metrics:
    count, output_path = _write_task(trial, scale), trial.directory / "samples.jsonl"
    cli_arguments = [
        "--data",
        trial.directory / "test.jsonl",
        "--shots-from",
        trial.directory / "train.jsonl",
    ]
    cli_arguments += [
        "--shots",
        trial.select_size(SHOTS, 1),
        "--max-new-tokens",
        trial.select_size(MAX_NEW_TOKENS, 8),
    ]
    cli_arguments += [f"--stop={text}" for text in STOP]
    metrics = trial.run_pluton(
        "eval", trial.get_model_path(model), "--env", "math", "--out", output_path, *cli_arguments
    )
    return metrics | {"work": count, "samples": str(output_path)}


def _measure_pluton_backend(model: str, trial: BenchmarkTrial) -> Metrics:
    count = _write_task(trial)
    cli_arguments = [
        "--env",
        "lm_eval",
        "--tasks",
        TASK,
        "--include",
        trial.directory,
        "--no-plain",
    ]
    return trial.run_pluton("eval", trial.get_model_path(model), *cli_arguments) | {"work": count}


def run_lm_eval(model: str, directory: str, dtype: str, batch: int) -> Metrics:
    import torch
    from lm_eval import evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    tasks = TaskManager(include_path=Path(directory), include_defaults=False).load([TASK])
    device = "cuda" if torch.cuda.is_available() else "cpu"
    backend = HFLM(model, device=device, dtype=dtype, batch_size=batch)
    chat = {"apply_chat_template": True, "fewshot_as_multiturn": True}
    samples = evaluate(backend, tasks, bootstrap_iters=0, **chat)["samples"][TASK]
    return {"prompts": [sample["arguments"][0][0] for sample in samples], "work": len(samples)}


def _measure_lm_eval(
    model: str, pluton_run: Run, trial: BenchmarkTrial, **setting: object
) -> Metrics:
    from pluton.model.handle import ModelHandle

    _write_task(trial)
    render = ModelHandle.open(trial.get_model_path(model)).chat.template.render
    chats = [
        row["messages"][:-1]
        for row in read_rows_file(trial.bench.require_metrics(pluton_run)["samples"])
    ]
    conversations = [
        tuple(Message(turn["role"], turn["content"]) for turn in chat) for chat in chats
    ]
    metrics = trial.call(
        run_lm_eval, model=trial.get_model_path(model), directory=trial.directory, **setting
    )
    if sorted(metrics.pop("prompts")) != sorted(
        render(Conversation(messages), True) for messages in conversations
    ):
        raise RuntimeError("lm-eval's prompts differ from Pluton's.")
    return metrics


def list_items() -> Iterator[Item]:
    setting = {"dtype": DTYPE, "batch": 8}
    sweep = build_grid(dtype=("bfloat16", "float32"), batch=(1, 2, 4, 8, 16, 32))
    title = "`pluton eval`, 8 GSM8K prompts with 8 examples"
    for model, pluton_seconds, peer_seconds in ((GRANITE, 14, 92), (SMOL, 9, 55)):
        name = f"eval{SUFFIX[model]}"
        pluton_run = Run(name, partial(_measure_pluton, model, 1), pluton_seconds)
        measure_peer = partial(_measure_lm_eval, model, pluton_run)
        peer = Run(f"{name}-lm-eval", measure_peer, peer_seconds, "lm-eval", setting, sweep)
        yield Item(name, title, "CLI", model, pluton_run, peer, "prompts")
    pluton_run = Run("eval-10x", partial(_measure_pluton, SMOL, 10), 24)
    yield Item(
        pluton_run.name,
        "The same on 80",
        "CLI",
        SMOL,
        pluton_run,
        None,
        "prompts",
        base_item_name="eval",
    )
    pluton_run = Run("eval-as-back-end", partial(_measure_pluton_backend, SMOL), 12)
    yield Item(
        pluton_run.name,
        f"{title}, `--env lm_eval`",
        "CLI",
        SMOL,
        pluton_run,
        peer,
        "prompts",
        is_extra=True,
    )
