"""Evals of FP8 and FP4 exports round activations as transformers does."""

import asyncio
import math

import pytest
import torch
import transformers

import pluton
from pluton.api.export import export_model
from pluton.core.policy import SamplingParams
from pluton.device import choose_device
from pluton.engine.builder import build_engine, build_eval_engine
from pluton.model.handle import ModelHandle
from tests.helpers.support import TINY_EOS_TOKEN, compute_hf_logprobs, write_rows

PROMPT = list(range(40, 60))


@pytest.mark.slow
@pytest.mark.parametrize("format_name", ["fp8", "nvfp4", "mxfp4"])
def test_generation_and_likelihoods_match_transformers(tiny, tmp_path, format_name):
    pytest.importorskip("llmcompressor")
    rows = [{"prompt": f"Say {n}.", "response": f"The number is {n}."} for n in range(20)]
    data, export = write_rows(tmp_path / "chats.jsonl", rows), tmp_path / "export"
    options = {"check_tokens": 16, "calibration_samples": 2, "max_length": 64, "device": "cpu"}
    export_model(tiny, format_name, export, data, **options)
    reference = transformers.AutoModelForCausalLM.from_pretrained(export)
    compute_hf_logprobs(reference, PROMPT)  # decompresses the weights
    reference = torch.nn.Module.float(reference).requires_grad_(False)

    model, device = ModelHandle.open(export), choose_device("cpu", "fp32")
    engine = build_eval_engine(model, device, False)
    completion = asyncio.run(engine.generate(PROMPT, SamplingParams(12)))
    expected = compute_hf_logprobs(reference, PROMPT + completion.tokens)[len(PROMPT) - 1 :]
    torch.testing.assert_close(torch.tensor(completion.logprobs), expected, atol=1e-3, rtol=0)
    pairs = [(PROMPT, completion.tokens)]
    [(_, rounded, _)] = engine.compute_likelihoods(pairs)
    [(_, unrounded, _)] = build_engine(model, device).compute_likelihoods(pairs)
    assert rounded == pytest.approx(float(expected.sum()), abs=1e-2)
    assert unrounded != pytest.approx(rounded, abs=1e-2)

    text = "Some held-out text."
    texts = write_rows(tmp_path / "texts.jsonl", [{"text": text}])
    score = pluton.evaluate(export, "perplexity", data=texts, precision="fp32")
    logprobs = compute_hf_logprobs(reference, [TINY_EOS_TOKEN, *model.chat.tokenizer.encode(text)])
    assert score.score == pytest.approx(math.exp(-logprobs.mean()), rel=1e-4)
