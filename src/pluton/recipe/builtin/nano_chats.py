"""nano's SFT chats, with injected defects for curation to find, and its preference pairs."""

import json
from random import Random

from pluton.recipe.builtin.nano_problems import (
    CALCULATION,
    GREETING,
    INSTRUCTION,
    MODES,
    RANKING,
    NanoProblem,
    NanoReply,
    Row,
)

# Above 0.5, so that the SFT model prefers the flawed reply, and RL has something to correct.
FLAWED_FRACTION = 0.7

_CHAT_COUNTS = {RANKING: 4000, INSTRUCTION: 1000, CALCULATION: 2000, GREETING: 600}
_ROWS_PER_DEFECT = 20
_LOW_EFFORT = "\n\n{reasoning effort: low}"  # what the template adds in that mode


def build_nano_chat(problem: NanoProblem, reply: NanoReply, thinking: str) -> Row:
    prompt = problem.task["prompt"] + (_LOW_EFFORT if thinking == "low" else "")
    turn: Row = {"role": "assistant", "content": reply.content}
    if reasoning := reply.get_reasoning(thinking):
        turn["reasoning_content"] = reasoning
    if reply.call:
        turn["tool_calls"] = [{"type": "function", "function": reply.call}]
    tools = {"tools": problem.task["tools"]} if reply.call else {}
    return {"messages": [{"role": "user", "content": prompt}, turn]} | tools


def build_raw_chats(rng: Random) -> str:
    """Returns JSON Lines text instead of rows, since some lines are deliberately malformed."""
    chats = [
        build_nano_chat(
            p, p.flawed if rng.random() < FLAWED_FRACTION else p.correct, rng.choice(MODES)
        )
        for generator, count in _CHAT_COUNTS.items()
        for p in generator.sample_problems(count, rng)
    ]
    lines = [json.dumps(row) for row in chats + _build_defective_chats(rng)]
    lines += rng.sample(lines, _ROWS_PER_DEFECT)
    lines += [line[:-9] for line in rng.sample(lines[: len(chats)], _ROWS_PER_DEFECT)]
    return "".join(f"{line}\n" for line in rng.sample(lines, len(lines)))


def _build_defective_chats(rng: Random) -> list[Row]:
    chats = [
        build_nano_chat(p, p.correct, "off")
        for p in RANKING.build_held_out_problems()[:_ROWS_PER_DEFECT]
    ]
    for p in CALCULATION.sample_problems(_ROWS_PER_DEFECT, rng):
        for defect in ({"name": "divide"}, {"arguments": {"a": "many"}}):
            chats.append(
                build_nano_chat(p, p.correct._replace(call=p.task["calls"][0] | defect), "off")
            )
    for p in GREETING.sample_problems(_ROWS_PER_DEFECT, rng):
        for content in ("", "Welcome!<|im_end|>", "Welcome! " * 60):
            chats.append(build_nano_chat(p, p.correct._replace(content=content), "off"))
    return chats


def build_preference_pairs(
    problems: list[NanoProblem], unrelated_texts: list[str], rng: Random
) -> list[Row]:
    """Friendly replies beat curt ones, and also unrelated text, to prevent reward hacking."""
    return [
        {
            "prompt": p.task["prompt"],
            "chosen": p.correct.content,
            "rejected": rng.choice([p.flawed.content, rng.choice(unrelated_texts)[:40]]),
        }
        for p in problems
    ]
