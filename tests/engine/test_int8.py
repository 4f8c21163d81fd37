"""Sampling and serving with int8 weights."""

import math

import openai
import pytest
import torch

import pluton
from pluton.core.errors import UserError
from pluton.core.policy import SamplingParams
from pluton.device import choose_device
from pluton.engine.builder import build_engine
from pluton.engine.engine import Engine
from pluton.model.handle import ModelHandle
from pluton.model.matmul import pack_for_decoding
from tests.helpers.engine import PROMPT, decode_as_letters, generate
from tests.helpers.support import compute_hf_logits, load_hf_model, read_rows

INT8 = ["precision=fp32", "stages.rl.int8_sampler=true"]


def compute_logprob_gap(reference, prompt, tokens, logprobs):
    with torch.no_grad():
        expected = compute_hf_logits(reference, prompt + tokens)[len(prompt) - 1 : -1].log_softmax(
            -1
        )
    return float((expected[range(len(tokens)), tokens] - torch.tensor(logprobs)).abs().mean())


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_int8_published_model_is_close_to_transformers(smol, precision):
    model = ModelHandle.open(smol)
    prompt = model.chat.tokenizer.encode("The capital of France is")
    engine = build_engine(model, choose_device("cpu", precision), int8=True)
    [reply] = generate(engine, [(prompt, SamplingParams(32, seed=0))])
    assert (
        1e-3 < compute_logprob_gap(load_hf_model(smol), prompt, reply.tokens, reply.logprobs) < 0.1
    )


def test_updated_weights_are_quantized_like_initial_weights(tiny):
    model, requests = ModelHandle.open(tiny), [(PROMPT, SamplingParams(16, seed=0))]
    device = choose_device("cpu", "fp32")
    updated_engine = Engine(model.load(device), decode_as_letters, int8=True)
    updated_engine.load_weights(model.load(device), 0)
    [updated], [served] = (
        generate(e, requests) for e in (updated_engine, build_engine(model, device, int8=True))
    )
    assert updated.logprobs == served.logprobs
    assert (
        1e-4
        < compute_logprob_gap(load_hf_model(tiny), PROMPT, updated.tokens, updated.logprobs)
        < 0.1
    )


@pytest.mark.filterwarnings("ignore:deprecated")  # the openai client's warning for /completions
def test_server_quantizes_only_with_int8_option(tiny):
    def measure_gap(**options):
        with pluton.Server(tiny, port=0, precision="fp32", **options) as server:
            client = openai.OpenAI(base_url=server.url, api_key="none")
            reply = client.completions.create(
                model="any", prompt=PROMPT, max_tokens=16, seed=0, logprobs=0,
                extra_body={"return_token_ids": True},
            ).choices[0]  # fmt: skip
        return compute_logprob_gap(
            load_hf_model(tiny), PROMPT, reply.token_ids, reply.logprobs.token_logprobs
        )

    assert measure_gap() < 1e-4 < measure_gap(int8=True) < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], ["stages.rl.lora=true"]], ids=["all-weights", "lora"])
def test_rl_corrects_int8_gap_with_importance_weights(recipe, tmp_path, more):
    pluton.run(recipe, tmp_path / "out", [*INT8, *more])
    for step in read_rows(tmp_path / "out/rl/metrics.jsonl"):
        assert 1e-4 < step["logprob_gap"] < 0.1
        assert step["capped"] == 0
        assert math.isfinite(step["grad_norm"])


def test_int8_sampler_rejects_gpu_and_vllm(recipe, tmp_path):
    [problem] = pluton.plan(recipe, tmp_path / "out", INT8, gpus="H100").problems
    assert "`int8_sampler` is for CPUs" in problem
    with pytest.raises(UserError, match="int8_sampler"):
        pluton.run(recipe, tmp_path / "out", [*INT8, "cluster.vllm=http://127.0.0.1:9"])


@pytest.mark.parametrize("inexact_row", [None, 0, 5])
def test_fp32_weights_are_packed_in_bf16_only_if_that_is_exact(inexact_row):
    weight = torch.randn(6, 8).bfloat16().float()
    if inexact_row is not None:
        weight[inexact_row, 3] = 1 + 2**-20
    matrix = pack_for_decoding(weight)
    assert (matrix._tensors[0].dtype == torch.bfloat16) == (inexact_row is None)
    assert torch.equal(matrix.linear(torch.eye(8)), weight.T)
