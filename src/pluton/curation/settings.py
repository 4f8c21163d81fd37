"""Settings for curation: the sources, rules and thresholds."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from pluton.core.errors import format_suggestion
from pluton.core.settings import (
    Count,
    NamedFunction,
    NotFingerprinted,
    RecipePath,
    Settings,
    UnitFraction,
    as_list,
)
from pluton.data.language import GRANITE_LANGUAGES, KNOWN_LANGUAGES
from pluton.data.settings import ChatFields, ChatSource, DataSource, build_source_list_schema
from pluton.judge.settings import JudgeSettings

CurationStep = Literal[
    "normalise",
    "undesirable",
    "role_order",
    "empty",
    "cut_off",
    "length",
    "repetition",
    "template_tokens",
    "tool_calls",
    "language",
    "duplicate",
]


def _validate_language_code(code: str) -> str:
    if code.lower() not in KNOWN_LANGUAGES:
        raise ValueError(
            f"should be an ISO 639-1 code ({format_suggestion(code, GRANITE_LANGUAGES)})"
        )
    return code.lower()


CurationSteps = Annotated[list[CurationStep], BeforeValidator(as_list)]
RuleFunctions = Annotated[list[NamedFunction], BeforeValidator(as_list)]
# YAML reads Norwegian's bare `no` as a boolean.
Language = Annotated[
    str,
    BeforeValidator(lambda code: "no" if code is False else code),
    AfterValidator(_validate_language_code),
]


class CurateSource(ChatSource):
    name: str | None = None  # None is each file's relative path
    rules: RuleFunctions = []
    skip: CurationSteps = []


class RuleSettings(Settings):
    rules: RuleFunctions = []
    skip: CurationSteps = []
    max_chars: Count = 500_000  # about 128K tokens
    min_reply_chars: Count = 1
    max_repetition: UnitFraction = 0.6
    require_tools: bool = False
    languages: Annotated[list[Language], BeforeValidator(as_list), Field(min_length=1)] | None = (
        None
    )
    max_overlap: Annotated[UnitFraction, Field(lt=1)] = 0.5
    near_duplicates: Annotated[UnitFraction, Field(ge=0.3)] | None = None  # a Jaccard similarity


class CurateSettings(RuleSettings, JudgeSettings):
    data: Annotated[
        list[CurateSource | Path], build_source_list_schema(CurateSource), Field(min_length=1)
    ]
    fields: ChatFields = {}
    decontaminate: (
        Annotated[list[DataSource | Path], build_source_list_schema(DataSource)] | None
    ) = None
    shards: Count | None = None  # None makes them about 256 MB of text each

    # These affect how the job runs, not its result.
    workers: Annotated[Count | None, NotFingerprinted] = None
    cache: Annotated[RecipePath | None, NotFingerprinted] = None

    def resolve_sources(self) -> list[CurateSource]:
        """Returns the sources, each merged with the top-level `fields`, `rules` and `skip`."""
        return [
            source.model_copy(
                update={"rules": self.rules + source.rules, "skip": self.skip + source.skip}
            )
            for source in CurateSource.from_entries(self.data, self.fields)
        ]
