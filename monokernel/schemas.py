"""What a JSON schema allows of a tool's parameter."""

from collections.abc import Mapping
from functools import reduce
from typing import Any, Literal

MOST_NESTING = 3  # of unions and references, which may be circular


def alternatives(schema: Mapping[str, Any], name: str) -> list[Mapping[str, Any]]:
    """The plain schemas that a tool's parameter may match, with references and unions opened."""

    def opened(part: Any, depth: int) -> list[Mapping[str, Any]]:
        if not isinstance(part, Mapping) or depth == MOST_NESTING:
            return []
        inner = [one for key in ("anyOf", "oneOf", "allOf") if isinstance(part.get(key), list) for one in part[key]]
        if isinstance(reference := part.get("$ref"), str):
            inner.append(reduce(_member, reference.split("/")[1:], schema))
        return [found for one in inner for found in opened(one, depth + 1)] if inner and "type" not in part else [part]

    return opened(_member(schema.get("properties"), name), 0)


def choices(part: Mapping[str, Any]) -> list[Any] | None:
    return [part["const"]] if "const" in part else part["enum"] if isinstance(part.get("enum"), list) else None


def may_be(kind: Literal["string", "null"], parts: list[Mapping[str, Any]]) -> bool:
    def allows(part: Mapping[str, Any]) -> bool:
        if (listed := choices(part)) is not None:
            return any(isinstance(choice, str) if kind == "string" else choice is None for choice in listed)
        return kind in part["type"] if isinstance(part.get("type"), list) else part.get("type") == kind

    return any(map(allows, parts))


def _member(holder: Any, name: str) -> Any:
    return holder.get(name) if isinstance(holder, Mapping) else None
