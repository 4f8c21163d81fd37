"""Finds and replaces the `"@NAME"` paths with which a stage names an earlier one's output."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from pluton.core.data_paths import parse_stage_reference
from pluton.core.settings import Settings


def resolve_references[S: Settings](settings: S, get_directory: Callable[[str], Path]) -> S:
    def visit_value(value: Any) -> Any:
        if isinstance(value, Settings):
            visited = {name: visit_value(item) for name, item in value}
            return value.model_copy(
                update={k: v for k, v in visited.items() if v != getattr(value, k)}
            )
        if isinstance(value, Path) and (name := parse_stage_reference(value)):
            return get_directory(name)
        if isinstance(value, dict):
            return {key: visit_value(item) for key, item in value.items()}
        return [visit_value(item) for item in value] if isinstance(value, list) else value

    return visit_value(settings)


def find_references(settings: Settings) -> set[str]:
    names: set[str] = set()

    def record_name(name: str) -> Path:
        names.add(name)
        return Path()

    resolve_references(settings, record_name)
    return names
