"""Bounds the work of JSON Schema validation, which cannot be interrupted once it has started.

With `$ref`, a schema of a few kilobytes can apply its subschemas exponentially many times.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

_MAX_EVALUATION_COUNT = 1_000_000
_MAX_EXPANSION_COUNT = 20_000  # evaluations of one value, without those of its children
_LINEAR_FACTOR = 20  # evaluations for each distinct pair of subschema and value
_REFERENCE_KEYS = ("$ref", "$dynamicRef", "$recursiveRef")
_IN_PLACE_KEYS = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else")
_UNEVALUATED_KEYS = ("unevaluatedProperties", "unevaluatedItems")
_UNEVALUATED_FACTOR = 3  # these keywords evaluate their sibling subschemas again
_ROOT_URI = "https://schema.invalid/"  # a base for relative references; never fetched

type Schema = dict[str, Any]


class SchemaCostError(ValueError):
    """Validation would take too long."""


def may_be_expensive(schema_json: str) -> bool:
    """Without these keywords, the cost is at most the schema's size times the value's size."""
    return any(key in schema_json for key in (*_REFERENCE_KEYS, *_UNEVALUATED_KEYS))


class SchemaCost:
    """Counts subschema evaluations with memoization, so the count itself takes polynomial time."""

    def __init__(self, root: Schema) -> None:
        """Raises SchemaCostError if a subschema is too expensive for any value."""
        self._root = root
        self._schemas: list[tuple[Schema, str]] = []
        self._resources: dict[str, Any] = {_ROOT_URI: root}
        self._anchors: dict[str, list[Schema]] = defaultdict(list)
        self._index_schemas(root, _ROOT_URI)
        self._in_place = {id(s): list(self._list_in_place(s, base)) for s, base in self._schemas}
        counts: dict[tuple[int, int], int] = {}
        for schema, _ in self._schemas:
            if self._count_safely(schema, None, counts) > _MAX_EXPANSION_COUNT:
                raise SchemaCostError(
                    f"the schema expands to over {_MAX_EXPANSION_COUNT:,} subschemas for one value"
                )

    def validate_cost(self, value: Any) -> None:
        counts: dict[tuple[int, int], int] = {}
        count = self._count_safely(self._root, value, counts)
        if count > max(_MAX_EVALUATION_COUNT, _LINEAR_FACTOR * len(counts)):
            raise SchemaCostError(
                f"validation needs over {_MAX_EVALUATION_COUNT:,} subschema evaluations"
            )

    def _index_schemas(self, node: Any, base: str) -> None:
        if isinstance(node, dict):
            if isinstance(identifier := node.get("$id", node.get("id")), str):
                base, fragment = urldefrag(urljoin(base, identifier))
                self._resources.setdefault(base, node)
                if fragment:
                    self._anchors[fragment].append(node)
            for key in ("$anchor", "$dynamicAnchor"):
                if isinstance(node.get(key), str):
                    self._anchors[node[key]].append(node)
            self._schemas.append((node, base))
        if isinstance(node, dict | list):
            for child in node.values() if isinstance(node, dict) else node:
                self._index_schemas(child, base)

    def _resolve_reference(self, reference: str, base: str) -> list[Any]:
        """The validator reports a reference that does not resolve."""
        uri, fragment = reference.partition("#")[::2]
        if fragment and not fragment.startswith("/"):
            return self._anchors.get(fragment, [])
        # Drafts differ on whether `id` starts a resource, so the root is the fallback.
        for node in (self._resources.get(urljoin(base, uri)), None if uri else self._root):
            try:
                for token in unquote(fragment).split("/")[1:]:
                    key = token.replace("~1", "/").replace("~0", "~")
                    node = node[int(key)] if isinstance(node, list) else node[key]  # type: ignore[index]
            except LookupError, TypeError, ValueError:
                continue
            return [node]
        return []

    def _list_in_place(self, schema: Schema, base: str) -> Iterator[Schema]:
        """Yields the subschemas that apply to the same value as `schema`."""
        nodes = [schema.get(key) for key in _IN_PLACE_KEYS]
        for key in _REFERENCE_KEYS:
            if isinstance(schema.get(key), str):
                nodes += self._resolve_reference(schema[key], base)
        for key in ("dependentSchemas", "dependencies"):
            nodes += _get_mapping(schema, key).values()
        return _flatten_schemas(nodes)

    def _count_safely(self, schema: Schema, value: Any, counts: dict[tuple[int, int], int]) -> int:
        try:
            return self._count_evaluations(schema, value, counts)
        except RecursionError:
            raise SchemaCostError(
                "the schema's `$ref`s form a cycle, or are nested too deeply"
            ) from None

    def _count_evaluations(
        self, schema: Schema, value: Any, counts: dict[tuple[int, int], int]
    ) -> int:
        if (key := (id(schema), id(value))) not in counts:
            count = 1
            for subschema in self._in_place[id(schema)]:
                count += self._count_evaluations(subschema, value, counts)
            if any(name in schema for name in _UNEVALUATED_KEYS):
                count *= _UNEVALUATED_FACTOR
            for nodes, child in _list_children(schema, value):
                for subschema in _flatten_schemas(nodes):
                    count += self._count_evaluations(subschema, child, counts)
            counts[key] = count
        return counts[key]


def _list_children(schema: Schema, value: Any) -> Iterator[tuple[list[Any], Any]]:
    """Yields each child of `value` with the subschemas that may apply to it."""
    if isinstance(value, dict):
        properties = _get_mapping(schema, "properties")
        shared = [*_get_mapping(schema, "patternProperties").values(), schema.get("propertyNames")]
        fallback = [schema.get("additionalProperties"), schema.get("unevaluatedProperties")]
        for name, child in value.items():
            yield shared + ([properties[name]] if name in properties else fallback), child
    elif isinstance(value, list):
        items = schema.get("items")
        prefix = items if isinstance(items, list) else schema.get("prefixItems")
        prefix = prefix if isinstance(prefix, list) else []
        shared = [schema.get(key) for key in ("contains", "additionalItems", "unevaluatedItems")]
        shared += [items] if isinstance(items, dict) else []
        for index, child in enumerate(value):
            yield shared + prefix[index : index + 1], child


def _get_mapping(schema: Schema, key: str) -> dict[str, Any]:
    return value if isinstance(value := schema.get(key), dict) else {}


def _flatten_schemas(nodes: list[Any]) -> Iterator[Schema]:
    for node in nodes:
        for item in node if isinstance(node, list) else (node,):
            if isinstance(item, dict):
                yield item
