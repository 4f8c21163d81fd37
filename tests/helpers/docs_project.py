"""Tiny mocks of the files, runs and servers that the docs refer to."""

import json
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pyarrow
import pyarrow.parquet

from pluton.judge.rubric import DEFECTS, DIMENSIONS

CHATS = [
    {"messages": [{"role": "user", "content": f"Greet {n}."}, {"role": "assistant", "content": n}]}
    for n in ("Ann", "Bob", "Cy", "Di")
]
SUMS = [{"prompt": f"What is {n} plus 1?", "answer": n + 1, "word": "a"} for n in range(14)]
PAIRS = [{"prompt": f"Say {n}.", "chosen": f"{n}", "rejected": "No."} for n in range(4)]
TEXTS = [{"text": f"Day {n} was long. The sky was grey. " * 4} for n in range(60)]
QUESTIONS = [{"question": f"Who is {n}?", "answer": f"Name{n}"} for n in range(30)]
FUNCTION = {"name": "f", "description": "", "parameters": {"type": "dict", "properties": {}}}

ROWS = {
    "chats.jsonl": CHATS,
    "chats/a.jsonl": CHATS,
    "more.parquet": CHATS,
    "labelled.jsonl": [chat | {"label": n % 2 == 0} for n, chat in enumerate(CHATS)],
    "pairs.jsonl": PAIRS,
    **dict.fromkeys(["train.jsonl", "prompts.jsonl"], SUMS[4:]),
    "test.jsonl": SUMS[:4],
    "solved.jsonl": [row | {"solution": f"The answer is {row['answer']}."} for row in SUMS],
    "essays.jsonl": TEXTS,
    "squad.jsonl": [row | {"context": f"It is {row['answer']}."} for row in QUESTIONS],
    "hotpotqa.json": [row | {"context": [["T", [f"{row['answer']}."]]]} for row in QUESTIONS],
    "HumanEval.jsonl": [
        {
            "prompt": "def one():\n",
            "canonical_solution": "    return 1\n",
            "test": "def check(candidate):\n    assert candidate() == 1\n",
            "entry_point": "one",
        }
    ],
    "BFCL_v4_parallel.json": [
        {
            "id": "parallel_0",
            "question": [[{"role": "user", "content": "Call f."}]],
            "function": [FUNCTION],
            "ground_truth": [{"f": {}}],
        }
    ],
}
TEXT_FILES = {"rewards.py": "def score(reply, row):\n    return len(reply) % 2\n"}


def write_files(directory):
    for name, rows in ROWS.items():
        (path := directory / name).parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".parquet":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
        else:
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    for name, text in TEXT_FILES.items():
        (directory / name).write_text(text)


def write_repository(directory):
    """Creates a repository with one bug-fix commit, and a virtual environment with pytest."""
    git = ["git", "-c", "user.name=A", "-c", "user.email=a@b", "-C", directory]
    directory.mkdir()
    subprocess.run([*git, "init", "-q"], check=True)
    for value in (1, 2):
        (directory / "calc.py").write_text(f"VALUE = {value}\n")
        test = f"import calc\n\ndef test_value():\n    assert calc.VALUE == {value}\n"
        (directory / "test_calc.py").write_text(test)
        subprocess.run([*git, "add", "."], check=True)
        subprocess.run([*git, "commit", "-qm", f"Make the value {value}, as users ask"], check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", directory / ".venv"], check=True)
    [packages] = directory.glob(".venv/lib/*/site-packages")
    for name in ("pytest", "_pytest", "pluggy", "iniconfig", "packaging", "pygments", "py.py"):
        source = Path(sysconfig.get_path("purelib"), name)
        (shutil.copytree if source.is_dir() else shutil.copy2)(source, packages / name)


def respond_as_openai_server(path, headers, body):
    """Always returns the maximum judge ratings, which also serve as a model's reply."""
    if path.endswith("/models"):
        return 200, {"object": "list", "data": [{"id": "m"}]}
    text = json.dumps(dict.fromkeys(DIMENSIONS, 5) | dict.fromkeys(DEFECTS, False))
    message = {"role": "assistant", "content": text}
    return 200, {"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]}
