"""Settings that select the judges, and the weights and thresholds of their verdicts."""

import re
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from pluton.core.errors import format_suggestion
from pluton.core.settings import (
    Count,
    Integer,
    NonNegative,
    NotFingerprinted,
    Number,
    Positive,
    Settings,
    UnitFraction,
    as_list,
    make_key_error,
    resolve_directory_or_name,
)
from pluton.judge.rubric import DIMENSIONS, MAX_RATING, MIN_RATING

DEFAULT_WEIGHTS = dict(zip(DIMENSIONS, (0.25, 0.3, 0.15, 0.1, 0.1, 0.1), strict=True))

Rating = Annotated[Number, Field(ge=MIN_RATING, le=MAX_RATING)]


def is_url(judge: str) -> bool:
    return judge.lower().startswith(("http://", "https://"))


def _validate_judge_name(raw_value: Any, info: ValidationInfo) -> str:
    name = str(raw_value)
    if is_url(name):
        parts = urlsplit(name)
        if "@" in parts.netloc or parts.query:
            # The URL is written to the audit and the report.
            raise make_key_error("judge", "a URL takes no password or query. Use `api_key_env`.")
        if not parts.hostname or parts.port == 0:
            raise ValueError("should be a URL with a host")
        return name
    if re.match(r"[\w.-]+:\d+(/|#|$)", name):
        raise ValueError("should start with http:// or https://")
    return resolve_directory_or_name(name, info)


JudgeName = Annotated[str, BeforeValidator(_validate_judge_name)]


class CallSettings(Settings):
    """HTTP options for a remote model, which do not affect the result."""

    concurrency: Annotated[Count, NotFingerprinted] = 16
    retries: Annotated[Integer, Field(ge=0), NotFingerprinted] = 4
    timeout: Annotated[Positive, NotFingerprinted] = 300


class JudgeSettings(CallSettings):
    judge: Annotated[list[JudgeName], BeforeValidator(as_list), NotFingerprinted] = []
    weights: dict[str, NonNegative] = {}
    accept_at: Rating = 4.0
    reject_below: Rating | None = None  # None is 3, or `accept_at` if that is lower
    fault_above: UnitFraction = 0.5  # a defect's probability; 1 never rejects
    api_key_env: Annotated[
        list[str], BeforeValidator(as_list), NotFingerprinted
    ] = []  # one for each URL

    @field_validator("weights")
    @classmethod
    def _check_weights(cls, weights: dict[str, float]) -> dict[str, float]:
        for name in weights.keys() - DIMENSIONS:
            raise make_key_error(
                name, f"is not a rubric dimension. {format_suggestion(name, DIMENSIONS)}"
            )
        if not any((DEFAULT_WEIGHTS | weights).values()):
            raise ValueError("should not all be 0")
        return weights

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if self.reject_below and self.reject_below > self.accept_at:
            raise make_key_error(
                "reject_below", f"is above `accept_at`, which is {self.accept_at}."
            )
        if len(set(self.judge)) < len(self.judge):
            raise make_key_error("judge", "names one judge twice.")
        if self.api_key_env and len(self.api_key_env) != sum(map(is_url, self.judge)):
            raise make_key_error(
                "api_key_env", 'needs one name for each URL, or "" where it has no key.'
            )
        return self
