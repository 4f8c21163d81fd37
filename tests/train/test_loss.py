"""A loss defined outside the package trains with extras, pairs and the reference model."""

import random

import pytest
import torch
from torch.nn import functional

from pluton.core.samples import Sample
from pluton.train.loss import Loss
from pluton.train.packing import build_dummy_pack, pack_samples
from pluton.train.settings import TrainSettings
from pluton.train.trainer import Trainer
from tests.helpers.support import (
    compute_gradient_error,
    compute_hf_logprobs,
    load_hf_model,
    load_pluton_model,
)

CPU = torch.device("cpu")
PAIR_COUNT = 5


class WeightedDpoLoss(Loss):
    """DPO, with each token's log-ratio multiplied by the extra `weight`."""

    samples_per_unit, needs_reference = 2, True

    def __call__(self, logprobs_N, pack, reference_N):
        log_ratios_N = (logprobs_N - reference_N) * pack.extras["weight"]
        sample_indices, rows_N = pack.sample_N.unique(return_inverse=True)
        sums = log_ratios_N.new_zeros(len(sample_indices)).index_add(0, rows_N, log_ratios_N)
        chosen, rejected = sums.view(-1, 2).unbind(1)
        return functional.softplus(rejected - chosen), {"pairs": len(chosen)}


def build_pairs():
    rng, samples = random.Random(0), []
    for _ in range(PAIR_COUNT):
        prompt = rng.choices(range(250), k=rng.randint(1, 12))
        for reply_length in rng.sample(range(1, 9), 2):
            tokens = prompt + rng.choices(range(250), k=reply_length)
            mask = [0] * len(prompt) + [1] * reply_length
            samples.append(Sample(tokens, mask, {"weight": [rng.random() for _ in tokens]}))
    return samples


@pytest.mark.parametrize("micro_batch_tokens", [1, 40, None])
def test_custom_pair_loss_matches_transformers_and_decreases(tiny, micro_batch_tokens):
    samples, loss = build_pairs(), WeightedDpoLoss()
    hf_model, hf_reference = load_hf_model(tiny), load_hf_model(tiny).requires_grad_(False)
    trainer = Trainer(load_pluton_model(tiny), TrainSettings(micro_batch_tokens=micro_batch_tokens))
    trainer.freeze_reference()
    for weight in (*trainer.model.parameters(), *hf_model.parameters()):
        weight.data.mul_(1.03)

    def sum_log_ratios(sample):
        policy, reference = (
            compute_hf_logprobs(m, sample.tokens) for m in (hf_model, hf_reference)
        )
        weights = torch.tensor(sample.extras["weight"]) * torch.tensor(sample.mask)
        return (policy - reference) @ weights[1:]

    sums = torch.stack([sum_log_ratios(sample) for sample in samples])
    expected = -functional.logsigmoid(sums[::2] - sums[1::2]).mean()
    expected.backward()
    result = trainer.backward(samples, loss, PAIR_COUNT)
    assert result.loss == pytest.approx(expected.item(), abs=1e-5)
    assert result.metric_sums["pairs"] == PAIR_COUNT
    assert compute_gradient_error(trainer.model, hf_model) < 1e-4

    losses = [trainer.step(samples, loss, 1e-3, PAIR_COUNT).loss for _ in range(3)]
    assert losses[2] < losses[1] < losses[0]


def test_extras_keep_their_dtype_and_trailing_shape_in_real_and_dummy_packs():
    sample = Sample([7, 8, 9], [0, 0, 1], {"top_ids": [[0, 0], [1, 2], [3, 4]], "scale": 0.5})
    [pack] = pack_samples([sample], 99, CPU)
    assert {name: values.tolist() for name, values in pack.extras.items()} == {
        "top_ids": [[3, 4]],
        "scale": [0.5],
    }
    for extras in (pack.extras, build_dummy_pack(sample, 1, CPU).extras):
        assert (extras["top_ids"].dtype, extras["top_ids"].shape) == (torch.long, (1, 2))
        assert (extras["scale"].dtype, extras["scale"].shape) == (torch.float32, (1,))
