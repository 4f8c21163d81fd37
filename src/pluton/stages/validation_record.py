"""Records which `validation_reward` values of an RL stage are stale after an eval change."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from pluton.core.directories import list_checkpoint_steps
from pluton.core.errors import UserError
from pluton.core.files import read_json, write_json

_FILE_NAME = "validation.json"


def _read_record(stage_directory: Path) -> dict[str, Any]:
    with suppress(UserError):
        return read_json(stage_directory / _FILE_NAME)
    return {}


def record_validation(stage_directory: Path, eval_fingerprint: str) -> None:
    """Call it before the stage starts or resumes."""
    if _read_record(stage_directory).get("fingerprint") != eval_fingerprint:
        step = max(list_checkpoint_steps(stage_directory / "checkpoints"), default=0)
        record = {"fingerprint": eval_fingerprint, "last_stale_step": step}
        write_json(stage_directory / _FILE_NAME, record)


def read_last_stale_step(stage_directory: Path) -> int:
    step = _read_record(stage_directory).get("last_stale_step")
    return step if isinstance(step, int) else 0
