"""Normalizes the JSON schemas in real tool datasets, and validates arguments against them."""

import json
from functools import lru_cache
from typing import Any

import jsonschema_rs
import msgspec

from pluton.core.messages import ToolCall
from pluton.data.formats.schema_cost import SchemaCost, SchemaCostError, may_be_expensive

# Tool sets such as BFCL and xLAM name Python's types.
_TYPE_ALIASES = {
    **{
        name: name for name in ("object", "array", "string", "integer", "number", "boolean", "null")
    },
    **{"dict": "object", "list": "array", "tuple": "array", "str": "string"},
    **{"int": "integer", "float": "number", "double": "number", "bool": "boolean"},
}
_SUBSCHEMA_KEYS = ("items", "additionalProperties", "not")
_SUBSCHEMA_LIST_KEYS = ("anyOf", "oneOf", "allOf", "prefixItems")
_SUBSCHEMA_MAP_KEYS = ("properties", "$defs", "definitions")
_OPEN_OBJECT_KEYS = {"additionalProperties", "patternProperties", "$ref", *_SUBSCHEMA_LIST_KEYS}


class SchemaValidator:
    """Validates with bounded work: it raises SchemaCostError instead of taking exponential time."""

    def __init__(self, schema: Any) -> None:
        self._cost = SchemaCost(schema) if may_be_expensive(json.dumps(schema)) else None
        self._validator = jsonschema_rs.validator_for(schema, offline=True, validate_formats=False)

    def validate(self, value: Any) -> None:
        """Raises ValueError with the first violation."""
        if self._cost:
            self._cost.validate_cost(value)
        self._validator.validate(value)

    def is_valid(self, value: Any) -> bool:
        if self._cost:
            self._cost.validate_cost(value)
        return self._validator.is_valid(value)


def find_argument_error(call: ToolCall, parameters: Any) -> tuple[str, str] | None:
    try:
        validator = _build_validator(msgspec.json.encode(parameters or {}))
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        return "bad_tool_schema", getattr(error, "message", str(error))
    try:
        validator.validate(call.arguments)
    except SchemaCostError as error:
        return "bad_tool_schema", str(error)
    except ValueError as error:
        path = ".".join(map(str, getattr(error, "instance_path", ())))
        return "bad_arguments", f"{path}: " * bool(path) + getattr(error, "message", str(error))
    return None


@lru_cache(maxsize=1024)
def _build_validator(parameters: bytes) -> SchemaValidator:
    schema = normalize_parameters_schema(msgspec.json.decode(parameters))
    if "properties" in schema and not schema.keys() & _OPEN_OBJECT_KEYS:
        schema["additionalProperties"] = False  # reject arguments that the tool does not declare
    return SchemaValidator(schema)


def normalize_parameters_schema(schema: Any) -> dict[str, Any]:
    """Returns a tool's `parameters` as valid JSON Schema."""
    if not isinstance(schema, dict):
        raise ValueError("its `parameters` are not an object")
    if (
        schema
        and all(isinstance(v, dict) for v in schema.values())
        and not schema.keys() & _SUBSCHEMA_MAP_KEYS
    ):
        schema = {"properties": schema}  # xLAM omits the `properties` wrapper
    return _normalize_schema(schema)


def _normalize_schema(schema: Any) -> Any:
    """Fixes the common, unambiguous mistakes in tool schemas."""
    if not isinstance(schema, dict):
        return schema
    fixed: dict[str, Any] = {}
    for key, value in schema.items():
        if key == "type" and isinstance(value, str):
            if name := _TYPE_ALIASES.get(value.lower().partition("[")[0].partition(",")[0]):
                fixed[key] = name
        elif key == "items" and isinstance(value, list):
            fixed["prefixItems"] = list(map(_normalize_schema, value))
        elif key in _SUBSCHEMA_LIST_KEYS and isinstance(value, list):
            fixed[key] = list(map(_normalize_schema, value))
        elif key in _SUBSCHEMA_MAP_KEYS and isinstance(value, dict):
            fixed[key] = {name: _normalize_schema(item) for name, item in value.items()}
        elif key in _SUBSCHEMA_KEYS:
            fixed[key] = _normalize_schema(value)
        elif key == "const" or (
            key != "$schema"
            and value is not None
            and not (key == "required" and isinstance(value, bool))
        ):
            fixed[key] = value
    if schema.get("nullable") is True and isinstance(fixed.get("type"), str):
        fixed["type"] = [fixed["type"], "null"]
    return fixed


def strip_null_padding(schema: Any) -> Any:
    """Removes the nulls that Parquet adds for the keys of other rows' schemas."""
    if isinstance(schema, list):
        return list(map(strip_null_padding, schema))
    if not isinstance(schema, dict):
        return schema
    may_be_null = any(key == "const" and schema.get("type") in (None, "null") for key in schema)
    return {
        key: value if key in ("const", "enum", "default") else strip_null_padding(value)
        for key, value in schema.items()
        if value is not None or (key == "const" and may_be_null)
    }
