"""The demo's tasks: pick the largest or the smallest of three numbers."""

import random
from itertools import combinations

from pluton.recipe.builtin import format_json_lines

_CHAT_COUNT, _TRAIN_COUNT, _TEST_COUNT = 64, 2000, 200


def build_demo_files() -> dict[str, str]:
    rng = random.Random(0)
    tasks = []
    # Each set of numbers occurs once, so no permutation of a held-out task is trained on.
    for triple in rng.sample(
        list(combinations(range(10, 100), 3)), _TEST_COUNT + _CHAT_COUNT + _TRAIN_COUNT
    ):
        word, pick = rng.choice([("largest", max), ("smallest", min)])
        first, second, third = rng.sample(triple, 3)
        prompt = f"Which is the {word}: {first}, {second} or {third}?"
        tasks.append({"prompt": prompt, "answer": str(pick(triple))})
    chats = [
        {
            "messages": [
                {"role": "user", "content": task["prompt"]},
                {"role": "assistant", "content": f"\\boxed{{{task['answer']}}}"},
            ]
        }
        for task in tasks[_TEST_COUNT : _TEST_COUNT + _CHAT_COUNT]
    ]
    return {
        "chats.jsonl": format_json_lines(chats),
        "train.jsonl": format_json_lines(tasks[-_TRAIN_COUNT:]),
        "test.jsonl": format_json_lines(tasks[:_TEST_COUNT]),
    }
