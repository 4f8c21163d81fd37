"""Environments and their rollout loop. `__all__` is the interface for plugin environments."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pluton.envs.base import Environment, EnvSettings, Episode, Grade, StepResult

__all__ = ["EnvSettings", "Environment", "Episode", "Grade", "StepResult"]


def __getattr__(name: str) -> Any:
    """Imports on first use, because grading workers import this package and must start fast."""
    if name in __all__:
        return getattr(import_module("pluton.envs.base"), name)
    raise AttributeError(f"module 'pluton.envs' has no attribute {name!r}")
