"""`pluton init` and `pluton schema`."""

from pathlib import Path
from typing import Annotated

import typer

import pluton
from pluton.recipe.builtin import BUILT_IN

_NAMES = ", ".join(BUILT_IN)


def init(
    name: Annotated[str, typer.Argument(help=f"Name of a built-in recipe: {_NAMES}.")],
    out: Annotated[Path | None, typer.Option(help="Output directory. By default, ./NAME.")] = None,
) -> None:
    """Write an editable copy of a built-in recipe and its data."""
    print(pluton.init(name, out))


def schema() -> None:
    """Print the JSON schema of a recipe, for an editor."""
    from pluton.recipe.schema import generate_schema_text

    print(generate_schema_text(), end="")
