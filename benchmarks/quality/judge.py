"""Measures the local judge's agreement with human labels, from logprobs and from generation.

PLUTON_DATA=DIR python -m benchmarks.quality.judge [--model M]
"""

import argparse
from contextlib import closing

from benchmarks.common.workloads import get_public_path
from benchmarks.cpu.items.judging import MAX_NEW_TOKENS
from benchmarks.cpu.runner import GRANITE
from pluton.core.policy import SamplingParams
from pluton.curation.calibration import calibrate_judges
from pluton.curation.labeled_rows import CalibrationSettings, read_labeled_rows
from pluton.distributed.hardware import Hardware
from pluton.judge.builder import build_local_judge
from pluton.judge.ensemble import JudgeEnsemble
from pluton.judge.replies import parse_ratings
from pluton.judge.rubric import JudgePrompt, Ratings, UnjudgeableSampleError, UnscoredError
from pluton.model.handle import ModelHandle

LABELED_ROW_COUNT = 150


class GeneratingJudge:
    """Generates its scores greedily. It uses Pluton's engine only for speed."""

    def __init__(self, name: str) -> None:
        self._local, self._chat = build_local_judge(name, Hardware()), ModelHandle.open(name).chat
        self.name, self.identity, self.max_concurrency = name, "generating", 64

    async def rate_prompt(self, prompt: JudgePrompt) -> Ratings:
        sampling = SamplingParams(MAX_NEW_TOKENS, 0, stop_tokens=frozenset(self._chat.stop_tokens))
        reply = await self._local.get_policy().generate(
            self._local.tokenize_prompt(prompt), sampling
        )
        try:
            return parse_ratings(self._chat.tokenizer.decode(reply.tokens))
        except UnscoredError as error:
            raise UnjudgeableSampleError(
                str(error)
            ) from None  # continues after any number of failures

    async def close(self) -> None:
        await self._local.close()


def measure_agreement(name: str) -> None:
    settings = CalibrationSettings(data=get_public_path("judge/llmbar_*"), limit=LABELED_ROW_COUNT)
    rows = read_labeled_rows(settings)
    for method, judge in (
        ("reading", build_local_judge(name, Hardware())),
        ("generating", GeneratingJudge(name)),
    ):
        with closing(JudgeEnsemble([judge], settings, None)) as ensemble:
            print(f"# {method}\n{calibrate_judges(rows, ensemble)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GRANITE)
    measure_agreement(parser.parse_args().model)
