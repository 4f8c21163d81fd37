"""Interprets the inputs and outputs of a task that names a function."""

import ast
import json
import re
from decimal import Decimal
from typing import Any

from pluton.core.errors import UserError
from pluton.data.formats.tool_formats import decode_json_field

Signature = tuple[list[str], str]  # the annotations of the parameters and of the result

_SEQUENCE_ANNOTATION = re.compile(r"list|tuple|sequence|node", re.I)


def decode_json(value: Any, key: str) -> Any:
    """Extends `decode_json_field` to integers beyond Python's limit of 4,300 digits."""
    try:
        return decode_json_field(value, key)
    except UserError as error:
        try:
            return json.loads(value, parse_int=lambda digits: int(Decimal(digits)))
        except ValueError, RecursionError:
            raise error from None


def parse_signature(starter_code: str, name: str) -> Signature | None:
    if not (match := re.search(rf"^[ \t]*(def {name}\([^()]*\)[^:\n]*:)", starter_code, re.M)):
        return None
    try:
        function: Any = ast.parse(f"{match[1]} ...").body[0]
    except SyntaxError:
        return None
    nodes = [a.annotation for a in function.args.args if a.arg != "self"] + [function.returns]
    *parameters, result = (ast.unparse(node) if node else "" for node in nodes)
    return parameters, result


def select_conversions(signature: Signature | None, outputs: list[Any]) -> Signature | None:
    """Returns the annotations that need a conversion from or to JSON, or None if none does."""
    if not signature:
        return None
    *parameters, result = (
        text if re.search("(List|Tree)Node", text) else "" for text in (*signature[0], signature[1])
    )
    if signature[1] == "None" and parameters and any(o not in (None, [None]) for o in outputs):
        result = "None"  # the function mutates its first argument, which is the output
    return (parameters, result) if result or any(parameters) else None


def list_output_candidates(outputs: list[Any], signature: Signature | None) -> list[list[Any]]:
    """Returns the interpretations of `outputs`, since APPS wraps each in a list in some tasks."""
    lists = [output for output in outputs if isinstance(output, list)]
    if not lists or any(len(output) != 1 for output in lists):
        return [outputs]
    unwrapped = [output[0] if isinstance(output, list) else output for output in outputs]
    if len(lists) < len(outputs) and len(set(map(type, unwrapped))) > 1:
        return [outputs]  # such as a list or None
    if signature and signature[1] and not any(isinstance(item, list) for item in unwrapped):
        is_sequence = _SEQUENCE_ANNOTATION.search(signature[1]) or signature[1] == "None"
        return [outputs if is_sequence else unwrapped]
    return [unwrapped, outputs]


def normalize_apps_cases(tests: list[Any]) -> Any:
    """Strips the literal quotes in some APPS rows' strings, and restores integer dict keys."""

    def collect_strings(value: Any) -> list[str]:
        if isinstance(value, list):
            return [text for item in value for text in collect_strings(item)]
        return [value] if isinstance(value, str) else []

    is_quoted = all(re.fullmatch(r'"[^"]*"', text) for text in collect_strings(tests))

    def strip_quotes(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(strip_quotes, value))
        return value[1:-1] if is_quoted and isinstance(value, str) else value

    inputs, outputs = strip_quotes(tests)
    dict_inputs = [
        item for item in inputs if isinstance(item, list) and item and type(item[0]) is dict
    ]
    if all(re.fullmatch(r"0|-?[1-9][0-9]{0,99}", key) for item in dict_inputs for key in item[0]):
        for item in dict_inputs:
            item[0] = {int(key): value for key, value in item[0].items()}
    return inputs, outputs
