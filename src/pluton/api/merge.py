"""`pluton merge`: writes the merge of several models."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pluton.core import interrupt
from pluton.core.process import settings_scope
from pluton.core.settings import parse_options
from pluton.model.handle import ModelHandle
from pluton.model.merge.job import MergeJob
from pluton.model.merge.settings import MergeSettings


@settings_scope()
def merge(
    models: Sequence[str | Path],
    out: str | Path,
    weights: Sequence[float] | None = None,
    **options: Any,
) -> Path:
    """`options` are the other keys of a `merge` stage. Returns the output directory."""
    raw_options = {
        key: str(value) if isinstance(value, Path) else value for key, value in options.items()
    }
    raw_options |= {"models": list(map(str, models)), "weights": weights}
    with interrupt.raise_on_signal():
        MergeJob(parse_options(MergeSettings, raw_options), ModelHandle.open).write(Path(out))
    return Path(out)
