"""Settings of an `evals` entry: an environment, or one of the evaluation-only kinds."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from pluton.core.settings import (
    Count,
    DataPath,
    DirectorySetting,
    GenerationSettings,
    Integer,
    Length,
    Name,
    NotFingerprinted,
    Number,
    as_list,
    make_key_error,
)
from pluton.data.settings import DataSource, build_source_list_schema
from pluton.envs.base import Environment, EnvSettings
from pluton.envs.chat.env import ChatEnvironment
from pluton.envs.registry import build_env_registry
from pluton.judge.settings import CallSettings, JudgeName
from pluton.rewards.settings import CompareSettings

GROUP_BY_FILE = "file"

NonNegativeInteger = Annotated[Integer, Field(ge=0)]


class EvalSettings(EnvSettings, GenerationSettings):
    name: Name | None = None
    limit: Count | None = None  # per group if `group_by` is set
    shots: NonNegativeInteger = 0  # the first rows become few-shot examples, and are not scored
    shots_from: Annotated[
        list[Any], build_source_list_schema(DataSource)
    ] = []  # separate files of few-shot examples
    plain: bool = False  # for a base model: the prompt is bare text, with no chat template
    group_by: Annotated[str, Field(min_length=1)] | None = None  # a row's key, or `file`
    attempts: Count | None = None  # per task; None means max(pass_at)
    pass_at: Annotated[list[Count], BeforeValidator(as_list)] = []  # the first is the score
    min_reward: Number = 1.0  # the lowest reward that counts as a pass
    keep_rollouts: Annotated[NonNegativeInteger | None, NotFingerprinted] = (
        None  # the number of tasks whose samples are saved; None means all
    )

    is_environment: ClassVar[bool] = True  # if True, RL can use it for validation
    applicable_keys: ClassVar[tuple[str, ...] | None] = None  # the keys that apply; None means all

    @model_validator(mode="after")
    def _reject_group_rewards(self) -> Self:
        if group_reward_kinds := [reward.kind for reward in self.rewards if reward.needs_group]:
            raise make_key_error(
                "rewards",
                f"`{group_reward_kinds[0]}` ranks a group, and an evaluation scores each reply.",
            )
        return self

    @model_validator(mode="after")
    def _check_key_combinations(self) -> Self:
        fields = type(self).model_fields
        for key in EvalSettings.model_fields if self.applicable_keys else ():
            is_applicable = key in (
                "env",
                "name",
                "limit",
                "keep_rollouts",
                *(self.applicable_keys or ()),
            )
            if not is_applicable and getattr(self, key) != fields[key].default:
                raise make_key_error(key, f"does not apply to `{self.env}`.")
        if self.shots_from and not self.shots:
            raise make_key_error("shots_from", "needs `shots`, the number of examples to take.")
        if max(self.pass_at, default=1) > self.attempt_count:
            raise make_key_error(
                "attempts", f"must be at least {max(self.pass_at)}, for `pass_at`."
            )
        if self.attempt_count > 1 and not self.temperature:
            raise make_key_error("temperature", "must be above 0, or all attempts are identical.")
        if self.min_reward != 1 and not self.pass_at:
            raise make_key_error("min_reward", "needs `pass_at`.")
        return self

    @property
    def label(self) -> str:
        return self.name or self.env

    @property
    def attempt_count(self) -> int:
        return self.attempts or max(self.pass_at, default=1)

    @property
    def is_evaluated(self) -> bool:
        return True


class WinRateSettings(EvalSettings):
    env: Literal["win_rate"] = "win_rate"
    judge: Annotated[JudgeName, NotFingerprinted]
    baseline: JudgeName | None = None  # a model; None uses each row's `response`
    rubric: str | None = None
    api_key_env: Annotated[str | None, NotFingerprinted] = None  # for the judge
    baseline_api_key_env: str | None = None
    concurrency: Annotated[Count, NotFingerprinted] = CallSettings.model_fields[
        "concurrency"
    ].default
    retries: Annotated[NonNegativeInteger, NotFingerprinted] = CallSettings.model_fields[
        "retries"
    ].default

    task_keys = ("answer", "solution")
    is_environment = False
    applicable_keys = tuple(EvalSettings.model_fields.keys() - {"rewards", "pass_at", "min_reward"})

    @model_validator(mode="after")
    def _check_baseline(self) -> Self:
        for key in ("baseline", "judge"):
            if (getattr(self, key) or "").startswith("@"):
                raise make_key_error(key, "should be a directory, a hub id or a URL, not a stage.")
        return self

    @property
    def comparison(self) -> CompareSettings:
        keys = {"judge", "rubric", "api_key_env", "concurrency", "retries", "timeout"}
        return CompareSettings.model_construct(**{key: getattr(self, key) for key in keys})

    def open(self) -> Environment:
        return ChatEnvironment(self)


class PerplexitySettings(EvalSettings):
    env: Literal["perplexity"] = "perplexity"
    length: Length | None = None  # tokens per passage; None means min(2,048, context length)
    group_by: Literal["file"] | None = None

    task_keys = ("text",)
    is_environment = False
    applicable_keys = ("data", "fields", "group_by", "plain")


class LmEvalSettings(EvalSettings):
    env: Literal["lm_eval"] = "lm_eval"
    data: Annotated[
        list[DataPath], BeforeValidator(as_list)
    ] = []  # each task defines its own dataset
    tasks: Annotated[list[str], BeforeValidator(as_list), Field(min_length=1)]
    include: DirectorySetting | None = None  # contains the YAML files of custom tasks
    metric: str | None = None  # `NAME` or `NAME,FILTER`; None is the first
    plain: bool = True  # as in lm-eval
    # None uses each task's default.
    shots: NonNegativeInteger | None = None  # type: ignore[assignment]
    max_new_tokens: Count | None = None  # type: ignore[assignment]

    is_environment = False
    applicable_keys = ("shots", "plain", "system", "thinking", "max_new_tokens")


EVALS = build_env_registry(
    EvalSettings, win_rate=WinRateSettings, perplexity=PerplexitySettings, lm_eval=LmEvalSettings
)
