"""`pluton score`: grades stored replies."""

from contextlib import closing
from typing import Any

from pluton.api.options import FilePaths, parse_env_settings
from pluton.core.process import settings_scope
from pluton.core.settings import DeviceChoice, Precision, parse_options
from pluton.distributed.hardware import Hardware
from pluton.envs.registry import ENVS
from pluton.envs.task_set import TaskSet
from pluton.evals.responses import score_responses
from pluton.rewards.graders import GraderRegistry


@settings_scope()
def score(
    data: FilePaths,
    env: str,
    *,
    device: DeviceChoice = "auto",
    precision: Precision = "auto",
    **options: Any,
) -> list[dict[str, Any]]:
    """Returns each row with its `response`'s `reward` (None if unscored) and `reward_reason`.

    A row whose grading failed also has `reward_failure`. `options` are the environment's keys
    in a recipe.
    """
    settings = parse_env_settings(ENVS, env, {"data": data} | options)
    graders = GraderRegistry(parse_options(Hardware, {"device": device, "precision": precision}))
    with closing(graders):
        return score_responses(TaskSet.load(settings, graders=graders))
