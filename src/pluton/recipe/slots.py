"""Slots: named placeholders in a recipe for the user's data, judges and environments."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from pluton.core.errors import UserError, format_suggestion
from pluton.core.settings import Settings, as_list
from pluton.recipe.edits import list_mapping_entries, prune_gates_of_removed_evals
from pluton.recipe.yaml_reader import LocatedMapping, format_key_location, validate_settings

SLOT_NAME = r"[a-z][a-z0-9_]*"

SlotValues = dict[str, tuple[Any, str]]  # each slot's value and source location

_REMOVED = object()


class Slot(Settings):
    takes: str
    optional: bool = False
    default: Any = None  # applies only if it is set explicitly

    @property
    def accepts_off(self) -> bool:
        """YAML parses `off` as `false`, which is an ordinary value for a boolean slot."""
        return self.optional or isinstance(self.default, bool)


def _parse_slot(raw_value: Any) -> Any:
    return {"takes": raw_value} if isinstance(raw_value, str) else raw_value


class Slots(Settings):
    slots: dict[
        Annotated[str, Field(pattern=f"^{SLOT_NAME}$")],
        Annotated[Slot, BeforeValidator(_parse_slot)],
    ] = {}
    fill: dict[str, Any] = {}


def fill_slots(values: LocatedMapping) -> None:
    """Substitutes each `$name` with its `fill` value, and removes the `slots` and `fill` keys."""
    slot_values, unfilled = _resolve_slots(values)
    if unfilled:
        raise UserError(_format_unfilled_error(values.location, unfilled))
    for key in Slots.model_fields:
        values.pop(key, None)
    _substitute_slots(values, slot_values)


def _resolve_slots(values: LocatedMapping) -> tuple[SlotValues, dict[str, Slot]]:
    """Removes what uses a disabled slot. Returns the slot values, and the unfilled slots."""
    slot_keys = {key: values[key] for key in Slots.model_fields if values.get(key) is not None}
    slots = validate_settings(Slots, values, slot_keys).slots
    slot_values = _collect_slot_values(values, slots)
    if not slots:
        return {}, {}
    disabled = {
        name for name, (value, _) in slot_values.items() if _is_off(value) and slots[name].optional
    }
    _disable_slots(values, disabled)
    used = set()
    for text in _iter_slot_references(
        [value for key, value in values.items() if key not in Slots.model_fields]
    ):
        if text[1:] not in slots:
            raise UserError(
                f"{text.location}: `{text}` is not a slot. {format_suggestion(text[1:], slots)}"
            )
        used.add(text[1:])
    return slot_values, {
        name: slot for name, slot in slots.items() if name in used - slot_values.keys()
    }


def _is_off(value: Any) -> bool:
    return value is False or value == "off"


def _collect_slot_values(values: LocatedMapping, slots: dict[str, Slot]) -> SlotValues:
    """The precedence is: exact name, default, then the first of the narrowest patterns."""
    fill = values.get("fill") or LocatedMapping()
    slot_values: SlotValues = {}
    matches = {key: [name for name in slots if fnmatchcase(name, key)] for key in fill}
    for key in sorted(fill, key=lambda key: len(matches[key]))[::-1]:
        value, location = fill[key], format_key_location(values, ["fill", key])
        if not (names := matches[key]):
            hint = format_suggestion(key, slots) if slots else "The recipe has none."
            raise UserError(f"{location}: there is no such slot. {hint}")
        if key in slots and _is_off(value) and not slots[key].accepts_off:
            raise UserError(f"{location}: cannot be off. It takes {slots[key].takes}.")
        if value is not None:
            applicable = [name for name in names if slots[name].optional or not _is_off(value)]
            slot_values |= dict.fromkeys(applicable, (value, fill.key_locations[key]))
    for name, slot in slots.items():
        if fill.get(name) is not None:
            slot_values[name] = fill[name], fill.key_locations[name]
        elif "default" in slot.model_fields_set:
            slot_values[name] = slot.default, values["slots"][name].key_locations["default"]
    return slot_values


def format_fill_template(values: LocatedMapping) -> str:
    """Returns a YAML `fill` block of the unfilled slots, to append to a recipe without one."""
    lines = [
        f"  {name}:  # {slot.takes}{'; or `off`' * slot.optional}\n"
        for name, slot in _resolve_slots(values)[1].items()
    ]
    return "".join(["\nfill:\n", *lines]) if lines else ""


def _format_unfilled_error(recipe: str, unfilled: dict[str, Slot]) -> str:
    width, lines = max(map(len, unfilled)), [f"{recipe} has slots to fill."]
    for optional, title in ((False, "Required:"), (True, "To fill, or to set to `off`:")):
        if group := {name: slot for name, slot in unfilled.items() if slot.optional == optional}:
            lines += [title, *(f"  {name:{width}}  {slot.takes}" for name, slot in group.items())]
    lines.append("Give each under `fill:` in your recipe, or as `--set fill.NAME=VALUE`.")
    if any(slot.optional for slot in unfilled.values()):
        lines.append("`--set 'fill.*=off'` switches off all the optional ones that are left.")
    return "\n".join(lines)


def _parse_slot_reference(value: Any) -> str | None:
    return value[1:] if isinstance(value, str) and re.fullmatch(rf"\${SLOT_NAME}", value) else None


def _iter_slot_references(value: Any) -> Iterator[Any]:
    if _parse_slot_reference(value):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_slot_references(item)


def _substitute_slots(value: Any, slot_values: SlotValues) -> None:
    if isinstance(value, LocatedMapping):
        for key, item in value.items():
            if (name := _parse_slot_reference(item)) and name in slot_values:
                value.put(key, *slot_values[name])
            else:
                _substitute_slots(item, slot_values)
    elif isinstance(value, list):
        items = []
        for item in value:
            if (name := _parse_slot_reference(item)) and name in slot_values:
                items += [
                    element for element in as_list(slot_values[name][0]) if element is not None
                ]
            else:
                _substitute_slots(item, slot_values)
                items.append(item)
        value[:] = items


def _disable_slots(values: LocatedMapping, disabled: set[str]) -> None:
    """Also removes references to removed sources, and stages that are left without data."""
    if not disabled:
        return
    texts, chats = _list_source_names(values)
    with prune_gates_of_removed_evals(values):
        for key in values.keys() - Slots.model_fields.keys():
            if _remove_disabled(values[key], disabled, key) is _REMOVED:
                del values[key]
    remaining_texts, remaining_chats = _list_source_names(values)
    texts, chats = texts - remaining_texts, chats - remaining_chats
    for stage in list_mapping_entries(values, "stages"):
        data_keys = [key for key in ("mix", "data") if stage.get(key)]
        for name in texts if isinstance(stage.get("mix"), dict) else ():
            stage["mix"].pop(name, None)
        for entry in list_mapping_entries(stage, "data"):
            if str(entry.get("source")) in chats:
                stage["data"] = [other for other in as_list(stage["data"]) if other is not entry]
        if not all(stage[key] for key in data_keys):
            values["stages"] = [other for other in as_list(values["stages"]) if other is not stage]


def _list_source_names(values: LocatedMapping) -> tuple[set[str], set[str]]:
    """Returns the names of the text sources, and of the chat sources of `curate` stages."""
    stages = list_mapping_entries(values, "stages")
    texts = {
        name
        for mapping in (values, *stages)
        for s in list_mapping_entries(mapping, "sources")
        for name in s
    }
    named = [
        entry
        for stage in stages
        for entry in list_mapping_entries(stage, "data")
        if "name" in entry
    ]
    return texts, {str(entry["name"]) for entry in named}


def _remove_disabled(value: Any, disabled: set[str], key: Any = None) -> Any:
    """Removes each list entry or source that references a disabled slot."""
    if isinstance(value, list) and value:
        value[:] = [item for item in value if _remove_disabled(item, disabled) is not _REMOVED]
        return value or _REMOVED
    if isinstance(value, dict):
        removed = [
            name
            for name, item in value.items()
            if _remove_disabled(item, disabled, name) is _REMOVED
        ]
        if removed and key != "sources":
            return _REMOVED
        for name in removed:
            del value[name]
    return _REMOVED if _parse_slot_reference(value) in disabled else value
