"""Compares the backward pass on multi-turn episodes with one pass per turn.

A group is four episodes of eight turns on one prompt of 500 tokens. A turn is a reply of 60 tokens
and a tool result of 40. If the template drops reasoning, 40 reply tokens leave the history.
"""

import random
from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.common.processes import Metrics, time_call
from benchmarks.cpu.machine import DTYPE, count_forward_flops
from benchmarks.cpu.runner import SMOL, BenchmarkTrial, Item, Run
from pluton.core.samples import Turn, build_samples_from_turns

EPISODE_COUNT, TURN_COUNT, PROMPT_TOKENS, REPLY_TOKENS, TOOL_RESULT_TOKENS, REASONING_TOKENS = (
    4,
    8,
    500,
    60,
    40,
    40,
)


def build_episodes(episodes: int, turns: int, drops_reasoning: bool, seed: int) -> list[list[Turn]]:
    rng = random.Random(seed)

    def sample_tokens(count: int) -> list[int]:
        return rng.choices(range(100, 256), k=count)

    all_episodes, prompt = [], sample_tokens(PROMPT_TOKENS)
    for _ in range(episodes):
        history, episode_turns = prompt, []
        for _ in range(turns):
            episode_turns.append((history, reply := sample_tokens(REPLY_TOKENS), None))
            history = (
                history
                + reply[REASONING_TOKENS * drops_reasoning :]
                + sample_tokens(TOOL_RESULT_TOKENS)
            )
        all_episodes.append(episode_turns)
    return all_episodes


def time_pluton(model: str, turns: int, drops_reasoning: bool) -> Metrics:
    from pluton.distributed.hardware import Hardware
    from pluton.model.handle import ModelHandle
    from pluton.train.loss import nll_loss
    from pluton.train.settings import TrainSettings
    from pluton.train.trainer import Trainer

    trainer = Trainer(ModelHandle.open(model).load(Hardware().select_device()), TrainSettings())
    trainer.backward(build_samples_from_turns(build_episodes(1, 1, False, 0)[0]), nll_loss)
    samples = [
        s
        for episode_turns in build_episodes(EPISODE_COUNT, turns, drops_reasoning, 1)
        for s in build_samples_from_turns(episode_turns)
    ]
    seconds, result = time_call(lambda: trainer.backward(samples, nll_loss))
    flops = 3 * count_forward_flops(
        trainer.model.config, result.computed_tokens, result.trained_tokens
    )
    return {"seconds": seconds, "work": EPISODE_COUNT, "flops": flops}


def time_transformers(model: str, turns: int, drops_reasoning: bool, dtype: str) -> Metrics:
    """Times one episode, as transformers shares no prefixes and all episodes have equal shapes."""
    import torch

    from benchmarks.cpu.peers.hf_transformers import load_hf_model

    peer = load_hf_model(model, dtype)

    def backpropagate_episode(episode: list[Turn]) -> None:
        for prompt, reply, _ in episode:
            tokens = torch.tensor([[*prompt, *reply[:-1]]], device=peer.device)
            logits = peer(tokens, logits_to_keep=len(reply), use_cache=False).logits[0].float()
            torch.nn.functional.cross_entropy(logits, tokens.new_tensor(reply)).backward()

    backpropagate_episode(build_episodes(1, 1, False, 0)[0])
    return {
        "seconds": time_call(
            partial(backpropagate_episode, build_episodes(1, turns, drops_reasoning, 1)[0])
        )[0]
    }


def _measure_backward(
    function: Callable[..., Metrics], drops_reasoning: bool, trial: BenchmarkTrial, **setting: str
) -> Metrics:
    sizes = {"turns": trial.select_size(TURN_COUNT, 2), "drops_reasoning": drops_reasoning}
    return trial.call(function, model=trial.get_model_path(SMOL), **sizes, **setting)


def list_items() -> Iterator[Item]:
    for drops_reasoning, name in enumerate(["turns-training", "turns-training-forgetting"]):
        title = f"Gradient of 8-turn episodes{', reasoning dropped' * drops_reasoning}, an episode"
        pluton_run = Run(name, partial(_measure_backward, time_pluton, drops_reasoning), 15)
        label, measure_peer = (
            "transformers, a pass for each turn",
            partial(_measure_backward, time_transformers),
        )
        sweep = [{"dtype": "bfloat16"}, {"dtype": "float32"}]
        peer = Run(
            f"{name}-hf", partial(measure_peer, drops_reasoning), 35, label, {"dtype": DTYPE}, sweep
        )
        yield Item(name, title, "Python", SMOL, pluton_run, peer, is_extra=True)
