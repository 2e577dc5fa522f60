"""Converts values, as people type them, to the type of their key."""

import reprlib
from ast import literal_eval
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from selftrain_det.config.keys import KEYS
from selftrain_det.utils.errors import UserError

type _Item = str | int | float | list[str | int | float]
_INFERRED_TYPES = {tuple: tuple[_Item, ...], list: list[_Item], type(None): float | None}
_TYPE_NAMES = {"integer": "an integer", "number": "a number", "boolean": "True or False"}
_BOUND_NAMES = {
    "minimum": "at least",
    "exclusiveMinimum": "above",
    "maximum": "at most",
    "exclusiveMaximum": "below",
}


def convert_value(key: str, value: object, default: object, *, check_range: bool = True) -> Any:
    """Return `value` as the type that `key` declares, or else as the type of `default`."""
    annotation: object = _INFERRED_TYPES.get(type(default), type(default))
    if key in KEYS and (check_range or isinstance(value, bool)):
        annotation = KEYS[key].annotation
    parsed = str(value) if isinstance(value, Path) else value
    if isinstance(default, str):
        parsed = default if parsed is None else parsed
    elif isinstance(parsed, str):
        parsed = _parse_literal(parsed)
    if isinstance(default, tuple | list):
        items = parsed if isinstance(parsed, tuple | list) else [parsed]
        parsed = [str(x) if isinstance(x, Path) else x for x in items if x not in ("", None)]
    try:
        return _get_adapter(annotation).validate_python(parsed)
    except ValidationError as error:
        allowed = describe_type(annotation)
        raise UserError(f"{key} is {reprlib.repr(parsed)}, but it must be {allowed}.") from error


def describe_type(annotation: object) -> str:
    """The allowed values in words, such as "an integer, at least 1"."""
    schema = _get_adapter(annotation).json_schema()

    def describe(node: Mapping[str, Any]) -> str:
        if "$ref" in node:
            return describe(schema["$defs"][node["$ref"].rpartition("/")[2]])
        if "anyOf" in node:
            return " or ".join(map(describe, node["anyOf"]))
        if "enum" in node or "const" in node:
            return f"one of {repr(node['enum'])[1:-1]}" if "enum" in node else repr(node["const"])
        if items := node.get("prefixItems"):
            return f"a list of {len(items)} (each {describe(items[0])})"
        if node.get("type") == "array":
            return f"a list (each {describe(node['items'])})" if node.get("items") else "empty"
        bounds = [f"{words} {node[name]:g}" for name, words in _BOUND_NAMES.items() if name in node]
        return ", ".join([_TYPE_NAMES.get(node.get("type", ""), "text"), *bounds])

    return describe(schema)


@cache
def _get_adapter(annotation: Any) -> TypeAdapter[Any]:
    config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)
    return TypeAdapter(annotation, config=config)


def _parse_literal(text: str) -> object:
    with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return literal_eval(text.capitalize() if text.lower() in ("true", "false") else text)
    if text[:1] + text[-1:] in ("()", "[]"):  # The shell has removed the quotes.
        return [_parse_literal(item.strip()) for item in text[1:-1].split(",")]
    return text
