"""Checks that multi-turn RL learns in the `search` environment, and measures its index's recall.

python -m benchmarks.quality.search learn     held-out success before and after RL, from a new model
python -m benchmarks.quality.search hotpot    how often HotpotQA's supporting passages are found
"""

import argparse
import asyncio
import random
import tempfile
from itertools import combinations
from math import comb
from pathlib import Path
from typing import Any

from benchmarks.common.workloads import get_public_path, read_public_rows, write_jsonl
from benchmarks.quality.rl import Rows, run_recipe
from pluton.chat.renderer import ChatRenderer
from pluton.chat.tokenizer import unescape_text
from pluton.chat.tokenizer_training import RESERVED_TOKENS, train_bpe_tokenizer
from pluton.core.messages import Message, ToolCall
from pluton.data.formats.conversations import parse_chat_row
from pluton.data.io.rows import read_rows
from pluton.envs.search.corpus import Bm25Backend
from pluton.envs.search.documents import read_context_documents
from pluton.envs.search.env import SearchSettings
from pluton.envs.search.tools import TOOLS

NAMES = "Ada Ben Cora Dan Eva Finn Gus Hana Ivo Jill Kai Lena Max Nora Otto Pia".split()  # noqa: SIM905
CITIES = "Oslo Rome Lima Bern Kyiv Doha Riga Baku".split()  # noqa: SIM905
# Results show only titles, so the answer takes both tools.
ENV = {"env": "search", "snippet_length": 0, "max_turns": 4, "instruction": ""}


def build_corpus(rng: random.Random) -> tuple[Rows, dict[str, list[str]]]:
    """Returns one document per person, with a birthplace and a home, and the cities by name."""
    cities = {name: rng.sample(CITIES, 2) for name in NAMES}
    return [
        {"title": name, "text": format_biography(*person_cities)}
        for name, person_cities in cities.items()
    ], cities


def format_biography(birthplace: str, home: str) -> str:
    return f"Born in {birthplace}, lives in {home}."


def format_question(asker: str, person: str) -> str:
    return f"I am {asker}. Where does {person} live?"


def write_env_data(
    directory: Path, name: str, rng: random.Random, pairs: list[tuple[str, str]]
) -> Any:
    corpus, cities = build_corpus(rng)
    write_jsonl(directory / f"{name}-corpus.jsonl", corpus)
    tasks = [{"question": format_question(a, p), "answer": cities[p][1]} for a, p in pairs]
    write_jsonl(directory / f"{name}.jsonl", tasks)
    return ENV | {"data": f"{name}.jsonl", "corpus": f"{name}-corpus.jsonl"}


async def build_noisy_chat(directory: Path, rng: random.Random, pair: tuple[str, str]) -> Any:
    """Uses a new corpus. The reply guesses directly, guesses after a search, or reads the page."""
    corpus, cities = build_corpus(rng)
    write_jsonl(directory / "world.jsonl", corpus)
    settings = SearchSettings(**ENV, data="unread", corpus=directory / "world.jsonl")
    episode = settings.open().episode({"question": format_question(*pair)})
    chat, name, turns = await episode.start(), pair[1], rng.randrange(3)
    for call in (ToolCall("search", {"query": name}), ToolCall("open", {"result": 1}))[:turns]:
        reply = Message("assistant", tool_calls=(call,))
        chat = chat.with_messages(reply, *(await episode.step(reply)).messages)
    city = cities[name][1] if turns == 2 else rng.choice(CITIES)
    chat = chat.with_messages(Message("assistant", f"Answer: {city}"))
    return {"messages": [message.as_openai() for message in chat.messages], "tools": [*TOOLS]}


def build_extraction_example(rng: random.Random, pairs: list[tuple[str, str]]) -> dict[str, str]:
    """Extracts the name or home from a short text, which a new model learns much faster."""
    if rng.random() < 0.3:
        pair = rng.choice(pairs)
        return {"prompt": format_question(*pair), "response": pair[1]}
    cities = rng.sample(CITIES, 2)
    return {"prompt": format_biography(*cities), "response": f"Answer: {cities[1]}"}


