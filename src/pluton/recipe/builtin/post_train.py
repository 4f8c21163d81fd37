"""The example data of `post-train`: arithmetic word problems about shop orders."""

import random
from itertools import product

from pluton.recipe.builtin import format_json_lines

_CHAT_COUNT, _TASK_COUNT, _TEST_COUNT = 48, 200, 32
_GOODS = ("lamps", "chairs", "kettles", "rugs", "clocks", "vases")
_INSTRUCTION = "Work it out briefly, and put the final answer in \\boxed{}."


def build_post_train_files() -> dict[str, str]:
    rng = random.Random(0)
    # Each (count, price) pair occurs once, so the test set's multiplications are not trained on.
    orders = rng.sample(
        list(product(range(12, 40), range(13, 90))), _CHAT_COUNT + _TASK_COUNT + _TEST_COUNT
    )
    tasks, chats = [], []
    for count, price in orders:
        goods, delivery = rng.choice(_GOODS), rng.randrange(5, 30)
        total = (cost := count * price) + delivery
        prompt = f"{count} {goods} at ${price}, plus ${delivery} for delivery. What do I owe?"
        reply = (
            f"The {goods} cost {count} * {price} = {cost}. With delivery that is "
            f"{cost} + {delivery} = {total}, so you owe \\boxed{{{total}}} dollars."
        )
        turns = (("user", f"{prompt}\n\n{_INSTRUCTION}"), ("assistant", reply))
        tasks.append({"prompt": prompt, "answer": str(total)})
        chats.append({"messages": [{"role": role, "content": text} for role, text in turns]})
    return {
        "chats.jsonl": format_json_lines(chats[:_CHAT_COUNT]),
        "tasks.jsonl": format_json_lines(tasks[_CHAT_COUNT:-_TEST_COUNT]),
        "test.jsonl": format_json_lines(tasks[-_TEST_COUNT:]),
    }
