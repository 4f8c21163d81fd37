"""`pluton init`: writes a built-in recipe and its data to a directory."""

from pathlib import Path

from pluton.core.errors import UserError
from pluton.core.files import write_text_atomically
from pluton.core.process import settings_scope
from pluton.recipe.builtin import (
    build_recipe_files,
    has_content,
    unpack_builtin,
    validate_builtin_name,
)
from pluton.recipe.extends import read_extended_recipe
from pluton.recipe.schema import generate_schema_text
from pluton.recipe.slots import format_fill_template

SCHEMA_FILE = "pluton.schema.json"


@settings_scope()
def init(name: str, out: str | Path | None = None) -> Path:
    """Writes a built-in recipe and its files to a directory, and returns the recipe's path."""
    validate_builtin_name(name)
    directory, recipe = Path(out or name), f"{name}.yaml"
    header = f"# yaml-language-server: $schema={SCHEMA_FILE}\n"
    texts = {
        file: header * file.endswith(".yaml") + text
        for file, text in build_recipe_files(name).items()
    }
    texts[recipe] += format_fill_template(read_extended_recipe(unpack_builtin(name)))
    for file, text in reversed(texts.items()):
        # Two recipes in one directory may share a file.
        if (directory / file).exists() and (
            file == recipe or not has_content(directory / file, text)
        ):
            raise UserError(f"{directory / file} already exists. Choose another --out.")
    for file, text in ({SCHEMA_FILE: generate_schema_text()} | texts).items():
        write_text_atomically(directory / file, text)
    return directory / recipe
