"""Compares the local judge, which reads logprobs, with the same model generating its scores.

Both are timed with the model loaded and with empty caches.
"""

import asyncio
import os
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

from benchmarks.common import workloads
from benchmarks.common.processes import Metrics, time_call
from benchmarks.cpu.machine import DTYPE
from benchmarks.cpu.runner import GRANITE, BenchmarkTrial, Item, Run, build_grid

CHAT_COUNT = 16
MAX_NEW_TOKENS = 100  # the nine scores take about 60


def _load_judge_and_chats(model: str, rows: list[workloads.Row]) -> tuple[Any, list[Any]]:
    from pluton.data.formats.conversations import parse_chat_row
    from pluton.distributed.hardware import Hardware
    from pluton.judge.builder import build_local_judge

    return build_local_judge(model, Hardware()), list(map(parse_chat_row, rows))


def time_pluton(model: str, rows: list[workloads.Row]) -> Metrics:
    from pluton.core.policy import SamplingParams
    from pluton.judge.ensemble import JudgeEnsemble
    from pluton.judge.settings import JudgeSettings

    judge, chats = _load_judge_and_chats(model, rows)
    asyncio.run(judge.get_policy().generate(list(range(100)), SamplingParams(2)))
    with closing(JudgeEnsemble([judge], JudgeSettings(), None)) as ensemble:
        seconds, judgments = time_call(lambda: ensemble.judge_chats(chats, lambda _: None))
    return {"seconds": seconds, "work": sum(bool(judgment.score) for judgment in judgments)}


def time_transformers(
    model: str, rows: list[workloads.Row], dtype: str, batch: int, rubric_cached: bool
) -> Metrics:
    import torch

    from benchmarks.cpu.peers.hf_transformers import load_hf_model
    from pluton.judge.rubric import build_quality_prompt

    (judge, chats), peer = _load_judge_and_chats(model, rows), load_hf_model(model, dtype)
    tensor = partial(torch.tensor, device=peer.device)

    def rate_batch(rubric: list[int], suffixes: list[list[int]]) -> None:
        padded = [([0] * (len(suffixes[-1]) - len(suffix)), suffix) for suffix in suffixes]
        cache = None
        if rubric:
            cache = peer(tensor([rubric]), logits_to_keep=1).past_key_values
            cache.batch_repeat_interleave(len(suffixes))
        peer.generate(
            tensor([rubric + padding + suffix for padding, suffix in padded]),
            attention_mask=tensor(
                [[1] * len(rubric) + padding + [1] * len(r) for padding, r in padded]
            ),
            past_key_values=cache,
            max_new_tokens=MAX_NEW_TOKENS,
            do_sample=False,
        )

    @torch.inference_mode()
    def rate_all_chats() -> None:
        prompts = sorted(
            (judge.tokenize_prompt(build_quality_prompt(chat)) for chat in chats), key=len
        )
        rubric = os.path.commonprefix(prompts) if rubric_cached else []  # noqa: RUF071
        for start in range(0, len(prompts), batch):
            rate_batch(rubric, [prompt[len(rubric) :] for prompt in prompts[start : start + batch]])

    peer.generate(tensor([range(100)]), max_new_tokens=2, do_sample=False)
    return {"seconds": time_call(rate_all_chats)[0], "work": len(chats)}


def _measure_judge(
    function: Callable[..., Metrics], trial: BenchmarkTrial, **setting: object
) -> Metrics:
    rows = workloads.build_short_chats(
        trial.options.offset, max(2, trial.scale_count(CHAT_COUNT, 2))
    )
    return trial.call(function, model=trial.get_model_path(GRANITE), rows=rows, **setting)


def list_items() -> Iterator[Item]:
    setting = {"dtype": DTYPE, "batch": 32, "rubric_cached": True}
    sweep = build_grid(dtype=("bfloat16", "float32"), batch=(8, 32), rubric_cached=(True, False))
    pluton_run, peer_label = (
        Run("judge-granite", partial(_measure_judge, time_pluton), 11),
        "transformers, generating",
    )
    peer = Run(
        "judge-granite-hf",
        partial(_measure_judge, time_transformers),
        32,
        peer_label,
        setting,
        sweep,
    )
    yield Item(
        pluton_run.name, "A local judge's nine scores", "Python", GRANITE, pluton_run, peer, "chats"
    )
