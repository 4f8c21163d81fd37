"""Finds the types and values that a JSON Schema allows, to parse unquoted XML tool arguments."""

from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_VALUES_BY_TYPE: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}


def get_schema_field(schema: Schema, key: str, expected_type: type) -> Any:
    """Returns `schema[key]`, or an empty `expected_type` if a client sent another type."""
    return schema[key] if isinstance(schema.get(key), expected_type) else expected_type()


def _resolve_reference(reference: str, root: Schema) -> Any:
    target = root
    for key in unquote(reference).split("/")[1:]:
        target = get_schema_field(target, key.replace("~1", "/").replace("~0", "~"), dict)
    return target if reference.startswith("#") else None


def _list_branches(schema: Any, root: Schema) -> list[Schema]:
    """Flattens `anyOf`, `oneOf`, `allOf` and `$ref` into a list of alternative schemas."""
    branches, pending, seen = [], [schema], set()
    while pending:
        if not isinstance(branch := pending.pop(), dict) or id(branch) in seen:
            continue
        seen.add(id(branch))
        children = [
            item
            for key in ("anyOf", "oneOf", "allOf")
            for item in get_schema_field(branch, key, list)
        ]
        children += (
            [_resolve_reference(reference, root)]
            if (reference := get_schema_field(branch, "$ref", str))
            else []
        )
        branches += [branch] if not children or _get_enum_values(branch) or "type" in branch else []
        pending += children
    return branches


def _get_enum_values(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else get_schema_field(schema, "enum", list)


def _get_declared_types(schema: Schema) -> set[str]:
    return {
        *map(str, get_schema_field(schema, "type", list)),
        get_schema_field(schema, "type", str),
    } - {""}


def get_allowed_types(schema: Any, root: Schema) -> set[str]:
    return {
        name
        for branch in _list_branches(schema, root)
        for name in (
            *_get_declared_types(branch),
            *(_TYPE_NAMES[type(value)] for value in _get_enum_values(branch)),
        )
    }


def get_allowed_values(schema: Any, root: Schema) -> list[Any] | None:
    """Returns every allowed value, or None if they cannot be enumerated."""
    values: list[Any] = []
    for branch in _list_branches(schema, root):
        types = sorted(_get_declared_types(branch))
        if not _get_enum_values(branch) and not (types and set(types) <= _VALUES_BY_TYPE.keys()):
            return None
        values += _get_enum_values(branch) or [
            value for name in types for value in _VALUES_BY_TYPE[name]
        ]
    return values
