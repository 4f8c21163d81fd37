"""The files of the `nano` recipe."""

from random import Random

from pluton.recipe.builtin import format_json_lines
from pluton.recipe.builtin.nano_chats import build_preference_pairs, build_raw_chats
from pluton.recipe.builtin.nano_problems import CALCULATION, GREETING, INSTRUCTION, RANKING
from pluton.recipe.builtin.nano_text import generate_problem_text, read_stdlib_text

_GENERATORS = {
    "ranking": RANKING,
    "instructions": INSTRUCTION,
    "tools": CALCULATION,
    "chat": GREETING,
}
_TASK_COUNT, _PAIR_COUNT = 600, 640


def build_nano_files() -> dict[str, str]:
    library = read_stdlib_text()
    texts = library | generate_problem_text(Random("text"))
    files = {f"text/{name}.jsonl": rows for name, rows in texts.items()}
    for name, generator in _GENERATORS.items():
        files[f"train/{name}.jsonl"] = [
            p.task for p in generator.sample_problems(_TASK_COUNT, Random(name))
        ]
        files[f"test/{name}.jsonl"] = [p.task for p in generator.build_held_out_problems()]
    rng, prose = Random("pairs"), [row["text"] for row in library["docstrings"]]
    files["train/pairs.jsonl"] = build_preference_pairs(
        GREETING.sample_problems(_PAIR_COUNT, rng), prose, rng
    )
    files["test/pairs.jsonl"] = build_preference_pairs(
        GREETING.build_held_out_problems(), prose, rng
    )
    serialized = {path: format_json_lines(rows) for path, rows in files.items()}
    return serialized | {"train/raw_chats.jsonl": build_raw_chats(Random("chats"))}
