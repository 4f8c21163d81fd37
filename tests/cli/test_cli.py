import asyncio
import json
import subprocess
import sys

import pytest
import torch
import transformers

import pluton
from tests.helpers.project import PLUTON
from tests.helpers.support import load_hf_model, write_rows


def run_cli(*arguments, stdin=""):
    command = [*PLUTON, *map(str, arguments)]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, check=False)


def test_commands_without_weights_do_not_import_torch(recipe, tiny):
    code = f"""
import sys, pluton, pluton.cli
from pathlib import Path
from pluton.recipe.loader import load_recipe
pluton.run, load_recipe(Path("{recipe}"))
list(pluton.inspect("{recipe.parent}/chats.jsonl", "{tiny}"))
print("torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_user_error_exits_with_2_without_traceback(recipe, tmp_path):
    process = run_cli("run", recipe, "--out", tmp_path / "out", "--set", "stages.sft.rl=1")
    assert (process.returncode, process.stdout) == (2, "")
    assert process.stderr.startswith("error: ") and "Traceback" not in process.stderr


def test_file_left_open_by_user_code_is_flushed(recipe, tmp_path):
    log, rules = tmp_path / "seen.txt", tmp_path / "rules.py"
    rules.write_text(f"LOG = open({str(log)!r}, 'w')\ndef seen(row):\n    LOG.write('x')\n")
    chats = recipe.parent / "chats.jsonl"
    run_cli("curate", chats, "--out", tmp_path / "out", "--rules", f"{rules}:seen")
    assert log.read_text() == "x" * 10


def test_inspect_marks_the_trained_tokens(recipe, tiny):
    process = run_cli("inspect", recipe.parent / "chats.jsonl", "--model", tiny, "--limit", 1)
    assert "assistant\n⟦la<|im_end|>⟧" in process.stdout
    assert process.stdout.count("⟦") == 1


def test_score_prints_only_rows_and_in_order(tmp_path):
    rows = [{"gold": 2, "response": text} for text in (r"\boxed{1+1}", "3", "so 2")]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    process = run_cli("score", data, "--env", "math", "--fields", "answer=gold")
    assert [json.loads(line)["reward"] for line in process.stdout.splitlines()] == [1, 0, 1]
    (tmp_path / "r.py").write_text("def score(reply): print('noise'); return len(reply)")
    process = run_cli("score", data, "--env", "python", "--reward", f"{tmp_path}/r.py:score")
    assert [json.loads(line)["reward"] for line in process.stdout.splitlines()] == [11, 1, 4]


@pytest.mark.slow
def test_eval_excludes_few_shot_examples_and_unscored_tasks(recipe, tiny, tmp_path):
    (tmp_path / "r.py").write_text("def score(row): return {2: 1, 3: 1, 4: 0}.get(row['answer'])")
    process = run_cli(
        *("eval", tiny, "--env", "python", "--data", recipe.parent / "tasks.jsonl", "--json"),
        *("--reward", f"{tmp_path}/r.py:score", "--shots", 2, "--limit", 4, "--max-new-tokens", 2),
    )
    result = json.loads(process.stdout)
    assert (result["score"], result["count"], result["unscored"]) == (2 / 3, 3, 1)
    assert result["low"] < result["score"] < result["high"]


def test_the_api_works_inside_a_running_event_loop(tmp_path):
    async def run_notebook_cell():
        data = write_rows(tmp_path / "rows.jsonl", [{"answer": 2, "response": "2"}])
        return pluton.score(data, "math")

    assert asyncio.run(run_notebook_cell())[0]["reward"] == 1


@pytest.mark.slow
def test_chat_output_matches_transformers(smol):
    questions = ["Say 🦒 and name a colour.", "And another?"]
    options = ["--max-new-tokens", 16, "--precision", "fp32", "--device", "cpu"]
    process = run_cli("chat", smol, *options, stdin="\n".join(questions))
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(smol), load_hf_model(smol)
    messages = []
    for question in questions:
        messages.append({"role": "user", "content": question})
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        reply = model.generate(torch.tensor([ids]), max_new_tokens=16, do_sample=False)[
            0, len(ids) :
        ]
        text = tokenizer.decode(reply, skip_special_tokens=True)
        messages.append({"role": "assistant", "content": text})
    assert process.stdout == "".join(message["content"] + "\n" for message in messages[1::2])
