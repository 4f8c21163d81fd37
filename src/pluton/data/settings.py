"""Settings for a recipe's data source: a path, or a mapping with per-source options."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, GetPydanticSchema, ValidationInfo
from pydantic_core import core_schema

from pluton.core.settings import DataFiles, Settings, as_list, resolve_data_path
from pluton.data.formats.conversations import CHAT_KEYS, validate_field_names

ChatFields = Annotated[
    dict[str, str], AfterValidator(lambda raw_value: validate_field_names(raw_value, CHAT_KEYS))
]


class DataSource(Settings):
    data: DataFiles
    fields: dict[str, str] = {}

    @classmethod
    def from_entries(cls, entries: Sequence[Self | Path], fields: dict[str, str]) -> list[Self]:
        """Converts paths to sources. `fields` is the default for sources that do not set it."""
        sources = [cls.model_construct(data=[e]) if isinstance(e, Path) else e for e in entries]
        return [
            source
            if "fields" in source.model_fields_set
            else source.model_copy(update={"fields": fields})
            for source in sources
        ]


class ChatSource(DataSource):
    fields: ChatFields = {}


def build_source_list_schema(source: type[DataSource]) -> GetPydanticSchema:
    """Validates one entry or a list of them. A union would report each error twice."""

    def validate_source_entry(raw_value: Any, info: ValidationInfo) -> DataSource | Path:
        if isinstance(raw_value, dict):
            return source.model_validate(raw_value, context=info.context)
        if not isinstance(raw_value, str | Path):
            raise ValueError("should be a path, or a mapping with `data`")
        return resolve_data_path(Path(raw_value), info)

    entries = core_schema.list_schema(
        core_schema.with_info_plain_validator_function(validate_source_entry)
    )
    return GetPydanticSchema(
        lambda *_: core_schema.no_info_before_validator_function(as_list, entries)
    )