def check_learning(directory: Path, seed: int) -> None:
    rng = random.Random(seed)
    # Both orders of a pair stay in one split, or the model would memorize a name for each pair.
    unordered_pairs = rng.sample(list(combinations(NAMES, 2)), comb(len(NAMES), 2))
    pairs = [pair for a, b in unordered_pairs for pair in ((a, b), (b, a))]
    held_out_pairs, pairs = pairs[:96], pairs[96:]
    # With a single corpus, the model would memorize where each person lives.
    train_envs = [write_env_data(directory, f"train-{index}", rng, pairs) for index in range(16)]
    held_out_env = write_env_data(directory, "held", rng, held_out_pairs)

    async def build_chats() -> Rows:
        return [await build_noisy_chat(directory, rng, rng.choice(pairs)) for _ in range(1200)]

    rows = asyncio.run(build_chats())
    write_jsonl(
        directory / "chats.jsonl",
        rows + [build_extraction_example(rng, pairs) for _ in range(7200)],
    )
    write_jsonl(directory / "text.jsonl", [{"text": text} for text in render_chats(rows[:200])])
    stages = [
        {"name": "words", "kind": "tokenizer", "vocab_size": 640, "data": "text.jsonl"},
        {
            "name": "sft",
            "kind": "sft",
            "data": "chats.jsonl",
            "lr": 1.5e-3,
            "batch_size": 56,
            "epochs": 4,
        },
    ]
    shape = {"hidden_size": 128, "layers": 2, "heads": 8, "context": 1024, "rope_theta": 1e6}
    common = {"seed": seed, "precision": "fp32"}
    model = run_recipe(directory, "careless", common | {"model": shape, "stages": stages})[0].model

    sampling = {"temperature": 1, "max_new_tokens": 32, "thinking": "off"}
    evals = [
        held_out_env | sampling | {"name": "held-out"},
        held_out_env | sampling | {"name": "wrong-corpus", "corpus": train_envs[0]["corpus"]},
    ]
    stage = {"name": "rl", "kind": "rl", "envs": train_envs, "steps": 40, "lr": 2e-4} | sampling
    stage |= {"prompts_per_step": 8, "group_size": 8}
    recipe = common | {"model": str(model), "evals": evals, "stages": [stage]}
    result, metrics = run_recipe(directory, "careful", recipe)
    print(*result.scores, sep="\n")
    gaps = [
        step_metrics["logprob_gap"]
        for step_metrics in metrics
        if step_metrics["logprob_gap"] is not None
    ]
    print(f"{len(gaps)} updates, whose largest logprob_gap is {max(gaps):.1e}")


def render_chats(chats: Rows) -> list[str]:
    """Renders the chats with the template, so that the template's words also become tokens."""
    files = train_bpe_tokenizer([], RESERVED_TOKENS).with_granite_template(False)[0]
    template = ChatRenderer(files).template
    return [unescape_text(template.render(parse_chat_row(chat, {}))) for chat in chats]


def measure_hotpot_recall(directory: Path, seed: int) -> None:
    name = "multihop/hotpotqa_distractor.json.gz"
    rows, corpus = (
        read_public_rows(name),
        Bm25Backend(read_context_documents(read_rows([get_public_path(name)])), 2000),
    )

    def search_titles(query: str, count: int) -> set[str]:
        return {hit.title for hit in asyncio.run(corpus.search(query, count))}

    expected = [(r["question"], t) for r in rows for t in dict(r["supporting_facts"])]
    for count in (1, 5):
        by_title = sum(title in search_titles(title, count) for _, title in expected)
        by_question = sum(
            title in search_titles(question_text, count) for question_text, title in expected
        )
        print(f"top {count}, of {len(expected)}: {by_title} by title, {by_question} by question")


if __name__ == "__main__":
    checks = {"learn": check_learning, "hotpot": measure_hotpot_recall}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=checks)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        checks[options.check](Path(scratch), options.seed)
