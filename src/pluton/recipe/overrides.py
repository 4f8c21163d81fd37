"""Implements `--set KEY=VALUE`, where KEY may contain patterns."""

import re
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from fnmatch import fnmatchcase
from typing import Any

from pluton.core.errors import UserError, format_suggestion
from pluton.core.settings import Settings, as_list
from pluton.recipe.edits import prune_gates_of_removed_evals
from pluton.recipe.yaml_reader import LocatedMapping, RecipeOrigin, list_entry_names, parse_value

# Maps a list's key to its entries' discriminator key, and to the settings class of each kind.
KindRegistry = Mapping[str, tuple[str, Mapping[str, type[Settings]]]]
OverrideTarget = tuple[Any, Any]  # a mapping or a list, and a key in it


def apply_override(
    values: LocatedMapping, setting: str, origin: RecipeOrigin, kinds: KindRegistry
) -> None:
    path, equals, text = setting.partition("=")
    if not equals or not path:
        raise UserError("expected KEY=VALUE, as in stages.sft.lr=1e-5.")
    segments, value = path.strip().split("."), parse_value(text)
    # An empty value is more likely an unset shell variable than a request for the default.
    removes = value is None and bool(text.strip())
    only_removes = removes and any(map(_is_pattern, segments))
    targets = list(_TargetFinder(origin, kinds, only_removes).find_targets(values, segments))
    if not targets:
        raise UserError(f"nothing in the recipe matches `{path}`.")
    with (
        prune_gates_of_removed_evals(values) if removes or segments == ["evals"] else nullcontext()
    ):
        for container, key in reversed(targets):
            if removes and (isinstance(container, list) or key in container):
                del container[key]
            elif isinstance(container, list):
                container[key] = origin.attach_locations(value)
            else:
                container.put(key, origin.attach_locations(value), origin.name)


def _is_pattern(segment: str) -> bool:
    return bool(re.search(r"[*?]|^(kind|env):", segment))


class _TargetFinder:
    def __init__(self, origin: RecipeOrigin, kinds: KindRegistry, only_existing: bool) -> None:
        self._origin, self._kinds, self._only_existing = origin, kinds, only_existing

    def find_targets(
        self, container: Any, segments: list[str], name: str = "", is_wildcard: bool = False
    ) -> Iterator[OverrideTarget]:
        """`name` is the key of `container` in its parent."""
        segment, *rest = segments
        is_wildcard = is_wildcard or _is_pattern(segment)
        # Under `fill`, a pattern is stored unexpanded, and later matches the unfilled slots.
        for key in (
            [segment] if name == "fill" else self._match_keys(container, segment, is_wildcard)
        ):
            if self._only_existing and isinstance(container, dict) and key not in container:
                continue
            if not rest:
                yield container, key
                continue
            if isinstance(container, LocatedMapping) and container.get(key) is None:
                if key != "fill" and any(map(_is_pattern, rest)):
                    continue
                container.put(key, LocatedMapping(self._origin.name), self._origin.name)
            if key in ("envs", "rewards") and _is_pattern(rest[0]):
                container[key] = as_list(container[key])  # a single entry may omit the list
            if not is_wildcard or self._accepts_key(container[key], rest[0], name):
                yield from self.find_targets(container[key], rest, str(key), is_wildcard)

    def _accepts_key(self, entry: Any, key: str, list_key: str) -> bool:
        if _is_pattern(key) or not isinstance(entry, dict) or list_key not in self._kinds:
            return True
        tag, classes = self._kinds[list_key]
        kind = classes.get(str(entry.get(tag)))
        return kind is not None and key in kind.get_known_keys()

    def _match_keys(self, container: Any, segment: str, is_wildcard: bool) -> list[Any]:
        if isinstance(container, dict):
            if _is_pattern(segment):
                return [key for key in container if fnmatchcase(str(key), segment)]
            return [segment]
        if not isinstance(container, list):
            if is_wildcard:
                return []  # for example, a `$slot` reference
            raise UserError(f"{container!r} is not a mapping or a list, so it has no `{segment}`.")
        names = list_entry_names(container)
        if _is_pattern(segment):
            return [
                index
                for index, entry in enumerate(container)
                if _matches_entry(entry, names[index], segment)
            ]
        if segment in names:
            return [names.index(segment)]
        if segment.isdecimal() and int(segment) < len(container):
            return [int(segment)]
        if is_wildcard:
            return []
        raise UserError(f"nothing is named `{segment}`. {format_suggestion(segment, names)}")


def _matches_entry(entry: Any, name: str, segment: str) -> bool:
    tag, colon, pattern = segment.partition(":")
    if not colon:
        return fnmatchcase(name, segment)
    return isinstance(entry, dict) and fnmatchcase(str(entry.get(tag)), pattern)
