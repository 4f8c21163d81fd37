"""Helpers that `extends`, `--set` and slots use to edit a recipe before it is validated."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pluton.core.settings import as_list
from pluton.recipe.yaml_reader import LocatedMapping


def list_mapping_entries(mapping: LocatedMapping, key: str) -> list[LocatedMapping]:
    """Returns the mappings under `key`. Other values are left for validation to reject."""
    return [entry for entry in as_list(mapping.get(key)) if isinstance(entry, LocatedMapping)]


def get_entry_label(entry: Any) -> str | None:
    label = (entry.get("name") or entry.get("env")) if isinstance(entry, dict) else None
    return None if label is None else str(label)


@contextmanager
def prune_gates_of_removed_evals(values: LocatedMapping) -> Iterator[None]:
    """On exit, deletes from every gate the evals that were removed inside the block."""
    before = set(map(get_entry_label, list_mapping_entries(values, "evals")))
    yield
    removed = before - set(map(get_entry_label, list_mapping_entries(values, "evals")))
    for stage in list_mapping_entries(values, "stages"):
        if isinstance(gate := stage.get("gate"), LocatedMapping):
            for label in removed:
                gate.pop(label, None)
