"""The paged KV cache, its scheduler and speculation. test_gpu.py runs the checks on CUDA too."""

import asyncio
import random
from dataclasses import replace

import pytest
import torch

from pluton.core.errors import RunError, UserError
from pluton.core.messages import Conversation, Message
from pluton.core.policy import SamplingParams
from pluton.device import Device
from pluton.engine import graphs
from pluton.engine.config import EngineConfig, adapt_for_serving, choose_config, get_kv_shape
from pluton.engine.engine import Engine
from pluton.engine.request import EngineRequest
from pluton.engine.scheduler import Scheduler
from pluton.engine.speculation import NgramIndex, select_history
from pluton.kernels import paged, verification
from pluton.model import layers
from pluton.model.config import ModelConfig
from pluton.model.decoder import Decoder
from pluton.model.handle import ModelHandle
from pluton.model.lora.settings import LoraSettings
from pluton.model.presets import Architecture
from pluton.train.loss import nll_loss
from pluton.train.settings import TrainSettings
from pluton.train.trainer import Trainer
from tests.helpers.engine import (
    LARGE_POOL,
    PROMPT,
    assert_logprobs_match_reference,
    check_random_schedule,
    check_shared_weights,
    decode_as_letters,
    generate,
)
from tests.helpers.support import (
    load_hf_model,
    load_pluton_model,
    make_random_tree,
    write_tiny_model,
)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_scheduling_changes_no_token_and_leaks_no_block(tiny, seed, monkeypatch):
    check_random_schedule(load_pluton_model(tiny), load_hf_model(tiny), seed, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_reference_kernels_match_transformers(tiny, seed, monkeypatch):
    monkeypatch.setenv("PLUTON_KERNELS", "reference")
    monkeypatch.setattr(verification, "_results", {})
    check_random_schedule(
        load_pluton_model(tiny), load_hf_model(tiny), seed, monkeypatch, block_sizes=[16]
    )


@pytest.mark.parametrize("overlaps_steps", [False, True])
@pytest.mark.parametrize("prefix_cache_tokens", [0, 999])
def test_preemption_does_not_change_tokens(tiny, prefix_cache_tokens, overlaps_steps):
    rng, model = random.Random(0), load_pluton_model(tiny)
    prompts = [rng.choices(range(250), k=rng.randint(1, 30)) for _ in range(6)]
    requests = [(prompt, SamplingParams(60, seed=seed)) for seed, prompt in enumerate(prompts)]
    engine = Engine(
        model, decode_as_letters, EngineConfig(8, 200, prefix_cache_tokens, 7, block_size=4)
    )
    engine.overlaps_steps = overlaps_steps
    expected = generate(Engine(model, decode_as_letters), requests)
    assert [c.tokens for c in generate(engine, requests)] == [c.tokens for c in expected]
    assert engine.scheduler.preemption_count > 2


def test_request_larger_than_kv_cache_is_rejected_immediately(tiny, capsys):
    engine = Engine(
        load_pluton_model(tiny), decode_as_letters, EngineConfig(8, 104, 104, 99, block_size=4)
    )
    with pytest.raises(UserError, match=r"101 tokens can never fit the KV cache, which holds 100"):
        generate(engine, [([1] * 101, SamplingParams(5))])
    assert engine.step_count == 0
    for length in range(2, 40):  # a cached prefix with one token per block must be evictable
        generate(engine, [([1] * length, SamplingParams(1))])
    [completion] = generate(engine, [([1] * 97, SamplingParams(4000))])
    assert (len(completion.tokens), completion.stop) == (4, "length")
    assert "truncated at 100 tokens" in capsys.readouterr().err
    assert_logprobs_match_reference(load_hf_model(tiny), [1] * 97, completion)


def test_external_memory_pressure_fails_only_oversized_requests(tiny, monkeypatch):
    engine = Engine(load_pluton_model(tiny), decode_as_letters, LARGE_POOL)
    grow_storage, block_counts = engine.runner.grow_storage, iter([3])
    engine.scheduler.pool._grow = lambda: min(grow_storage(), next(block_counts, 0))

    async def run():
        calls = [engine.generate(prompt, SamplingParams(9)) for prompt in ([1] * 999, PROMPT)]
        return await asyncio.gather(*calls, return_exceptions=True)

    error, completion = asyncio.run(run())
    assert isinstance(error, RunError) and "Out of memory" in str(error)
    assert_logprobs_match_reference(load_hf_model(tiny), PROMPT, completion)
    block_counts = iter([99])  # the memory is free again
    assert len(generate(engine, [([1] * 999, SamplingParams(9))])[0].tokens) == 9


def test_partially_evicted_shared_prefix_is_read_at_new_length(tiny):
    engine = Engine(
        load_pluton_model(tiny), decode_as_letters, replace(LARGE_POOL, prefix_cache_tokens=128)
    )
    prompt = random.Random(0).choices(range(250), k=400)
    generate(engine, [(prompt, SamplingParams(1, seed=seed)) for seed in range(2)])
    requests = [([*prompt[:128], token, 3], SamplingParams(4)) for token in (251, 252)]
    for (prompt, _), completion in zip(requests, generate(engine, requests), strict=True):
        assert completion.cached_tokens == 128
        assert_logprobs_match_reference(load_hf_model(tiny), prompt, completion)


def test_non_finite_logits_fail_only_their_request(tiny):
    engine = Engine(load_pluton_model(tiny), decode_as_letters)

    async def run():
        calls = [
            engine.generate(PROMPT, SamplingParams(5, temperature)) for temperature in (1e-42, 1)
        ]
        return await asyncio.gather(*calls, return_exceptions=True)

    error, completion = asyncio.run(run())
    assert isinstance(error, RunError) and len(completion.tokens) == 5


def test_kv_cache_memory_is_freed_after_load_spike(tiny, monkeypatch):
    monkeypatch.setitem(paged._SLAB_BYTES, "cpu", 1)
    engine = Engine(
        load_pluton_model(tiny), decode_as_letters, replace(LARGE_POOL, prefix_cache_tokens=128)
    )
    generate(engine, [(PROMPT, SamplingParams(3))])
    assert len(engine.runner.storage.slabs) == 2
    generate(engine, [(PROMPT, SamplingParams(3, seed=seed)) for seed in range(30)])
    assert not engine.runner.storage.slabs


@pytest.mark.parametrize("kv_cache_tokens", [3300, 10**6], ids=["waiting", "prefilling"])
def test_long_prompt_does_not_block_short_prompt(tiny, kv_cache_tokens):
    config = adapt_for_serving(EngineConfig(8, kv_cache_tokens, 0, 256), 0)
    engine, order = Engine(load_pluton_model(tiny), decode_as_letters, config), []
    sizes = {"running": (400, 50), "huge": (3000, 1), "short": (20, 1)}
    requests = [
        ([index] * length, SamplingParams(count), lambda _, name=name: order.append(name))
        for index, (name, (length, count)) in enumerate(sizes.items())
    ]
    generate(engine, requests)
    assert order.index("short") < 10 < order.index("huge")


def test_full_block_pool_does_not_block_new_request_when_serving(tiny):
    engine = Engine(
        load_pluton_model(tiny),
        decode_as_letters,
        adapt_for_serving(EngineConfig(64, 1600, 0, 256, 16), 0),
    )

    async def run():
        calls = [engine.generate([1], SamplingParams(300, seed=seed)) for seed in range(16)]
        long_replies = asyncio.gather(*calls)
        while engine.scheduler.preemption_count < 3:
            await asyncio.sleep(0)
        first_step = engine.step_count
        completion = await engine.generate(PROMPT, SamplingParams(30))
        assert engine.step_count - first_step <= 30 + 17 and engine.scheduler.waiting
        assert_logprobs_match_reference(load_hf_model(tiny), PROMPT, completion)
        assert [len(reply.tokens) for reply in await long_replies] == [300] * 16

    asyncio.run(run())


def test_max_new_tokens_affects_neither_steps_nor_memory(tmp_path):
    model = load_pluton_model(write_tiny_model(tmp_path, max_position_embeddings=131072))

    def measure(max_new_tokens):
        engine = Engine(model, decode_as_letters, replace(LARGE_POOL, kv_cache_tokens=140_000))
        sampling = SamplingParams(max_new_tokens, stop_tokens=frozenset(range(8)))
        completions = generate(engine, [(PROMPT, replace(sampling, seed=s)) for s in range(32)])
        assert {completion.stop for completion in completions} == {"stop"}
        return engine.step_count, len(engine.runner.storage.slabs), completions

    assert measure(130_000) == measure(2048)


def simulate_scheduler(config, lengths, max_new_tokens, prompt_length=100):
    """Runs the scheduler without a model, on groups of 16. Yields it after each step."""
    scheduler, loop = Scheduler(config, lambda: 64), asyncio.new_event_loop()
    requests = {
        EngineRequest(
            [index // 16] * prompt_length,
            SamplingParams(max_new_tokens),
            None,
            loop.create_future(),
        ): length
        for index, length in enumerate(lengths)
    }
    scheduler.waiting += requests
    while scheduler:
        scheduler.admit()
        scheduler.schedule_prefill()
        while not all(scheduler.allocate_slots(r, 1) for r in scheduler.get_decodable()):
            scheduler.preempt_one()
        for request in scheduler.get_decodable():
            request.tokens.append(0)
            if len(request.tokens) == requests[request]:
                scheduler.remove(request)
        yield scheduler
    loop.close()


def test_at_least_90_percent_of_the_blocks_in_use_hold_tokens():
    rng, token_count, slot_count = random.Random(0), 0, 0
    lengths = [round(16 * 256 ** rng.random()) for _ in range(64)]
    for scheduler in simulate_scheduler(EngineConfig(64, 10**6, 0, 1024), lengths, 130_000):
        prompts = {request.leaf for request in scheduler.running}
        token_count += sum(len(r.tokens) for r in scheduler.running) + 99 * len(prompts)
        slot_count += (scheduler.pool.used_count - scheduler.cache.evictable_count) * 64
    assert token_count / slot_count > 0.95


def test_8b_model_runs_128_concurrent_requests_in_80_gb_at_64k_limit():
    hf_config = Architecture(preset="granite-4.2-8b").build_hf_config(100352)
    model = Decoder(ModelConfig.from_hf(hf_config), Device(torch.device("cuda"), torch.bfloat16))
    assert get_kv_shape(model).bytes_per_token == 160 * 2**10
    weight_bytes = 2 * sum(weight.numel() for weight in model.parameters())
    config = choose_config(model, 80 * 10**9 - weight_bytes)
    for scheduler in simulate_scheduler(config, [2001] * 128, 64_000, prompt_length=1000):
        assert not scheduler.waiting and not scheduler.preemption_count
        if len(scheduler.running[-1].tokens) == 1900:
            assert len(scheduler.running) == 128
        if len(scheduler.running[-1].tokens) == 2000:
            break


def test_full_pool_recomputes_few_tokens():
    rng, computed_count = random.Random(0), 0
    lengths = [rng.randint(500, 4000) for _ in range(48)]
    config, admitted = EngineConfig(64, 20_000, 20_000, 10**6), set()
    for scheduler in simulate_scheduler(config, lengths, 64_000):
        new_leaves = {request.leaf for request in scheduler.running} - admitted
        computed_count += sum(len(leaf.tokens) for leaf in new_leaves)
        admitted |= new_leaves
    assert scheduler.preemption_count and computed_count < sum(lengths)


def count_steps(model, requests, history=(), **options):
    engine = Engine(model, decode_as_letters, **options)
    if history:
        engine.drafter.reset(history)
    completions = generate(engine, requests)
    return engine.step_count, [completion.tokens for completion in completions]


def test_drafts_come_from_earlier_steps_and_from_siblings(tiny):
    model, request = load_pluton_model(tiny), (PROMPT, SamplingParams(200, seed=1))
    plain_count, [tokens] = count_steps(model, [request], speculation=False)
    step_count, speculated = count_steps(model, [request], history=[[3, 4], tokens])
    assert speculated == [tokens] and step_count < plain_count / 4
    config = replace(LARGE_POOL, max_rows=1)
    step_count, speculated = count_steps(model, [request] * 2, config=config)
    assert speculated == [tokens] * 2 and step_count < 1.25 * plain_count


@pytest.mark.slow
def test_drafts_come_from_the_prompt(smol):
    code = "def mean(values):\n    total = 0\n    for value in values:\n        total += value\n"
    renderer, model = ModelHandle.open(smol).chat, load_pluton_model(smol)
    prompt = renderer.encode_prompt(Conversation((Message("user", f"Repeat this code:\n{code}"),)))
    request = [*prompt, *renderer.tokenizer.encode("def mean(")], SamplingParams(20, 0)
    step_count, tokens = count_steps(model, [request])
    assert (20, tokens) == count_steps(model, [request], speculation=False) and step_count <= 10


def test_speculation_stops_where_drafts_are_rejected(tiny, monkeypatch):
    """With two likely tokens, every n-gram has occurred before, and half the predictions fail."""
    engine, row_counts = Engine(load_pluton_model(tiny), decode_as_letters), []
    engine.drafter.cost = engine.drafter.cost._replace(per_token=2)
    monkeypatch.setattr(graphs, "_MAX_CPU_GRAPH_ROWS", 0)
    head, logits = engine.weights.head, torch.full([259], -99.0).index_fill(0, torch.arange(2), 0)
    monkeypatch.setattr(
        head, "forward", lambda x: row_counts.append(len(x)) or logits.expand(len(x), -1)
    )
    generate(engine, [(PROMPT, SamplingParams(600))])
    assert max(row_counts[:100]) > 1 and sum(row_counts[-300:]) < 330


@pytest.mark.parametrize("seed", range(4))
def test_ngram_index_finds_last_occurrence(seed):
    rng, tokens = random.Random(seed), []
    index = NgramIndex(tokens)
    for _ in range(60):
        tokens += rng.choices(range(2), k=rng.randint(0, 4))
        ngram = rng.choices(range(2), k=rng.choice([2, 3, 6]))
        ends = [n for n in range(len(ngram), len(tokens)) if tokens[n - len(ngram) : n] == ngram]
        assert index.find(tuple(ngram)) == max(ends, default=None)


def test_draft_history_is_bounded_and_covers_each_group():
    history = select_history([[[1] * 6000] * 4, [[2] * 6000], [[3] * 6000] * 2])
    assert [(reply[0], len(reply)) for reply in history] == [(1, 6000), (2, 6000), (3, 4384)]


def test_on_policy_sampler_shares_trainer_weights(tiny):
    check_shared_weights(load_pluton_model(tiny), 0)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("variant", ["plain", "int8", "lora", "unpacked"])
def test_cpu_graph_is_bit_identical_to_eager_steps(tiny, precision, variant, monkeypatch):
    model = load_pluton_model(tiny, precision)
    if variant == "lora":
        model = ModelHandle.open(tiny, "granite").load_with_lora(model.device, LoraSettings(rank=4))
        Trainer(model, TrainSettings()).step(make_random_tree(random.Random(0)), nll_loss, 0.01)
    if variant == "unpacked":
        monkeypatch.setattr(layers, "pack_for_decoding", lambda weight, int8: weight)
    requests = [(PROMPT * 3, SamplingParams(30 * seed, seed / 3, seed=seed)) for seed in (1, 2, 3)]
    engine = Engine(model, decode_as_letters, int8=variant == "int8")
    replayed = generate(engine, requests)
    assert engine.runner.graphs.capture_count >= 3
    monkeypatch.setattr(graphs, "_MAX_CPU_GRAPH_ROWS", 0)
    assert replayed == generate(Engine(model, decode_as_letters, int8=variant == "int8"), requests)
