"""Times greedy generation against transformers' `generate`, and sampling with an adapter."""

import asyncio
from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.common import workloads
from benchmarks.common.processes import Metrics, time_call
from benchmarks.cpu.items.fine_tuning import LORA
from benchmarks.cpu.machine import DTYPE, count_forward_flops
from benchmarks.cpu.runner import GRANITE, SMOL, SUFFIX, BenchmarkTrial, Item, Run, build_grid

_GROUP_SIZE = 16


def time_pluton(model: str, questions: list[str], max_new_tokens: int) -> Metrics:
    import pluton
    from pluton.model.handle import ModelHandle

    session = pluton.ChatSession(model, max_new_tokens=max_new_tokens)
    handle, empty_conversation = ModelHandle.open(model), session.conversation

    def generate_reply(question: str) -> int:
        session.conversation = empty_conversation
        message = session.say(question)
        return len(handle.chat.tokenizer.encode(message.content)) + (not message.cut_off)

    generate_reply("Hi")
    seconds, tokens = time_call(lambda: sum(map(generate_reply, questions)))
    flops = count_forward_flops(handle.config, tokens, tokens)
    return {"seconds": seconds, "work": tokens, "flops": flops}


def time_transformers(
    model: str, questions: list[str], max_new_tokens: int, dtype: str, cache: str
) -> Metrics:
    from transformers import AutoTokenizer

    from benchmarks.cpu.peers.hf_transformers import load_hf_model

    peer, tokenizer = load_hf_model(model, dtype), AutoTokenizer.from_pretrained(model)

    def generate_reply(question: str, max_new_tokens: int) -> int:
        chat = [workloads.build_message("user", question)]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        options = {
            "max_new_tokens": max_new_tokens,
            "do_sample": False,
            "cache_implementation": cache,
        }
        tokens = peer.generate(**inputs.to(peer.device), **options)
        return tokens.shape[1] - inputs["input_ids"].shape[1]

    generate_reply("Hi", 4)
    seconds, tokens = time_call(
        lambda: sum(generate_reply(question, max_new_tokens) for question in questions)
    )
    return {"seconds": seconds, "work": tokens}


def _measure_chat(
    function: Callable[..., Metrics], model: str, trial: BenchmarkTrial, **setting: str
) -> Metrics:
    rows = workloads.build_prompts(trial.options.offset, trial.scale_count(2, 1), 0)
    inputs = {"questions": [row["prompt"][-1]["content"] for row in rows]}
    return trial.call(
        function,
        model=trial.get_model_path(model),
        max_new_tokens=trial.select_size(48, 4),
        **inputs,
        **setting,
    )


def sample_group(model: str, max_new_tokens: int, is_adapted: bool) -> Metrics:
    from pluton.core.policy import SamplingParams
    from pluton.distributed.hardware import Hardware
    from pluton.engine.engine import Engine
    from pluton.model.handle import ModelHandle
    from pluton.model.lora.settings import LoraSettings

    handle, device = ModelHandle.open(model), Hardware().select_device()
    decoder = (
        handle.load_with_lora(device, LoraSettings(**LORA)) if is_adapted else handle.load(device)
    )
    engine = Engine(decoder, str)

    async def generate_group() -> None:
        all_params = [SamplingParams(max_new_tokens, 1.0, seed=seed) for seed in range(_GROUP_SIZE)]
        await asyncio.gather(*(engine.generate(range(100, 164), params) for params in all_params))

    seconds = min(time_call(lambda: asyncio.run(generate_group()))[0] for _ in range(3))
    return {"seconds": seconds, "work": _GROUP_SIZE * max_new_tokens}


def _measure_group(is_adapted: bool, trial: BenchmarkTrial) -> Metrics:
    sizes = {"max_new_tokens": trial.select_size(32, 4), "is_adapted": is_adapted}
    return trial.call(sample_group, model=trial.get_model_path(SMOL), **sizes)


def list_items() -> Iterator[Item]:
    setting = {"dtype": DTYPE, "cache": "dynamic"}
    sweep = build_grid(dtype=("bfloat16", "float32"), cache=("dynamic", "static"))
    for model, pluton_seconds, peer_seconds in ((SMOL, 6, 11), (GRANITE, 10, 16)):
        name, measure_peer = (
            f"generate{SUFFIX[model]}",
            partial(_measure_chat, time_transformers, model),
        )
        pluton_run = Run(name, partial(_measure_chat, time_pluton, model), pluton_seconds)
        peer = Run(
            f"{name}-hf", measure_peer, peer_seconds, "transformers' `generate`", setting, sweep
        )
        yield Item(name, "`ChatSession.say`", "Python", model, pluton_run, peer, "tokens")
    pluton_run = Run("sample-lora", partial(_measure_group, True), 9)
    peer = Run("sample-merged", partial(_measure_group, False), 8, "Pluton, merged")
    title = "Sampling 16 replies from an adapter, as in RL"
    yield Item(pluton_run.name, title, "Python", SMOL, pluton_run, peer, "tokens", is_extra=True)
