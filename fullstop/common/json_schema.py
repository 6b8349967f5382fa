"""Walking a JSON Schema."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Path = tuple[str | int, ...]
# Their subschemas apply to the value itself, and the others' to its parts.
IN_PLACE = {"allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependentSchemas", "dependencies"}
_BY_NAME = {"properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions"}
_WITH_SCHEMAS = {
    *(*IN_PLACE, *_BY_NAME, "items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
}


def children(schema: dict[str, Any]) -> Iterator[tuple[Path, dict[str, Any]]]:
    """The subschemas directly inside a schema, each with the path to it."""
    for keyword, value in schema.items():
        if keyword not in _WITH_SCHEMAS:
            continue
        if isinstance(value, list):
            yield from (((keyword, i), part) for i, part in enumerate(value) if isinstance(part, dict))
        elif isinstance(value, dict) and keyword in _BY_NAME:
            yield from (((keyword, name), part) for name, part in value.items() if isinstance(part, dict))
        elif isinstance(value, dict):
            yield (keyword,), value


def walk(schema: dict[str, Any], path: Path = ()) -> Iterator[tuple[Path, dict[str, Any]]]:
    """The schema and every subschema written inside it."""
    yield path, schema
    for step, part in children(schema):
        yield from walk(part, (*path, *step))


def resolve(root: dict[str, Any], reference: Any) -> Any:
    """What a `$ref` points at. Raises LookupError for anything but a JSON Pointer into `root`."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        raise LookupError(reference)
    found: Any = root
    for part in unquote(reference).split("/")[1:]:
        try:
            found = found[
                int(part) if isinstance(found, list) else part.replace("~1", "/").replace("~0", "~")
            ]
        except (ValueError, TypeError):
            raise LookupError(reference) from None
    return found
