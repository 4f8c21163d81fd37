"""Settings that select the curation rules for a source of pre-training documents."""

from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field

from pluton.core.settings import Count, Settings, UnitFraction, as_list
from pluton.curation.settings import Language
from pluton.data.settings import DataSource, build_source_list_schema


class DocumentFilters(Settings):
    """Every filter is off by default, because most corpora are already cleaned."""

    min_chars: Count = 1
    max_repetition: UnitFraction | None = None
    languages: Annotated[list[Language], BeforeValidator(as_list)] = []
    decontaminate: Annotated[list[DataSource | Path], build_source_list_schema(DataSource)] = []
    max_overlap: Annotated[UnitFraction, Field(lt=1)] = 0.5
    duplicates: bool = False
    near_duplicates: Annotated[UnitFraction, Field(ge=0.3)] | None = None
