"""The built-in recipes, each with the files that it needs."""

import json
import pkgutil
import re
from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path
from typing import Any

from pluton.core.errors import UserError, format_suggestion
from pluton.core.files import compute_fingerprint, get_cache_directory, write_text_atomically

FAMILIES, SIZES = ("granite-4.1", "granite-4.2"), ("3b", "8b", "30b")
# Each recipe's lazily imported builder, which returns its data files by relative path.
BUILT_IN: dict[str, str | None] = {
    "demo": "pluton.recipe.builtin.demo:build_demo_files",
    "nano": "pluton.recipe.builtin.nano:build_nano_files",
    "nano-agent": "pluton.recipe.builtin.nano_agent:build_nano_agent_files",
    "post-train": "pluton.recipe.builtin.post_train:build_post_train_files",
    **{f"{family}-{size}": None for family in FAMILIES for size in SIZES},
}


_EXTENDS = re.compile(r"^extends: ([\w.-]+?)(?:\.yaml)?(?=\s)", re.MULTILINE)


def has_content(path: Path, text: str) -> bool:
    return path.is_file() and path.read_bytes() == text.encode()


def validate_builtin_name(name: str) -> None:
    if name in FAMILIES:
        sizes = ", ".join(f"`{name}-{size}`" for size in SIZES)
        raise UserError(f"`{name}` comes in three sizes. Choose from: {sizes}.")
    if name not in BUILT_IN:
        raise UserError(
            f"There is no built-in recipe `{name}`. {format_suggestion(name, BUILT_IN)}"
        )


def unpack_builtin(name: str) -> Path:
    """Writes the recipe to the cache, which all processes of a run share, and returns its path."""
    texts = build_recipe_files(name)
    directory = get_cache_directory() / "recipes" / f"{name}-{compute_fingerprint(texts)}"
    for file, text in texts.items():
        if not has_content(directory / file, text):
            write_text_atomically(directory / file, text)
    return directory / f"{name}.yaml"


def is_unpacked(path: Path) -> bool:
    return path.is_relative_to(get_cache_directory() / "recipes")


def format_recipe_path(path: Path) -> str:
    return f"the built-in {path.name}" if is_unpacked(path) else str(path)


def build_recipe_files(name: str) -> dict[str, str]:
    """Returns the text of the recipe, its ancestors and their data files, by relative path."""
    text = files(__package__).joinpath(f"{name}.yaml").read_text(encoding="utf-8")
    parent, builder = _EXTENDS.search(text), BUILT_IN.get(name)
    inherited = build_recipe_files(parent[1]) if parent else {}
    data_files: dict[str, str] = pkgutil.resolve_name(builder)() if builder else {}
    return inherited | data_files | {f"{name}.yaml": _EXTENDS.sub(r"extends: \1.yaml", text)}


def format_json_lines(rows: Iterable[dict[str, Any]]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)
