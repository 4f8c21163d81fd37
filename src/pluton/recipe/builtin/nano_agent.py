"""The files that the `nano-agent` recipe adds to those of `nano`."""

from pathlib import Path
from random import Random

from pluton.core.checksums import ensure_cache_entry
from pluton.core.files import compute_fingerprint, get_cache_directory
from pluton.envs.swe.git import run_git
from pluton.recipe.builtin import format_json_lines
from pluton.recipe.builtin import nano_agent_tasks as tasks
from pluton.recipe.builtin.nano_problems import NAMES, NUMBERS

# Below 0.5, because these RL stages have too few steps to reverse a majority behavior.
FLAWED_FRACTION = 0.4

_DEMONSTRATION_BUILDERS = (
    tasks.build_code_demonstration,
    tasks.build_swe_demonstration,
    tasks.build_terminal_demonstration,
    tasks.build_search_demonstration,
)
_CHATS_PER_ENV = 600
_HELD_OUT_COUNT = 8


def build_nano_agent_files() -> dict[str, str]:
    rng = Random("agent")
    # A split has one age per name, so that its corpus has one answer to each question.
    held_out = list(
        zip(rng.sample(NAMES, _HELD_OUT_COUNT), rng.sample(NUMBERS, _HELD_OUT_COUNT), strict=True)
    )
    others = [(name, years) for name in NAMES for years in NUMBERS if (name, years) not in held_out]
    trained = list(dict(rng.sample(others, len(others))).items())
    chats = [
        build_demonstration(age).build_chat(rng.random() < FLAWED_FRACTION)
        for build_demonstration in _DEMONSTRATION_BUILDERS
        for age in rng.choices(others, k=_CHATS_PER_ENV)
    ]
    files, repository = {"train/agent_chats.jsonl": format_json_lines(chats)}, _ensure_repository()
    for split, ages in {"train": trained, "test": held_out}.items():
        files[f"{split}/code.jsonl"] = format_json_lines(map(tasks.build_code_task, ages))
        files[f"{split}/swe.jsonl"] = format_json_lines(
            tasks.build_swe_task(age) | repository for age in ages
        )
        files[f"{split}/search.jsonl"] = format_json_lines(map(tasks.build_search_task, ages))
        files[f"{split}/corpus.jsonl"] = format_json_lines(map(tasks.build_search_document, ages))
        for name, years in ages:
            for path, text in tasks.build_terminal_task((name, years)).items():
                files[f"{split}/terminal/{name}-{years}/{path}"] = text
    return files


def _ensure_repository() -> dict[str, str]:
    """Returns a row's repository keys. It is in the cache, since recipe files are text only."""
    repository_directory = get_cache_directory() / "nano-agent" / compute_fingerprint(tasks.AGES)

    def create_repository(directory: Path) -> None:
        (directory / tasks.AGES_FILE).write_text(tasks.AGES, encoding="utf-8")
        for command in (["init"], ["add", "."], ["commit", "-m", "List the ages"]):
            run_git(directory, *command, is_isolated=True)

    ensure_cache_entry(repository_directory, create_repository)
    commit = run_git(repository_directory, "rev-parse", "HEAD", is_isolated=True).decode().strip()
    return {"repo": str(repository_directory.absolute()), "base_commit": commit}
