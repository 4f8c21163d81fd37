"""Logit biases, penalties, grammar masks and top log-probs.

B rows, V vocabulary, C candidates. The logits have already been divided by the temperature.
"""

from collections.abc import Sequence
from itertools import accumulate
from math import exp, inf

import torch
from torch import Tensor

from pluton.core.errors import UserError
from pluton.core.policy import TopLogprobs
from pluton.engine.request import EngineRequest

_FULL_MASS = 1 - 1e-4


def apply_logits_processors(logits_BV: Tensor, requests: Sequence[EngineRequest]) -> Tensor:
    for row, request in enumerate(requests):
        if not request.has_logits_processor:
            continue
        sampling, logits_BV = request.sampling, logits_BV.float()
        if sampling.repetition_penalty != 1:
            _apply_repetition_penalty(logits_BV[row], request)
        biases = dict(sampling.logit_bias)
        for token, count in request.token_counts.items():
            penalty = sampling.presence_penalty + count * sampling.frequency_penalty
            biases[token] = biases.get(token, 0.0) - penalty
        if biases:
            amounts = logits_BV.new_tensor(list(biases.values())) / (sampling.temperature or 1)
            logits_BV[row, list(biases)] += amounts
        if sampling.grammar_matcher:
            _apply_grammar_mask(logits_BV[row], request)
    return logits_BV


def _apply_repetition_penalty(logits_V: Tensor, request: EngineRequest) -> None:
    output_tokens = torch.tensor(list(request.token_counts), dtype=torch.long)
    tokens_C = torch.cat([request.distinct_prompt_tokens, output_tokens]).to(logits_V.device)
    logits_C, penalty = logits_V[tokens_C], request.sampling.repetition_penalty
    logits_V[tokens_C] = torch.where(logits_C > 0, logits_C / penalty, logits_C * penalty)


def _apply_grammar_mask(logits_V: Tensor, request: EngineRequest) -> None:
    assert request.sampling.grammar_matcher
    try:
        allowed = request.sampling.grammar_matcher.get_token_mask(request.tokens)
    except UserError as error:  # which must not end the other requests
        if not request.future.done():
            request.future.set_exception(error)
        return
    is_banned = torch.frombuffer(bytearray(allowed), dtype=torch.uint8)[: len(logits_V)] == 0
    logits_V[: len(is_banned)].masked_fill_(is_banned.to(logits_V.device), -inf)
    logits_V[len(is_banned) :] = -inf


def compute_top_logprobs(
    logits_BV: Tensor, requests: Sequence[EngineRequest], tokens_B: Tensor, logprobs_B: Tensor
) -> dict[int, TopLogprobs]:
    """Returns, by row, the likeliest tokens of the distribution that was sampled."""
    rows = [row for row, request in enumerate(requests) if request.sampling.top_logprobs]
    if not rows:
        return {}
    max_count = min(max(request.sampling.top_logprobs for request in requests), logits_BV.shape[1])
    logits_BV = logits_BV[rows].float()
    top_logits, top_tokens = logits_BV.topk(max_count)
    shifts_B1 = logprobs_B[rows, None] - logits_BV.gather(1, tokens_B[rows, None])
    top_logprobs = (top_logits + shifts_B1).clamp(max=0)
    result = {}
    for row, tokens, logprobs in zip(rows, top_tokens.tolist(), top_logprobs.tolist(), strict=True):
        sampling = requests[row].sampling
        is_truncated = sampling.temperature and (sampling.top_k or sampling.top_p < 1)
        masses = accumulate(map(exp, logprobs[: sampling.top_logprobs - 1]), initial=0.0)
        result[row] = [
            (token, logprob)
            for token, logprob, mass in zip(tokens, logprobs, masses, strict=False)
            if logprob > -inf and not (is_truncated and mass > _FULL_MASS)
        ]
    return result


def score_candidates(
    states_BD: Tensor, logits_BV: Tensor, requests: Sequence[EngineRequest], head_VD: Tensor
) -> None:
    """Recomputes the candidates' logits in fp32: bf16 would round the odds between them by 10%."""
    rows = [row for row, request in enumerate(requests) if request.candidates]
    tokens = sorted({token for row in rows for token in requests[row].candidates})
    exact_BC = states_BD[rows] @ head_VD[tokens].float().T
    logits_BV = logits_BV[rows].float()
    logits_BV[:, tokens] = exact_BC
    logprobs_BC = exact_BC - logits_BV.logsumexp(-1, keepdim=True)
    for row, logprobs in zip(rows, logprobs_BC.tolist(), strict=True):
        by_token = dict(zip(tokens, logprobs, strict=True))
        requests[row].candidate_logprobs = [by_token[token] for token in requests[row].candidates]
